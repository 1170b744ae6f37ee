from qkernels.core._c cimport QK_BF16, QK_E4M3, QK_E8M0, QK_F16, QK_F32, QK_F64, qk_array, qk_type, qk_value
from qkernels.core._call cimport Call
from qkernels.core._chain cimport Scaling


cdef enum:
    SMALL_FLOAT_TYPES = (2 << QK_E8M0) - (1 << QK_E4M3)
    FLOAT_TYPES = 1 << QK_F32 | 1 << QK_F16 | 1 << QK_BF16 | 1 << QK_F64 | SMALL_FLOAT_TYPES

# Which rule gives a result its dtype where the caller does not.
cdef enum Default:
    PROMOTED, QUANTIZED, DEQUANTIZED, UNCHANGED

cdef Scaling choose_result(Call call, out, out_dtype, Default default, scale, zero_point, str scale_name,
                           str zero_point_name, bint c_order=*) except *
cdef bint is_code(qk_type element) noexcept
cdef int store(Call call, out, out_dtype, scale, zero_point, bint c_order=*) except -1
cdef void store_value(Call call, qk_value scale, qk_value zero_point) noexcept
cdef int copy_overlapping_inputs(Call call, const qk_array *result, bint allows_in_place) except -1
