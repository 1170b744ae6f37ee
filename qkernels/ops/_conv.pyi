from qkernels.core._types import Array, Compute, DType, Operand, Padding, PerAxis, Steps
from qkernels.weights._filters import PackedFilters

def conv(
    x: Operand,
    w: PackedFilters,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    bias: Operand = None,
    compute: Compute = "f32",
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    post_ops: Steps = (),
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
