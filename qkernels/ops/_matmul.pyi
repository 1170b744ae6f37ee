from qkernels.core._types import Array, Compute, DType, Operand, Steps
from qkernels.weights._weights import PackedWeights

def matmul(
    x: Operand,
    w: PackedWeights | Operand,
    *,
    bias: Operand = None,
    post_ops: Steps = (),
    compute: Compute = "f32",
    x_group_size: int | None = 32,
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    balance: Operand = None,
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def multiply_in_team(
    x: Array,
    w: PackedWeights,
    bias: Array | None,
    balance: Array,
    compute: Compute,
    x_group_size: int | None,
    out: Array | None,
    threads: int,
    team: int,
) -> Array: ...
