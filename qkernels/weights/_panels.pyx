"""The C view of packed weights. It checks every size, so that no kernel can be led out of bounds."""

cimport cython
from libc.stdint cimport uint8_t, uint64_t

from qkernels.core._c cimport QK_OCTET, QK_PANEL, qk_ceil_div

import math

cnp.import_array()

PANEL, OCTET = QK_PANEL, QK_OCTET

cdef enum:
    CACHED_BYTES = 20 << 20  # of weights, in a last-level cache

cdef uint64_t bytes_read = 0  # by all products; it only steers prefetching, so threads may race for it


cdef qk_weight_part locate(const uint8_t[:, :, :, ::1] part, tuple full, Py_ssize_t line_bytes) except *:
    """`part` has the axes batch, panel, group and bytes. The first three have the lengths in `full`, or 1."""
    cdef int axis
    cdef Py_ssize_t[3] strides
    for axis in range(3):
        if part.shape[axis] not in (1, full[axis]) or part.shape[3] != line_bytes:
            raise ValueError("the packed arrays do not fit the weights' shape")
        strides[axis] = part.strides[axis] if part.shape[axis] > 1 else 0
    with cython.boundscheck(False):
        return qk_weight_part(<const char *>&part[0, 0, 0, 0], strides[1], strides[2], strides[0])


cdef class Panels:
    def __cinit__(self, tuple shape, int bits, Py_ssize_t group_size, codes, scale, zero_point, offset, int zero_bias,
                  bint near_zeros, column_scales, order):
        cdef qk_weights *w = &self.weights
        if min(shape) < 0 or bits not in (4, 8) or group_size < 1 or scale.itemsize not in (2, 4):
            raise ValueError("the packed weights are inconsistent")
        self.batch_shape, w.k, w.n = shape[:-2], shape[-2], shape[-1]
        w.bits, w.group_size, w.zero_bias, w.near_zeros = bits, group_size, zero_bias, near_zeros
        w.half_scales = scale.itemsize == 2
        full = (math.prod(self.batch_shape), qk_ceil_div(w.n, QK_PANEL), max(1, qk_ceil_div(w.k, group_size)))
        w.codes = locate(codes, (*full[:2], 1), qk_ceil_div(w.k, QK_OCTET) * QK_PANEL * bits)
        w.scale = locate(scale.view("u1"), full, QK_PANEL * scale.itemsize)
        if zero_point is not None:
            w.zero_point = locate(zero_point, full, QK_PANEL)
        if offset is not None:
            w.offset = locate(offset.view("u1"), full, QK_PANEL * 4)
        self.parts = (codes, scale, zero_point, offset)
        self.column_scales, self.order, self.column_sums = column_scales, order, []
        self.has_single_sum = offset is None and not w.scale.group_stride
        self.bytes, self.last_read = codes.nbytes + scale.nbytes, bytes_read

    cdef qk_weights read(self) noexcept:
        """For one product. A model's layers push each other out of the caches, however small each one is."""
        global bytes_read
        cdef qk_weights weights = self.weights
        bytes_read += self.bytes
        weights.in_memory, self.last_read = bytes_read - self.last_read > CACHED_BYTES, bytes_read
        return weights

    cdef Panels for_exact_sums(self):
        """The same codes, whose exact product is neither scaled nor reordered."""
        cdef qk_weights *w = &self.weights
        return Panels((*self.batch_shape, w.k, w.n), w.bits, w.group_size, *self.parts, w.zero_bias, w.near_zeros, None,
                      None)

    cdef int keep_column_sums(self, const int32_t[:, ::1] sums) except -1:
        """Threads that race here bring equal sums, and all of them stay alive."""
        self.column_sums.append(sums.base)
        self.located_column_sums.panel_stride = QK_PANEL * sizeof(int32_t)
        self.located_column_sums.batch_stride = sums.strides[0]
        with cython.boundscheck(False):
            self.located_column_sums.data = <const char *>&sums[0, 0]
        return 0
