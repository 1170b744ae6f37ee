"""One call in progress: its operands and their broadcast, its result, and its trace record.

A public function declares a Frame, gets a Call from `begin`, adds operands, steps and a result, and runs it.
The caller's float mode returns when the Call is dropped, which happens as that function exits.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.stdint cimport INT32_MAX, INT32_MIN
from libc.string cimport memmove

from qkernels._arrays cimport (as_array, as_index, as_tuple, check_not_self_overlapping, describe, element_type,
                               integer_range, is_same_view, may_share_memory, new_array, redirect_to_copy, run_job,
                               type_dtype, type_name)
from qkernels._c cimport (QK_BOOL, QK_F32, QK_MAX_INSTRUCTIONS, QK_NO_SLOT, QK_NO_TYPE, QK_S32, QK_S64, qk_chain_array,
                          qk_chain_finish, qk_chain_init, qk_chain_integer, qk_chain_is_constant, qk_chain_load,
                          qk_chain_real, qk_chain_store, qk_enter_default_mode, qk_is_float, qk_job, qk_job_size,
                          qk_restore_mode, qk_type_range)
from qkernels._runtime cimport is_tracing, read_runtime, report

import sys
from time import perf_counter

import numpy as np

from qkernels._interop import announce_write, distinct_values

cnp.import_array()

cdef ptrdiff_t MOST_CONVERTED = 1 << 15  # elements per call; this bounds the memory

cdef extern from *:
    "static _Thread_local PyObject *next_observer;"
    PyObject *next_observer


cdef class Observer:
    cdef int observe(self, Call call) except -1:
        raise NotImplementedError


cdef PyObject *observe_next_call(PyObject *observer) noexcept:
    """Sets this thread's borrowed Observer, or NULL, and returns the one before."""
    global next_observer
    observer, next_observer = next_observer, observer
    return observer


cdef Call begin(Frame *frame, str op):
    cdef Call call = Call.__new__(Call)
    call.callers_mode = qk_enter_default_mode()
    call.frame, call.chain, call.op, call.axis = frame, &frame.chain, op, -1
    call.observer = observe_next_call(NULL)
    read_runtime(&call.runtime)
    call.tracing = is_tracing()
    if call.tracing:
        call.traced, call.reasons, call.started = [], [], perf_counter()
    qk_chain_init(call.chain)
    return call


@cython.no_gc
@cython.final
@cython.freelist(4)
cdef class Call:
    def __dealloc__(self):
        if self.frame:
            qk_restore_mode(self.callers_mode)
        while self.kept_count:
            self.kept_count -= 1
            Py_XDECREF(self.frame.kept[self.kept_count])

    cdef int keep(self, value) except -1:
        if self.kept_count == MOST_KEPT:
            raise ValueError(f"{self.op} needs more than {MOST_KEPT} arrays; split its steps into two calls")
        Py_XINCREF(<PyObject *>value)
        self.frame.kept[self.kept_count] = <PyObject *>value
        self.kept_count += 1
        return 0

    cdef int check_room(self) except -1:
        if self.chain.is_full:
            raise ValueError(f"{self.op} needs more than {QK_MAX_OPERANDS} operands or {QK_MAX_INSTRUCTIONS} "
                             "instructions; split its steps into two calls")
        return 0

    cdef ptrdiff_t *reserve(self, int count) except NULL:
        if self.used_dims + count <= INLINE_DIMS:
            self.used_dims += count
            return self.frame.dims + self.used_dims - count
        cdef bytearray block = bytearray(count * sizeof(ptrdiff_t))
        self.keep(block)
        return <ptrdiff_t *><char *>block

    cdef int add_array(self, cnp.ndarray array, str name) except -1:
        cdef qk_array described
        describe(array, name, &described, self.reserve(2 * array.ndim))
        self.keep(array)
        cdef int slot = qk_chain_array(self.chain, &described)
        self.check_room()
        self.frame.declared[slot] = described.type
        return slot

    cdef int as_constant(self, cnp.ndarray array, str name, bint as_float) except -1:
        """A slot with the value of a one-element array, which is faster, and safe from overlap."""
        cdef qk_type declared = element_type(array.descr, name)
        cdef int slot
        value = cnp.PyArray_GETITEM(array, cnp.PyArray_DATA(array))
        if type(value) is tuple:  # the bits of a bfloat16
            slot = qk_chain_real(self.chain, np.uint32(value[0] << 16).view(np.float32))
        elif as_float or qk_is_float(declared):
            slot = qk_chain_real(self.chain, float(value))
        else:
            slot = add_integer(self.chain, int(value), name)
        if declared == QK_BOOL and not as_float:  # a result's dtype must not depend on which value it has
            self.chain.ranges[slot] = qk_type_range(QK_BOOL)
        self.frame.declared[slot] = declared
        return slot

    cdef int prefer_lanes(self, int slot, bint as_float) except -1:
        """Converts a small array to float32 or int32 once, where the kernel would do so for every row."""
        cdef qk_array *array = &self.chain.job.operands[slot]
        cdef qk_type wanted = QK_F32 if as_float or qk_is_float(array.type) else QK_S32
        if not array.ndim or array.type == wanted:
            return 0
        cdef ptrdiff_t size = 1, elements = qk_job_size(&self.chain.job)
        cdef int axis
        for axis in range(array.ndim):
            size *= array.shape[axis]
        if elements < 8192 or size > min(elements // 16, MOST_CONVERTED - self.converted):
            return 0
        self.converted += size
        cdef cnp.ndarray lanes = new_array(type_dtype(wanted), array.ndim, array.shape, array)
        self.keep(lanes)
        cast_into(&self.runtime, array, lanes, self.reserve(2 * array.ndim))
        return 0

    cdef int broadcast(self, const ptrdiff_t *shape, int ndim, str name) except -1:
        cdef qk_job *job = &self.chain.job
        cdef int axis, added = max(ndim - job.ndim, 0)
        cdef ptrdiff_t *tail = job.shape + job.ndim - ndim
        for axis in range(added, ndim):
            if shape[axis] != tail[axis] and shape[axis] != 1 and tail[axis] != 1:
                raise ValueError(f"{name} has shape {as_tuple(shape, ndim)}, which does not broadcast with "
                                 f"{as_tuple(job.shape, job.ndim)}")
        if added and job.ndim:
            memmove(job.shape + added, job.shape, job.ndim * sizeof(ptrdiff_t))
        job.ndim += added
        for axis in range(ndim):
            if axis < added or shape[axis] != 1:
                job.shape[job.ndim - ndim + axis] = shape[axis]
        return 0

    cdef int operand(self, x, str name, bint promotes=True) except -1:
        """Adds an operand that broadcasts with the others, and returns its slot."""
        cdef int slot
        cdef qk_range values
        if type(x) is float or type(x) is int or type(x) is bool:
            slot = qk_chain_real(self.chain, <double>x) if type(x) is float else add_integer(self.chain, x, name)
            self.frame.declared[slot] = QK_NO_TYPE
            if self.tracing:
                self.traced.append((type(x).__name__, ()))
            return slot
        cdef cnp.ndarray array = as_array(x, name)
        slot = self.as_constant(array, name, False) if is_single(array) else self.add_array(array, name)
        cdef qk_type declared = self.frame.declared[slot]
        self.broadcast(<ptrdiff_t *>array.shape, array.ndim, name)
        if (declared == QK_S64 or (declared == QK_S32 and array.descr.kind == b"u")) and not is_single(array):
            values = integer_range(&self.runtime, array, &self.chain.job.operands[slot])
            if values.low < INT32_MIN or values.high > INT32_MAX:
                raise overflow(name, values.low if values.low < INT32_MIN else distinct_values(array).max())
        else:
            self.unread[slot // 64] |= 1ULL << slot % 64
        if promotes:
            self.types_seen |= 1 << declared
        if self.tracing:
            self.traced.append((type_name(declared), as_tuple(<ptrdiff_t *>array.shape, array.ndim)))
        return slot

    cdef int fix_axis(self, axis, group_size) except -1:
        """Call this after the main operands: `axis` counts in their broadcast."""
        cdef qk_job *job = &self.chain.job
        cdef int i
        self.main_ndim = job.ndim
        for i in range(job.ndim):
            self.frame.main_shape[i] = job.shape[i]
        if axis is None and group_size is None:
            return 0
        if not job.ndim:
            raise ValueError("axis and group_size must be None, because the operands have no axes")
        self.axis = (as_index(-1 if axis is None else axis, "axis", -job.ndim, job.ndim - 1) + job.ndim) % job.ndim
        if group_size is not None:
            job.group_back = job.ndim - 1 - self.axis
            job.group_size = min(as_index(group_size, "group_size", 1, sys.maxsize), max(job.shape[self.axis], 1))
        return 0

    cdef int bind_result(self, out, cnp.dtype dtype, bint c_order) except -1:
        """Makes `out`, or else a new array of `dtype`, slot 0. `self.result` is what the caller passed as `out`."""
        cdef qk_job *job = &self.chain.job
        cdef qk_array *like = NULL
        cdef int slot
        cdef cnp.ndarray array
        for slot in range(job.count - 1, 0, -1):
            if self.parameters[slot // 64] >> slot % 64 & 1:
                check_not_enlarging(job, slot, <str>self.frame.names[slot])
            elif not c_order and has_shape(job, job.operands[slot].shape, job.operands[slot].ndim):
                like = &job.operands[slot]
        if out is None:
            array = new_array(dtype, job.ndim, job.shape, like)
        else:
            array = <cnp.ndarray>out
            if not has_shape(job, <ptrdiff_t *>array.shape, array.ndim):
                raise ValueError(f"out has shape {out.shape}; it must be {as_tuple(job.shape, job.ndim)}")
            if not cnp.PyArray_ISWRITEABLE(array):
                raise ValueError("out is read-only; it must be writable")
            check_not_self_overlapping(array)
        describe(array, "out", &job.operands[0], self.reserve(2 * job.ndim))
        self.keep(array)
        if self.tracing:
            self.traced.append((type_name(job.operands[0].type), as_tuple(job.shape, job.ndim)))
        if out is None:
            job.new_result = True
            self.result = array if job.ndim else None
            self.scalar = None if job.ndim else array
            return 0
        for slot in range(1, job.count):
            if not qk_chain_is_constant(self.chain, slot) and not is_same_view(&job.operands[slot], &job.operands[0]):
                self.copy_if_overlapping(&job.operands[slot])
        return 0

    cdef int copy_if_overlapping(self, qk_array *array) except -1:
        cdef qk_job *job = &self.chain.job
        if not array.data or not may_share_memory(array, &job.operands[0]) or not qk_job_size(job):
            return 0
        copy = redirect_to_copy(array)
        self.keep(copy)
        return self.note("an input overlaps out, so it was copied", copy.nbytes)

    cdef int note(self, str reason, Py_ssize_t copied_bytes) except -1:
        self.copied_bytes += copied_bytes
        if self.tracing and reason not in self.reasons:
            self.reasons.append(reason)
        return 0

    cdef object run(self, const char *kernel):
        self.check_room()
        if self.observer:
            (<Observer>self.observer).observe(self)
        if self.tracing:
            self.runtime.paths = &self.paths
        return self.finish(kernel, run_job(&self.runtime, &self.chain.job))

    cdef object finish(self, const char *kernel, int threads):
        if not threads:
            raise MemoryError("qkernels could not allocate its scratch memory")
        if self.result is not None and not cnp.PyArray_CheckExact(self.result):
            announce_write(self.result)
        if self.tracing:
            dtypes, shapes = zip(*self.traced)
            fields = (self.op, self.runtime.backend.name.decode(), kernel.decode(), dtypes, shapes, threads,
                      self.copied_bytes, perf_counter() - self.started, "; ".join(self.reasons))
            is_fused = kernel.startswith(b"fused")
            report(fields, self.runtime.backend, self.paths, self.chain.program.fused.loop if is_fused else NULL)
        return self.result if self.scalar is None else self.scalar[()]


cdef int cast_into(const qk_runtime *runtime, qk_array *array, cnp.ndarray target, ptrdiff_t *dims) except -1:
    """Fills `target` from the array, and then points the description at it."""
    cdef qk_chain chain
    cdef int axis
    qk_chain_init(&chain)
    describe(target, "out", &chain.job.operands[0], dims)
    chain.job.ndim = array.ndim
    for axis in range(array.ndim):
        chain.job.shape[axis] = array.shape[axis]
    qk_chain_load(&chain, qk_chain_array(&chain, array), QK_NO_SLOT, QK_NO_SLOT)
    qk_chain_store(&chain, QK_NO_SLOT, QK_NO_SLOT)
    qk_chain_finish(&chain, runtime.backend)
    if not run_job(runtime, &chain.job):
        raise MemoryError
    chain.job.operands[0].grouped = array.grouped
    array[0] = chain.job.operands[0]
    return 0


cdef object overflow(str name, value):
    return OverflowError(f"{name} holds {value}; integers must fit int32")


cdef int add_integer(qk_chain *chain, value, str name) except -1:
    cdef int too_long
    cdef long long integer = PyLong_AsLongLongAndOverflow(value, &too_long)
    if too_long or not INT32_MIN <= integer <= INT32_MAX:
        raise overflow(name, value)
    return qk_chain_integer(chain, <int>integer)


cdef bint has_shape(const qk_job *job, const ptrdiff_t *shape, int ndim) noexcept:
    cdef int axis
    if ndim != job.ndim:
        return False
    for axis in range(ndim):
        if shape[axis] != job.shape[axis]:
            return False
    return True


cdef int check_not_enlarging(const qk_job *job, int slot, str name) except -1:
    cdef const qk_array *array = &job.operands[slot]
    cdef int back
    for back in range(array.ndim):
        if array.grouped and back == job.group_back:
            continue
        if back >= job.ndim or array.shape[array.ndim - 1 - back] not in (1, job.shape[job.ndim - 1 - back]):
            raise ValueError(f"{name} has shape {as_tuple(array.shape, array.ndim)}; it must broadcast to "
                             f"the result's, {as_tuple(job.shape, job.ndim)}")
    return 0
