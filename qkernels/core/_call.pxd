cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from qkernels.core._c cimport (QK_F32, QK_MAX_OPERANDS, QK_MAX_RANK, QK_NO_TYPE, QK_S32, qk_graph, qk_job, qk_range,
                               qk_runtime, qk_type, qk_value)
from qkernels.core._expression cimport Expression
from qkernels.core._signature cimport add_array


cdef enum:
    INLINE_DIMS = 128
    MOST_KEPT = 5 * QK_MAX_OPERANDS  # an array, its conversion, the dims of both, and a copy

# The bulky part of a call. It lives on the caller's stack, where it need not be cleared.
cdef struct Frame:
    qk_graph graph
    void *names[QK_MAX_OPERANDS]  # of parameters
    ptrdiff_t dims[INLINE_DIMS]  # the shapes and strides of the operands
    PyObject *kept[MOST_KEPT]  # what the graph points into
    qk_value more_values[QK_MAX_OPERANDS]  # by slot: what a further result holds
    ptrdiff_t main_shape[QK_MAX_RANK]  # the broadcast of the main operands, in which `axis` counts


cdef class Call


# Is shown a call that is ready to run. If it `captures`, the call does not run, and some of its arrays only stand in
# for values that are not known yet.
cdef class Observer:
    cdef bint captures

    cdef int observe(self, Call call) except -1
    cdef bint is_stand_in(self, cnp.ndarray array) noexcept
    cdef int describe_stand_in(self, Call call, qk_value value, bint promotes) except -1
    cdef int check_later(self, cnp.ndarray array, tuple check) except -1


@cython.no_gc
@cython.final
cdef class Call:
    cdef str op
    cdef Frame *frame
    cdef qk_graph *graph
    cdef qk_job *job
    cdef qk_value value  # the running one
    cdef qk_value converted  # what the result holds
    cdef qk_type first_type  # as the caller gave the first operand
    cdef qk_runtime runtime
    cdef uint64_t callers_mode
    cdef bint is_beside
    cdef int kept_count
    cdef int used_dims
    cdef Py_ssize_t converted_elements  # by `prefer_lanes`

    # Parameters.
    cdef int main_ndim
    cdef int axis  # -1 if none was given
    cdef bint has_groups  # some parameter has a value per group
    cdef qk_range last_range  # of the last parameter
    cdef uint8_t is_parameter[QK_MAX_OPERANDS]  # by slot: an array of scales, zero points or their like

    # What decides the result's default dtype.
    cdef unsigned types_seen  # a bit per qk_type of the array operands
    cdef bint widened
    cdef bint compared
    cdef qk_range bit_patterns  # the Python integers whose bits have passed into the value
    cdef qk_range last_patterns  # likewise, in the latest step

    cdef object result
    cdef object scalar  # a new 0-d result, which is returned as NumPy would

    cdef PyObject *observer
    cdef bint is_captured
    cdef uint8_t is_unread[QK_MAX_OPERANDS]  # by slot: nothing but the kernel has looked at its values

    # For the trace record.
    cdef bint tracing
    cdef list traced
    cdef list reasons
    cdef Py_ssize_t copied_bytes
    cdef double started
    cdef uint32_t paths

    cdef int keep(self, value) except -1
    cdef int check_room(self) except -1
    cdef ptrdiff_t *reserve(self, int count) except NULL
    cdef qk_value add_array(self, cnp.ndarray array, str name) except -1
    cdef qk_value as_constant(self, cnp.ndarray array, str name, bint as_float) except -1
    cdef int prefer_lanes(self, qk_value value, bint as_float) except -1
    cdef int broadcast(self, const ptrdiff_t *shape, int ndim, str name) except -1
    cdef qk_value operand(self, x, str name, bint promotes=*) except -1
    cdef qk_value splice(self, Expression expression) except -1
    cdef bint stands_in(self, cnp.ndarray array) noexcept
    cdef int fix_axis(self, axis, group_size) except -1
    cdef int note(self, str reason, Py_ssize_t copied_bytes) except -1
    cdef object run(self, const char *kernel)
    cdef object finish(self, const char *kernel, int threads)


cdef PyObject *observe_next_call(PyObject *observer) noexcept
cdef Call begin(Frame *frame, str op)
cdef Call begin_beside(Frame *frame, Call call)
cdef int run_beside(Call call, qk_graph *graph, qk_value value) except -1


cdef inline bint is_single(cnp.ndarray array) noexcept:
    cdef int axis
    for axis in range(array.ndim):
        if array.shape[axis] != 1:
            return False
    return True


cdef inline bint has_main_shape(Call call) noexcept:
    cdef int axis
    for axis in range(call.main_ndim):
        if call.job.shape[axis] != call.frame.main_shape[axis]:
            return False
    return call.job.ndim == call.main_ndim


cdef inline bint is_float(Call call, qk_value value) noexcept:
    return call.graph.nodes[value].is_float


cdef inline qk_range range_of(Call call, qk_value value) noexcept:
    return call.graph.nodes[value].range


cdef inline int slot_of(Call call, qk_value value) noexcept:
    """0 unless the value is an array."""
    return call.graph.nodes[value].slot


cdef inline qk_type tensor_type(Call call, qk_value value) noexcept:
    if call.graph.nodes[value].declared != QK_NO_TYPE:
        return call.graph.nodes[value].declared
    return QK_F32 if is_float(call, value) else QK_S32
