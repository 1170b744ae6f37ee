from qkernels.core._c cimport qk_step, qk_type
from qkernels.core._call cimport Call


cdef struct Scaling:
    int scale, zero_point  # slots

cdef qk_type tensor_type(Call call, int slot) noexcept
cdef Scaling load(Call call, int slot, scale, zero_point, str scale_name, str zero_point_name) except *
cdef int binary_step(op) except -1
cdef void note_bit_pattern(Call call, int slot) noexcept
cdef int apply(Call call, qk_step step, int slot) except -1
cdef int rescale(Call call, int multiplier, int shift, int zero_point, rounding) except -1
cdef (int, int) fixed_point(Call call, multiplier, shift, bint is_parameter) except *
cdef int add_step(Call call, step, str name) except -1
cdef int add_post_ops(Call call, post_ops) except -1
cdef object run_chain(Call call)
