"""The memory of packed filters: their codes as they came, and each layout of them that a convolution has needed."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from qkernels.core._arrays cimport aligned_zeros
from qkernels.core._runtime cimport core

import numpy as np

cnp.import_array()


cdef cnp.ndarray own_copy(values, dtype, shape):
    copy = np.array(np.broadcast_to(values, shape), dtype, order="C")
    copy.flags.writeable = False
    return copy


@cython.final
cdef class Taps:
    def __cinit__(self, codes, scales, zero_points, Py_ssize_t groups):
        count = len(codes)
        self.codes = own_copy(codes, codes.dtype, codes.shape)
        self.scales = None if scales is None else own_copy(scales, np.float32, count)
        self.zero_points = own_copy(zero_points, np.int32, count)
        self.layouts = {}
        weights = np.subtract(self.codes.reshape(count, -1), self.zero_points[:, None], dtype=np.int16)
        self.sums = weights.sum(1, np.int64)
        self.filters.count = count
        self.filters.groups = groups
        self.filters.channels = codes.shape[-1]
        self.filters.codes = self.codes.data
        self.filters.is_signed = codes.dtype == np.int8
        self.filters.zero_points = <const int32_t *>self.zero_points.data
        if scales is not None:
            self.filters.scales = <const float *>self.scales.data
        self.filters.largest_scale = 1 if scales is None else np.abs(self.scales).max()
        self.filters.sums = <const int64_t *>self.sums.data
        self.filters.fit_int8 = np.iinfo(np.int8).min <= weights.min() and weights.max() <= np.iinfo(np.int8).max
        self.filters.largest_norm = np.abs(weights, out=weights).sum(1, np.int64).max()

    @property
    def groups(self):
        return self.filters.groups

    def nbytes(self):
        arrays = [self.codes, self.scales, self.zero_points, self.sums, *list(self.layouts.values())]
        return sum([array.nbytes for array in arrays if array is not None])

    def format_key(self):
        """Filters that agree in this give results of the same shapes and dtypes, and are refused alike."""
        return np.shape(self.codes), self.codes.dtype.name, self.groups, self.scales is None

    cdef cnp.ndarray lines(self, const qk_filter_layout *layout):
        key = (<size_t>layout.engine, layout.method, layout.fold, layout.taps_per_run)
        cdef cnp.ndarray lines = self.layouts.get(key)
        if lines is None:
            lines = aligned_zeros(1, layout.bytes)
            with nogil:
                core.write_lines(&self.filters, layout, lines.data)
            self.layouts[key] = lines
        return lines
