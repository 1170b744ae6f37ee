from qkernels.core._c cimport qk_step, qk_value
from qkernels.core._call cimport Call


cdef struct Scaling:
    qk_value scale, zero_point

cdef Scaling load(Call call, qk_value tensor, scale, zero_point, str scale_name, str zero_point_name) except *
cdef int binary_step(op) except -1
cdef void note_bit_pattern(Call call, qk_value value) noexcept
cdef bint starts_with_wrap(post_ops) except -1
cdef int apply(Call call, qk_step step, qk_value operand) except -1
cdef int rescale(Call call, qk_value multiplier, qk_value shift, qk_value zero_point, rounding) except -1
cdef (qk_value, qk_value) fixed_point(Call call, multiplier, shift, bint is_parameter) except *
cdef int add_step(Call call, step, str name) except -1
cdef int add_post_ops(Call call, post_ops) except -1
cdef object run_chain(Call call)
