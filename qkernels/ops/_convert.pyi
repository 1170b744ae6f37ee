from typing import Any

from qkernels.core._types import Array, DType, FixedRounding, Operand, PerAxis, Rounding

def quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    axis: int | None = None,
    group_size: PerAxis | None = None,
    code_range: tuple[int, int] | None = None,
    rounding: Rounding = "half_even",
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def fake_quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    dtype: DType = ...,
    axis: int | None = None,
    group_size: PerAxis | None = None,
    code_range: tuple[int, int] | None = None,
    rounding: Rounding = "half_even",
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def dequantize(
    q: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    axis: int | None = None,
    group_size: PerAxis | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def reorder(x: Operand, *, out: Operand = None, out_dtype: DType = None) -> Array: ...
def requantize(
    acc: Operand,
    multiplier: Operand,
    shift: Operand,
    zero_point: Operand = 0,
    *,
    rounding: FixedRounding = "single",
    axis: int | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def quantize_multiplier(real: Operand) -> tuple[Any, Any]: ...
