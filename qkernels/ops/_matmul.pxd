# The rules that convolution shares with matmul.
cimport numpy as cnp

from qkernels.core._c cimport QK_NO_TYPE, qk_compute, qk_type, qk_value
from qkernels.core._call cimport Call


cdef qk_compute checked_compute(compute) except *
cdef qk_type type_of_activations(cnp.ndarray x, x_scale) except QK_NO_TYPE
cdef qk_value checked_bias(Call call, bias, bint is_exact, bint has_scales) except -1
cdef int finish_product(Call call, qk_type element, post_ops, out_scale, out_zero_point, out, out_dtype) except -1
