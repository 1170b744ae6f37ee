cimport cython
cimport numpy as cnp

from qkernels.core._c cimport qk_filter_layout, qk_filters


@cython.final
cdef class Taps:
    cdef qk_filters filters
    cdef readonly cnp.ndarray codes, scales, zero_points
    cdef cnp.ndarray sums
    cdef dict layouts

    cdef cnp.ndarray lines(self, const qk_filter_layout *layout)
