cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from qkernels.core._c cimport QK_MAX_OPERANDS, QK_MAX_RANK, qk_chain, qk_range, qk_runtime, qk_type
from qkernels.core._signature cimport add_array


cdef enum:
    INLINE_DIMS = 128
    MOST_KEPT = 5 * QK_MAX_OPERANDS  # an array, its conversion, the dims of both, and a copy

# The bulky part of a call. It lives on the caller's stack, where it need not be cleared.
cdef struct Frame:
    qk_chain chain
    qk_type declared[QK_MAX_OPERANDS]  # the type that the caller gave, or QK_NO_TYPE for a Python scalar
    void *names[QK_MAX_OPERANDS]  # of parameters
    ptrdiff_t dims[INLINE_DIMS]  # the shapes and strides of the operands
    PyObject *kept[MOST_KEPT]  # what the chain points into
    ptrdiff_t main_shape[QK_MAX_RANK]  # the broadcast of the main operands, in which `axis` counts


cdef class Call


# Is shown a call that is ready to run.
cdef class Observer:
    cdef int observe(self, Call call) except -1


@cython.no_gc
@cython.final
cdef class Call:
    cdef str op
    cdef Frame *frame
    cdef qk_chain *chain
    cdef qk_runtime runtime
    cdef uint64_t callers_mode
    cdef int kept_count
    cdef int used_dims
    cdef Py_ssize_t converted  # elements, by `prefer_lanes`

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
    cdef int add_array(self, cnp.ndarray array, str name) except -1
    cdef int as_constant(self, cnp.ndarray array, str name, bint as_float) except -1
    cdef int prefer_lanes(self, int slot, bint as_float) except -1
    cdef int broadcast(self, const ptrdiff_t *shape, int ndim, str name) except -1
    cdef int operand(self, x, str name, bint promotes=*) except -1
    cdef int fix_axis(self, axis, group_size) except -1
    cdef int note(self, str reason, Py_ssize_t copied_bytes) except -1
    cdef object run(self, const char *kernel)
    cdef object finish(self, const char *kernel, int threads)


cdef PyObject *observe_next_call(PyObject *observer) noexcept
cdef Call begin(Frame *frame, str op)
cdef int run_beside(Call call, qk_chain *chain) except -1


cdef inline bint is_single(cnp.ndarray array) noexcept:
    cdef int axis
    for axis in range(array.ndim):
        if array.shape[axis] != 1:
            return False
    return True
