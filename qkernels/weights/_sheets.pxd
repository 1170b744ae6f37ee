cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t

from qkernels.core._c cimport qk_format


@cython.final
cdef class Sheets:
    cdef qk_format format
    cdef int code_bias  # makes integer codes unsigned
    cdef bint has_scale
    cdef readonly tuple batch_shape
    cdef readonly cnp.ndarray memory  # uint8 (matrices, bytes)
    cdef readonly object order  # for each packed k, the caller's; or None
    cdef object packed_rows  # the inverse of `order`
    cdef object cached_scales
    cdef object cached_sums  # int32 (matrices, N rounded up)

    cdef char *matrix(self, Py_ssize_t index) noexcept nogil
    cdef Sheets twin(self)
    cdef bint has_single_sum(self) noexcept
    cdef object column_scales(self)
    cdef const int32_t *column_sums(self, multiply) except NULL
