"""One call in progress: its operands and their broadcast, and its trace record.

A public function declares a Frame, gets a Call from `begin`, adds operands, steps and a result, and runs it.
The caller's float mode returns when the Call is dropped, which happens as that function exits.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.stdint cimport INT32_MAX, INT32_MIN
from libc.string cimport memmove

from qkernels.core._arrays cimport (as_array, as_index, as_tuple, describe, element_type, integer_range, new_array,
                                    run_job, type_dtype, type_name)
from qkernels.core._c cimport (QK_BOOL, QK_F32, QK_MAX_INSTRUCTIONS, QK_NO_SLOT, QK_NO_TYPE, QK_S32, QK_S64, qk_array,
                               qk_enter_default_mode, qk_is_float, qk_job, qk_job_size, qk_restore_mode, qk_type_range)
from qkernels.core._runtime cimport core, is_tracing, read_runtime, report

import sys
from time import perf_counter

import numpy as np

from qkernels.core._interop import announce_write, distinct_values

cnp.import_array()

cdef enum:
    MOST_CONVERTED = 1 << 15  # elements per call; this bounds the memory
    SMALLEST_CONVERTING_JOB = 8192  # elements; in a smaller one, a second job costs more than it saves
    FEWEST_REPEATS = 16  # of a converted operand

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
    call.op = op
    call.frame = frame
    call.chain = &frame.chain
    call.axis = -1
    call.observer = observe_next_call(NULL)
    read_runtime(&call.runtime)
    call.tracing = is_tracing()
    if call.tracing:
        call.traced = []
        call.reasons = []
        call.started = perf_counter()
    core.chain_init(call.chain)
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
        cdef int slot = core.chain_array(self.chain, &described)
        self.check_room()
        self.frame.declared[slot] = described.type
        return slot

    cdef int as_constant(self, cnp.ndarray array, str name, bint as_float) except -1:
        """A slot with the value of a one-element array, which is faster, and safe from overlap."""
        cdef qk_type declared = element_type(array.descr, name)
        cdef int slot
        value = cnp.PyArray_GETITEM(array, cnp.PyArray_DATA(array))
        if type(value) is tuple:  # the bits of a bfloat16
            slot = core.chain_real(self.chain, np.uint32(value[0] << 16).view(np.float32))
        elif as_float or qk_is_float(declared):
            slot = core.chain_real(self.chain, float(value))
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
        cdef ptrdiff_t elements = qk_job_size(&self.chain.job)
        cdef ptrdiff_t size = 1
        cdef int axis
        for axis in range(array.ndim):
            size *= array.shape[axis]
        cdef bint pays = elements >= SMALLEST_CONVERTING_JOB and size <= elements // FEWEST_REPEATS
        if pays and self.converted + size <= MOST_CONVERTED:
            self.converted += size
            convert_operand(self, array, wanted)
        return 0

    cdef int broadcast(self, const ptrdiff_t *shape, int ndim, str name) except -1:
        """Enlarges the result's shape to hold this one."""
        cdef qk_job *job = &self.chain.job
        cdef int new_axes = max(ndim - job.ndim, 0)
        cdef ptrdiff_t length
        cdef int axis
        for axis in range(new_axes, ndim):
            length = job.shape[job.ndim - ndim + axis]
            if shape[axis] != length and shape[axis] != 1 and length != 1:
                raise ValueError(f"{name} has shape {as_tuple(shape, ndim)}, which does not broadcast with "
                                 f"{as_tuple(job.shape, job.ndim)}")
        if new_axes and job.ndim:
            memmove(job.shape + new_axes, job.shape, job.ndim * sizeof(ptrdiff_t))
        job.ndim += new_axes
        for axis in range(ndim):
            if axis < new_axes or shape[axis] != 1:
                job.shape[job.ndim - ndim + axis] = shape[axis]
        return 0

    cdef int operand(self, x, str name, bint promotes=True) except -1:
        """Adds an operand that broadcasts with the others, and returns its slot."""
        if type(x) is float or type(x) is int or type(x) is bool:
            return add_python_scalar(self, x, name)
        cdef cnp.ndarray array = as_array(x, name)
        cdef int slot = self.as_constant(array, name, False) if is_single(array) else self.add_array(array, name)
        cdef qk_type declared = self.frame.declared[slot]
        self.broadcast(<ptrdiff_t *>array.shape, array.ndim, name)
        cdef bint can_exceed_int32 = declared == QK_S64 or (declared == QK_S32 and array.descr.kind == b"u")
        if can_exceed_int32 and not is_single(array):
            check_fits_int32(self, array, slot, name)
        else:
            self.is_unread[slot] = True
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
        self.axis = as_index(-1 if axis is None else axis, "axis", -job.ndim, job.ndim - 1)
        if self.axis < 0:
            self.axis += job.ndim
        if group_size is not None:
            job.group_back = job.ndim - 1 - self.axis
            job.group_size = min(as_index(group_size, "group_size", 1, sys.maxsize), max(job.shape[self.axis], 1))
        return 0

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


cdef int run_beside(Call call, qk_chain *chain) except -1:
    """Stores and runs a second chain, which prepares an operand of the call."""
    core.chain_store(chain, QK_NO_SLOT, QK_NO_SLOT)
    core.chain_finish(chain, call.runtime.backend)
    if not run_job(&call.runtime, &chain.job):
        raise MemoryError
    return 0


cdef int convert_operand(Call call, qk_array *array, qk_type wanted) except -1:
    """Points the description at a converted copy."""
    cdef cnp.ndarray copy = new_array(type_dtype(wanted), array.ndim, array.shape, array)
    call.keep(copy)
    cdef qk_chain chain
    cdef qk_array *converted = &chain.job.operands[0]
    core.chain_init(&chain)
    describe(copy, "out", converted, call.reserve(2 * array.ndim))
    chain.job.ndim = array.ndim
    memmove(chain.job.shape, array.shape, array.ndim * sizeof(ptrdiff_t))
    core.chain_load(&chain, core.chain_array(&chain, array), QK_NO_SLOT, QK_NO_SLOT)
    run_beside(call, &chain)
    converted.grouped = array.grouped
    array[0] = converted[0]
    return 0


cdef object overflow(str name, value):
    return OverflowError(f"{name} holds {value}; integers must fit int32")


cdef int add_integer(qk_chain *chain, value, str name) except -1:
    cdef int too_long
    cdef long long integer = PyLong_AsLongLongAndOverflow(value, &too_long)
    if too_long or not INT32_MIN <= integer <= INT32_MAX:
        raise overflow(name, value)
    return core.chain_integer(chain, <int>integer)


cdef int add_python_scalar(Call call, x, str name) except -1:
    cdef int slot = core.chain_real(call.chain, <double>x) if type(x) is float else add_integer(call.chain, x, name)
    call.frame.declared[slot] = QK_NO_TYPE
    if call.tracing:
        call.traced.append((type(x).__name__, ()))
    return slot


cdef int check_fits_int32(Call call, cnp.ndarray array, int slot, str name) except -1:
    cdef qk_range values = integer_range(&call.runtime, array, &call.chain.job.operands[slot])
    if values.low < INT32_MIN:
        raise overflow(name, values.low)
    if values.high > INT32_MAX:
        raise overflow(name, distinct_values(array).max())  # which may be beyond int64 too
    return 0
