from typing import Literal

from qkernels.core._types import Array, DType, Operand, Steps

def reduce(
    op: Literal["sum", "mean", "min", "max", "absmax"],
    x: Operand,
    axis: int | tuple[int, ...] | None = None,
    *,
    keepdims: bool = False,
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    post_ops: Steps = (),
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def softmax(
    x: Operand,
    *,
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    post_ops: Steps = (),
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def rms_norm(
    x: Operand,
    gain: Operand = None,
    *,
    eps: float = 1e-6,
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    post_ops: Steps = (),
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def layer_norm(
    x: Operand,
    gain: Operand = None,
    bias: Operand = None,
    *,
    eps: float = 1e-5,
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    post_ops: Steps = (),
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def rope(
    x: Operand, cos: Operand, sin: Operand, *, interleaved: bool = False, out: Operand = None, out_dtype: DType = None
) -> Array: ...
