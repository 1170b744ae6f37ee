from typing import Literal

from qkernels.core._types import Array, DType, Operand, Padding, PerAxis, Steps

def pool(
    op: Literal["max", "sum", "mean"],
    x: Operand,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    count_padding: bool = False,
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    post_ops: Steps = (),
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
