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
from qkernels.core._c cimport (QK_BOOL, QK_MOST_INPUTS, QK_NODE_OPERAND, QK_NO_VALUE, QK_S64, qk_array, qk_array_of,
                               qk_enter_default_mode, qk_is_float, qk_job_size, qk_node, qk_restore_mode, qk_type_range)
from qkernels.core._expression cimport RUNNING_VALUE, Fragment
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

    cdef bint is_stand_in(self, cnp.ndarray array) noexcept:
        return False

    cdef int describe_stand_in(self, Call call, qk_value value, bint promotes) except -1:
        raise NotImplementedError

    cdef int check_later(self, cnp.ndarray array, tuple check) except -1:
        """`check` is the name of a function in `_parameters`, and its arguments after the array."""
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
    call.graph = &frame.graph
    call.job = &frame.graph.job
    call.first_type = QK_NO_TYPE
    core.graph_init(call.graph)
    call.axis = -1
    call.observer = observe_next_call(NULL)
    call.is_captured = call.observer and (<Observer>call.observer).captures
    read_runtime(&call.runtime)
    call.tracing = is_tracing() and not call.is_captured
    if call.tracing:
        call.traced = []
        call.reasons = []
        call.started = perf_counter()
    return call


cdef Call begin_beside(Frame *frame, Call call):
    """A second graph for the same call. The two share their trace record."""
    cdef Call beside = Call.__new__(Call)
    beside.op = call.op
    beside.frame = frame
    beside.graph = &frame.graph
    beside.job = &frame.graph.job
    beside.first_type = QK_NO_TYPE
    core.graph_init(beside.graph)
    beside.axis = -1
    beside.is_beside = True
    beside.runtime = call.runtime
    beside.tracing = call.tracing
    beside.traced = call.traced
    beside.reasons = call.reasons
    return beside


@cython.no_gc
@cython.final
@cython.freelist(4)
cdef class Call:
    def __dealloc__(self):
        if self.frame:
            core.graph_release(self.graph)
        if self.frame and not self.is_beside:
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
        if self.graph.is_full:
            raise ValueError(f"{self.op} needs more than {QK_MAX_OPERANDS} arrays, or too many steps; split it in two")
        return 0

    cdef ptrdiff_t *reserve(self, int count) except NULL:
        if self.used_dims + count <= INLINE_DIMS:
            self.used_dims += count
            return self.frame.dims + self.used_dims - count
        cdef bytearray block = bytearray(count * sizeof(ptrdiff_t))
        self.keep(block)
        return <ptrdiff_t *><char *>block

    cdef qk_value add_array(self, cnp.ndarray array, str name) except -1:
        cdef qk_array described
        describe(array, name, &described, self.reserve(2 * array.ndim))
        self.keep(array)
        cdef qk_value value = core.graph_array(self.graph, &described)
        self.check_room()
        if self.stands_in(array):
            (<Observer>self.observer).describe_stand_in(self, value, False)
        return value

    cdef bint stands_in(self, cnp.ndarray array) noexcept:
        return self.is_captured and (<Observer>self.observer).is_stand_in(array)

    cdef qk_value as_constant(self, cnp.ndarray array, str name, bint as_float) except -1:
        """The value of a one-element array, which is faster, and safe from overlap."""
        cdef qk_type declared = element_type(array.descr, name)
        cdef qk_value value
        number = cnp.PyArray_GETITEM(array, cnp.PyArray_DATA(array))
        if type(number) is tuple:  # the bits of a bfloat16
            value = core.graph_real(self.graph, np.uint32(number[0] << 16).view(np.float32))
        elif as_float or qk_is_float(declared):
            value = core.graph_real(self.graph, float(number))
        else:
            value = add_integer(self.graph, int(number), name)
        if declared == QK_BOOL and not as_float:  # a result's dtype must not depend on which value it has
            self.graph.nodes[value].range = qk_type_range(QK_BOOL)
        self.graph.nodes[value].declared = declared
        return value

    cdef int prefer_lanes(self, qk_value value, bint as_float) except -1:
        """Converts a small array to float32 or int32 once, where the kernel would do so for every row.

        No step may have used the value yet.
        """
        cdef qk_array *array = qk_array_of(self.graph, value)
        if not array or not array.ndim or self.is_captured:
            return 0
        cdef qk_type wanted = QK_F32 if as_float or qk_is_float(array.type) else QK_S32
        if array.type == wanted:
            return 0
        cdef ptrdiff_t elements = qk_job_size(self.job)
        cdef ptrdiff_t size = 1
        cdef int axis
        for axis in range(array.ndim):
            size *= array.shape[axis]
        cdef bint pays = elements >= SMALLEST_CONVERTING_JOB and size <= elements // FEWEST_REPEATS
        if pays and self.converted_elements + size <= MOST_CONVERTED:
            self.converted_elements += size
            convert_operand(self, array, wanted)
            self.graph.nodes[value].is_float = wanted == QK_F32
        return 0

    cdef int broadcast(self, const ptrdiff_t *shape, int ndim, str name) except -1:
        """Enlarges the result's shape to hold this one."""
        cdef qk_job *job = self.job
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

    cdef qk_value operand(self, x, str name, bint promotes=True) except -1:
        """Adds an operand that broadcasts with the others."""
        cdef bint is_first = self.graph.count == 1
        cdef qk_value value
        if type(x) is float or type(x) is int or type(x) is bool:
            value = add_python_scalar(self, x, name)
        elif type(x) is Expression:
            value = self.splice(x)
        else:
            value = add_broadcast_array(self, as_array(x, name), name, promotes)
        if is_first:
            self.first_type = self.graph.nodes[value].declared
        return value

    cdef qk_value splice(self, Expression expression) except -1:
        """Copies the expression's nodes into the graph. Returns its first result."""
        cdef Fragment fragment = expression.fragment
        cdef ptrdiff_t *copies = self.reserve(fragment.count)
        cdef qk_node node
        cdef int index, i
        copies[QK_NO_VALUE] = QK_NO_VALUE
        for index in range(1, fragment.count):
            node = fragment.nodes[index]
            for i in range(QK_MOST_INPUTS):
                node.inputs[i] = copies[node.inputs[i]]
            if node.opcode != QK_NODE_OPERAND:
                copies[index] = core.graph_node(self.graph, &node)
            elif node.slot == RUNNING_VALUE:
                copies[index] = self.value
            else:
                copies[index] = add_unchecked_array(self, expression.arrays[node.slot], "an input")
                self.graph.nodes[copies[index]].range = node.range
        self.types_seen |= fragment.types_seen
        self.job.second_result = self.job.count
        for i, out in enumerate(expression.more_outs, 1):
            self.frame.more_values[slot_of(self, self.add_array(out, "out"))] = copies[<int>fragment.results[i]]
            self.job.more_results += 1
        return copies[<int>fragment.results[0]]

    cdef int fix_axis(self, axis, group_size) except -1:
        """Call this after the main operands: `axis` counts in their broadcast."""
        cdef qk_job *job = self.job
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
        if self.is_captured:
            return self.result if self.scalar is None else self.scalar
        if self.tracing:
            self.runtime.paths = &self.paths
        return self.finish(kernel, run_job(&self.runtime, self.job))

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
            report(fields, self.runtime.backend, self.paths, self.graph.program.fused.loop if is_fused else NULL)
        return self.result if self.scalar is None else self.scalar[()]


cdef int run_beside(Call call, qk_graph *graph, qk_value value) except -1:
    """Stores and runs a second graph, which prepares an operand of the call. It must be too small to need releasing."""
    cdef qk_type stored = graph.job.operands[0].type
    core.graph_store(graph, 0, core.graph_convert(graph, value, stored, QK_NO_VALUE, QK_NO_VALUE))
    core.graph_compile(graph, call.runtime.backend)
    if not run_job(&call.runtime, &graph.job):
        raise MemoryError
    return 0


cdef int convert_operand(Call call, qk_array *array, qk_type wanted) except -1:
    """Points the description at a converted copy."""
    cdef cnp.ndarray copy = new_array(type_dtype(wanted), array.ndim, array.shape, array)
    call.keep(copy)
    cdef qk_graph graph
    cdef qk_array *converted = &graph.job.operands[0]
    core.graph_init(&graph)
    describe(copy, "out", converted, call.reserve(2 * array.ndim))
    graph.job.ndim = array.ndim
    memmove(graph.job.shape, array.shape, array.ndim * sizeof(ptrdiff_t))
    run_beside(call, &graph, core.graph_array(&graph, array))
    converted.grouped = array.grouped
    array[0] = converted[0]
    return 0


cdef object overflow(str name, value):
    return OverflowError(f"{name} holds {value}; integers must fit int32")


cdef qk_value add_integer(qk_graph *graph, value, str name) except -1:
    cdef int too_long
    cdef long long integer = PyLong_AsLongLongAndOverflow(value, &too_long)
    if too_long or not INT32_MIN <= integer <= INT32_MAX:
        raise overflow(name, value)
    return core.graph_integer(graph, <int>integer)


cdef qk_value add_python_scalar(Call call, x, str name) except -1:
    if call.tracing:
        call.traced.append((type(x).__name__, ()))
    return core.graph_real(call.graph, <double>x) if type(x) is float else add_integer(call.graph, x, name)


cdef int note_operand(Call call, cnp.ndarray array, qk_value value, str name) except -1:
    call.broadcast(<ptrdiff_t *>array.shape, array.ndim, name)
    if call.tracing:
        call.traced.append((type_name(tensor_type(call, value)), as_tuple(<ptrdiff_t *>array.shape, array.ndim)))
    return 0


cdef qk_value add_unchecked_array(Call call, cnp.ndarray array, str name) except -1:
    cdef qk_value value = call.add_array(array, name)
    note_operand(call, array, value, name)
    call.is_unread[slot_of(call, value)] = True
    return value


cdef qk_value add_broadcast_array(Call call, cnp.ndarray array, str name, bint promotes) except -1:
    cdef bint stands_in = call.stands_in(array)
    cdef qk_value value
    if is_single(array) and not stands_in:
        value = call.as_constant(array, name, False)
        note_operand(call, array, value, name)
    else:
        value = add_unchecked_array(call, array, name)
    cdef qk_array *described = qk_array_of(call.graph, value)
    cdef bint can_exceed_int32 = described and (described.type == QK_S64 or (described.type == QK_S32 and
                                                                             array.descr.kind == b"u"))
    if can_exceed_int32 and stands_in:
        (<Observer>call.observer).check_later(array, ("check_int32", name))
    elif can_exceed_int32:
        check_fits_int32(&call.runtime, array, described, name)
        call.is_unread[slot_of(call, value)] = False
    if stands_in:
        (<Observer>call.observer).describe_stand_in(call, value, promotes)
    elif promotes:
        call.types_seen |= 1 << call.graph.nodes[value].declared
    return value


cdef int check_fits_int32(const qk_runtime *runtime, cnp.ndarray array, const qk_array *described, str name) except -1:
    cdef qk_range values = integer_range(runtime, array, described)
    if values.low < INT32_MIN:
        raise overflow(name, values.low)
    if values.high > INT32_MAX:
        raise overflow(name, distinct_values(array).max())  # which may be beyond int64 too
    return 0
