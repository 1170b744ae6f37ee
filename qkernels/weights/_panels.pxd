cimport numpy as cnp
from libc.stdint cimport int32_t, uint64_t

from qkernels.core._c cimport qk_weight_part, qk_weights


cdef class Panels:
    cdef qk_weights weights
    cdef uint64_t bytes, last_read
    cdef list column_sums  # empty until a call needs them
    cdef qk_weight_part located_column_sums
    cdef tuple batch_shape
    cdef tuple parts  # keeps the memory that `weights` points into
    cdef object column_scales  # (..., 1, N), or None unless there are ungrouped scales
    cdef object order  # of k, or None
    cdef bint has_single_sum

    cdef qk_weights read(self) noexcept
    cdef Panels for_exact_sums(self)
    cdef int keep_column_sums(self, const int32_t[:, ::1] sums) except -1
