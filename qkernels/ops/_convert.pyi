from typing import Any

from qkernels.core._types import Array, DType, Operand, Rounding

def quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    axis: int | None = None,
    group_size: int | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def dequantize(
    q: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    axis: int | None = None,
    group_size: int | None = None,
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
    rounding: Rounding = "single",
    axis: int | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def quantize_multiplier(real: Operand) -> tuple[Any, Any]: ...
