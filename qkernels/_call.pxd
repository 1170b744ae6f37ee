cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint32_t, uint64_t

from qkernels._c cimport QK_MAX_OPERANDS, QK_MAX_RANK, qk_array, qk_chain, qk_range, qk_runtime, qk_type


cdef enum:
    INLINE_DIMS = 128
    MOST_KEPT = 5 * QK_MAX_OPERANDS  # an array, its conversion, the dims of both, and a copy

# The bulky part of a call. It lives on the caller's stack, where it need not be cleared.
cdef struct Frame:
    qk_chain chain
    ptrdiff_t dims[INLINE_DIMS]
    PyObject *kept[MOST_KEPT]  # what the chain points into
    ptrdiff_t main_shape[QK_MAX_RANK]
    qk_type declared[QK_MAX_OPERANDS]  # the type that the caller gave, or QK_NO_TYPE for a Python scalar
    void *names[QK_MAX_OPERANDS]  # of parameters


cdef class Call


# Is shown a call that is ready to run.
cdef class Observer:
    cdef int observe(self, Call call) except -1


@cython.no_gc
@cython.final
cdef class Call:
    cdef Frame *frame
    cdef qk_chain *chain
    cdef qk_runtime runtime
    cdef uint64_t callers_mode
    cdef str op
    cdef int kept_count
    cdef int used_dims, main_ndim, axis
    cdef unsigned types_seen  # a bit per qk_type of the array operands
    cdef bint widened, compared, has_groups
    # The Python integers whose bits have passed into the value: in any step, and in the latest.
    cdef qk_range bit_patterns, last_patterns
    cdef uint32_t paths
    cdef qk_range last_range  # of the last parameter
    cdef uint64_t parameters[2]  # a bit per slot
    cdef uint64_t unread[2]  # likewise: operands whose values nothing but the kernel has looked at
    cdef PyObject *observer
    cdef object result, scalar  # `scalar` is a new 0-d result, which is returned as NumPy would
    cdef bint tracing
    cdef list traced, reasons
    cdef Py_ssize_t copied_bytes, converted
    cdef double started

    cdef inline bint is_unread(self, int slot) noexcept:
        return self.unread[slot // 64] >> slot % 64 & 1

    cdef int keep(self, value) except -1
    cdef int check_room(self) except -1
    cdef ptrdiff_t *reserve(self, int count) except NULL
    cdef int add_array(self, cnp.ndarray array, str name) except -1
    cdef int prefer_lanes(self, int slot, bint as_float) except -1
    cdef int broadcast(self, const ptrdiff_t *shape, int ndim, str name) except -1
    cdef int operand(self, x, str name, bint promotes=*) except -1
    cdef int fix_axis(self, axis, group_size) except -1
    cdef int as_constant(self, cnp.ndarray array, str name, bint as_float) except -1
    cdef int bind_result(self, out, cnp.dtype dtype, bint c_order) except -1
    cdef int copy_if_overlapping(self, qk_array *array) except -1
    cdef int note(self, str reason, Py_ssize_t copied_bytes) except -1
    cdef object run(self, const char *kernel)
    cdef object finish(self, const char *kernel, int threads)


cdef PyObject *observe_next_call(PyObject *observer) noexcept
cdef Call begin(Frame *frame, str op)


cdef inline bint is_single(cnp.ndarray array) noexcept:
    cdef int axis
    for axis in range(array.ndim):
        if array.shape[axis] != 1:
            return False
    return True
