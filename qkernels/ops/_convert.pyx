"""Into and out of integers: each conversion is a load and a store of a chain."""

from qkernels.core cimport _parameters as parameters
from qkernels.core._arrays cimport as_dtype, as_tuple, result_type, type_dtype, type_name
from qkernels.core._c cimport (QK_BOOL, QK_F32, QK_HALF_EVEN, QK_NO_VALUE, QK_U8, qk_array, qk_array_of, qk_code_rule,
                               qk_is_float, qk_is_small_float, qk_plain_rule, qk_rounding, qk_size, qk_type, qk_value)
from qkernels.core._call cimport Call, Frame, begin, is_float
from qkernels.core._chain cimport Scaling, fixed_point, load, rescale, run_chain
from qkernels.core._result cimport DEQUANTIZED, QUANTIZED, UNCHANGED, choose_result, store_value
from qkernels.core._runtime cimport core

import numpy as np

from qkernels.core._interop import to_array
from qkernels.core._cache import cached
from qkernels.core._runtime import composite
from qkernels.ops._blocks import Blocks

cdef tuple ROUNDINGS = ("half_even", "half_away", "half_up", "floor", "ceil", "trunc")  # in the order of qk_rounding


cdef object run_conversion(Call call, Scaling slots, qk_code_rule rule):
    call.check_room()
    cdef const char *kernel = core.graph_compile(call.graph, call.runtime.backend)
    core.graph_only_converts(call.graph, call.runtime.backend, slots.scale, slots.zero_point, rule)
    return call.run(kernel)


cdef tuple fix_groups(Call call, axis, group_size, scale, zero_point):
    """Returns the scale and the zero point, which have been spread if `group_size` describes blocks."""
    if isinstance(group_size, (tuple, list)):
        blocks = Blocks.of(as_tuple(call.job.shape, call.job.ndim), group_size, axis)
        scale = blocks.spread(scale, "scale")
        zero_point = blocks.spread(zero_point, "zero_point")
        axis = blocks.axis
        group_size = blocks.group_size
    call.fix_axis(axis, group_size)
    return scale, zero_point


cdef qk_code_rule checked_rule(qk_type code, code_range, rounding) except *:
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise ValueError(f"rounding is {rounding!r}; it must be one of {', '.join(ROUNDINGS)}")
    cdef int index = ROUNDINGS.index(rounding)
    if qk_is_float(code) and index != QK_HALF_EVEN:
        raise ValueError(f"rounding is {rounding!r}; for codes of {type_name(code)} it must be 'half_even'")
    return qk_code_rule(<qk_rounding>index, parameters.checked_code_range(code_range, code))


@cached
def quantize(x, scale, zero_point=0, *, axis=None, group_size=None, code_range=None, rounding="half_even", out=None,
             out_dtype=None):
    """Compute `saturate(round(x / scale) + zero_point)`, with NaN stored as the zero point.

    Parameters are scalars, 1-D along `axis`, or, with `group_size`, one per group along `axis`. A tuple as `group_size`
    means blocks over the last axes. A `code_range` of `(low, high)` narrows the codes. `rounding` is "half_even",
    "half_away", "half_up", "floor", "ceil" or "trunc". A float of 8 bits or fewer gets `x / scale`, saturated.

    >>> qk.quantize([0.25, 0.75, 1e9], 0.5, np.uint8(10))
    array([ 10,  12, 255], dtype=uint8)
    >>> qk.quantize([0.75, -1e9], 0.5, code_range=(-32, 31), rounding="floor")
    array([  1, -32], dtype=int8)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "quantize")
    call.value = call.operand(x, "x")
    scale, zero_point = fix_groups(call, axis, group_size, scale, zero_point)
    cdef Scaling slots = choose_result(call, out, out_dtype, QUANTIZED, scale, zero_point, "scale", "zero_point")
    cdef qk_type code = call.job.operands[0].type
    cdef qk_code_rule rule = checked_rule(code, code_range, rounding)
    call.converted = core.graph_quantize(call.graph, call.value, code, slots.scale, slots.zero_point, rule)
    core.graph_store(call.graph, 0, call.converted)
    return run_conversion(call, slots, rule)


@cached
def dequantize(q, scale, zero_point=0, *, axis=None, group_size=None, out=None, out_dtype=None):
    """Compute `float32(q - zero_point) * scale`. Parameters are as for `quantize`.

    >>> qk.dequantize(np.int8([1, 2, 3]), [0.5, 10.0], group_size=2)
    array([ 0.5,  1. , 30. ], dtype=float32)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "dequantize")
    cdef qk_value tensor = call.operand(q, "q")
    scale, zero_point = fix_groups(call, axis, group_size, scale, zero_point)
    if scale is None:
        raise TypeError("scale is None; it must be a number or an array of numbers")
    cdef Scaling slots = load(call, tensor, scale, zero_point, "scale", "zero_point")
    choose_result(call, out, out_dtype, DEQUANTIZED, None, 0, None, None)
    store_value(call, QK_NO_VALUE, QK_NO_VALUE)
    if qk_is_small_float(call.job.operands[0].type):  # the kernel for groups would take that for quantizing
        return run_chain(call)
    return run_conversion(call, slots, qk_plain_rule(QK_F32))


@cached
def fake_quantize(x, scale, zero_point=0, *, dtype=np.int8, axis=None, group_size=None, code_range=None,
                  rounding="half_even", out=None, out_dtype=None):
    """Compute `dequantize(quantize(x, ...))` in one pass, with codes of `dtype`. The result has the dtype of `x`.

    >>> qk.fake_quantize(np.float32([0.3, 1.1, 99]), 0.5, code_range=(-8, 7))
    array([0.5, 1. , 3.5], dtype=float32)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "fake_quantize")
    cdef qk_value real = call.operand(x, "x")
    scale, zero_point = fix_groups(call, axis, group_size, scale, zero_point)
    cdef qk_type code = result_type(as_dtype(dtype, "dtype"), "dtype")
    if code == QK_BOOL or (qk_is_float(code) and not qk_is_small_float(code)):
        raise TypeError(f"dtype is {type_name(code)}; it must be an integer type, or a float of at most 8 bits")
    cdef qk_code_rule rule = checked_rule(code, code_range, rounding)
    cdef Scaling slots = Scaling(parameters.scale(call, scale, "scale", True),
                                 parameters.zero_point(call, zero_point, "zero_point", code))
    if slots.zero_point:
        call.prefer_lanes(slots.zero_point, False)
    if out is None and out_dtype is None and qk_is_float(call.first_type) and qk_size(call.first_type) < 4:
        out_dtype = type_dtype(call.first_type)
    choose_result(call, out, out_dtype, DEQUANTIZED, None, 0, None, None)
    cdef qk_value codes = core.graph_quantize(call.graph, real, code, slots.scale, slots.zero_point, rule)
    call.value = core.graph_dequantize(call.graph, core.graph_narrow(call.graph, codes, code), slots.scale,
                                       slots.zero_point)
    store_value(call, QK_NO_VALUE, QK_NO_VALUE)
    return run_chain(call)


cdef void copy_as_bytes(Call call) noexcept:
    """Storing a small float would saturate an infinity."""
    call.job.operands[0].type = QK_U8
    call.job.count = 1
    cdef qk_array codes = call.job.operands[1]
    codes.type = QK_U8
    call.value = core.graph_array(call.graph, &codes)


@cached
def reorder(x, *, out=None, out_dtype=None):
    """Copy `x` into C order, or into the layout of `out`, with a cast that rounds once and saturates.

    >>> qk.reorder(np.float32([[1.5, 300], [-2.5, 4]]).T, out_dtype=np.int8)
    array([[  2,  -2],
           [127,   4]], dtype=int8)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "reorder")
    call.value = call.operand(x, "x")
    choose_result(call, out, out_dtype, UNCHANGED, None, 0, None, None, True)
    cdef bint keeps_type = call.first_type == call.job.operands[0].type and qk_array_of(call.graph, call.value)
    if keeps_type and qk_is_small_float(call.first_type) and not call.is_captured:
        copy_as_bytes(call)
    call.value = core.graph_prepare_cast(call.graph, call.value, call.job.operands[0].type)
    store_value(call, QK_NO_VALUE, QK_NO_VALUE)
    return run_chain(call)


@cached
def requantize(acc, multiplier, shift, zero_point=0, *, rounding="single", axis=None, out=None, out_dtype=None):
    """Compute `saturate(((acc * multiplier + r) >> shift) + zero_point)` exactly, with `r = 2 ** (shift - 1)`.

    For shifts over 31, the roundings "double" (gemmlowp's) and "double_up" (Arm's) change `r` by 2 ** 30.
    "half_even" and "floor" round the exact quotient.

    >>> qk.requantize([100, -1000], *qk.quantize_multiplier(0.03))
    array([  3, -30], dtype=int8)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "requantize")
    call.value = call.operand(acc, "acc")
    if is_float(call, call.value):
        raise TypeError("acc holds floats; it must hold integers (`quantize` takes floats)")
    call.fix_axis(axis, None)
    cdef (qk_value, qk_value) factor = fixed_point(call, multiplier, shift, True)
    cdef Scaling slots = choose_result(call, out, out_dtype, QUANTIZED, None, zero_point, None, "zero_point")
    rescale(call, factor[0], factor[1], slots.zero_point, rounding)
    store_value(call, QK_NO_VALUE, QK_NO_VALUE)
    return run_chain(call)


@composite
def quantize_multiplier(real):
    """Split float64 factors as TFLite does, into `(multiplier, shift)` with `real` near `multiplier / 2 ** shift`.

    A scalar gives two ints, and an array two int32 arrays. Factors below 2 ** -32 give the multiplier 0.

    >>> qk.quantize_multiplier(0.75)
    (1610612736, 31)
    """
    values = to_array(real, "real")
    if not np.can_cast(values.dtype, np.float64):
        raise TypeError(f"real has dtype {values.dtype}; it must hold real numbers")
    values = values.astype(np.float64)
    refused = ~((values >= 0) & (values < 2.0**30 - 0.25))  # above this, the shift would round to 0
    if refused.any():
        raise ValueError(f"real holds {values[refused][0]}; it must be at least 0 and below 2 ** 30")
    fraction, exponent = np.frexp(values)
    multiplier = ((fraction * 2.0**32).astype(np.int64) + 1) >> 1  # ties away from zero
    carried = multiplier >> 31
    multiplier, shift = multiplier >> carried, 31 - exponent - carried
    multiplier, shift = np.where(shift > 62, 0, multiplier), np.where(shift > 62, 31, shift)
    return (multiplier.astype(np.int32), shift.astype(np.int32)) if values.ndim else (int(multiplier), int(shift))
