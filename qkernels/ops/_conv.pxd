# The geometry that pooling shares with convolution.
cimport numpy as cnp

from qkernels.core._c cimport qk_window_axis
from qkernels.core._call cimport Call


cdef int read_axes(cnp.ndarray x, qk_window_axis *axes) except -1
cdef Py_ssize_t along_axis(given, str name, int axis, int count) except -1
cdef int place_windows(Call call, qk_window_axis *axes, int count, stride, padding, dilation) except -1
