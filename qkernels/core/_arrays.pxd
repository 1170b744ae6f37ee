cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from qkernels.core._c cimport QK_NO_TYPE, qk_array, qk_job, qk_range, qk_runtime, qk_type


cdef enum:
    ELEMENTS_WORTH_RELEASING_THE_GIL = 1 << 15

cdef str type_name(qk_type element)
cdef cnp.dtype type_dtype(qk_type element)
cdef qk_type element_type(cnp.dtype dtype, str name) except QK_NO_TYPE
cdef qk_type result_type(cnp.dtype dtype, str name) except QK_NO_TYPE
cdef cnp.dtype as_dtype(spelling, str name)
cdef cnp.ndarray as_array(x, str name)
cdef Py_ssize_t as_index(x, str name, low, high) except? -1
cdef tuple as_tuple(const ptrdiff_t *values, int count)

cdef int describe(cnp.ndarray array, str name, qk_array *to, ptrdiff_t *dims) except -1
cdef int run_job(const qk_runtime *runtime, const qk_job *job) noexcept
cdef qk_range scan(const qk_runtime *runtime, const qk_array *array) except *
cdef qk_range integer_range(const qk_runtime *runtime, cnp.ndarray array, const qk_array *described) except *

cdef cnp.ndarray wrap(cnp.dtype dtype, int ndim, const ptrdiff_t *shape, const ptrdiff_t *strides, char *data)
cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, const ptrdiff_t *shape, const qk_array *like)
cdef cnp.ndarray aligned_zeros(Py_ssize_t rows, Py_ssize_t row_bytes)
cdef object wrong_shape(out, tuple wanted)
cdef int check_writable(cnp.ndarray out) except -1
cdef (char *, char *) bounds(const qk_array *array) noexcept
cdef bint may_share_memory(const qk_array *a, const qk_array *b) except -1
cdef bint is_same_view(const qk_array *a, const qk_array *result) noexcept
cdef cnp.ndarray redirect_to_copy(qk_array *array)
