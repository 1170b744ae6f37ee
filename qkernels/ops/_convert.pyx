"""Into and out of integers: each conversion is a load and a store of a chain."""

from qkernels.core._c cimport QK_NO_VALUE, qk_value
from qkernels.core._call cimport Call, Frame, begin, is_float
from qkernels.core._chain cimport Scaling, fixed_point, load, rescale, run_chain
from qkernels.core._result cimport DEQUANTIZED, QUANTIZED, UNCHANGED, choose_result, store_value
from qkernels.core._runtime cimport core

import numpy as np

from qkernels.core._interop import to_array
from qkernels.core._cache import cached
from qkernels.core._runtime import composite


cdef object run_conversion(Call call, Scaling slots):
    call.check_room()
    cdef const char *kernel = core.graph_compile(call.graph, call.runtime.backend)
    core.graph_only_converts(call.graph, call.runtime.backend, slots.scale, slots.zero_point)
    return call.run(kernel)


@cached
def quantize(x, scale, zero_point=0, *, axis=None, group_size=None, out=None, out_dtype=None):
    """Compute `saturate(round_half_even(x / scale) + zero_point)`, with NaN stored as the zero point.

    Parameters are scalars, 1-D along `axis`, or, with `group_size`, one per group along `axis`.

    >>> qk.quantize([0.25, 0.75, 1e9], 0.5, np.uint8(10))
    array([ 10,  12, 255], dtype=uint8)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "quantize")
    call.value = call.operand(x, "x")
    call.fix_axis(axis, group_size)
    cdef Scaling slots = choose_result(call, out, out_dtype, QUANTIZED, scale, zero_point, "scale", "zero_point")
    store_value(call, slots.scale, slots.zero_point)
    return run_conversion(call, slots)


@cached
def dequantize(q, scale, zero_point=0, *, axis=None, group_size=None, out=None, out_dtype=None):
    """Compute `float32(q - zero_point) * scale`. Parameters are as for `quantize`.

    >>> qk.dequantize(np.int8([1, 2, 3]), [0.5, 10.0], group_size=2)
    array([ 0.5,  1. , 30. ], dtype=float32)
    """
    cdef Frame frame
    cdef Call call = begin(&frame, "dequantize")
    cdef qk_value tensor = call.operand(q, "q")
    call.fix_axis(axis, group_size)
    if scale is None:
        raise TypeError("scale is None; it must be a number or an array of numbers")
    cdef Scaling slots = load(call, tensor, scale, zero_point, "scale", "zero_point")
    choose_result(call, out, out_dtype, DEQUANTIZED, None, 0, None, None)
    store_value(call, QK_NO_VALUE, QK_NO_VALUE)
    return run_conversion(call, slots)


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
    call.value = core.graph_prepare_cast(call.graph, call.value, call.job.operands[0].type)
    store_value(call, QK_NO_VALUE, QK_NO_VALUE)
    return run_chain(call)


@cached
def requantize(acc, multiplier, shift, zero_point=0, *, rounding="single", axis=None, out=None, out_dtype=None):
    """Compute `saturate(((acc * multiplier + r) >> shift) + zero_point)` exactly, with `r = 2 ** (shift - 1)`.

    For shifts over 31, the roundings "double" (gemmlowp's) and "double_up" (Arm's) change `r` by 2 ** 30.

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
