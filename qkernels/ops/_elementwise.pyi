from qkernels.core._types import Array, DType, Operand, Step, Steps

def binary(
    op: str,
    a: Operand,
    b: Operand,
    *,
    post_ops: Steps = (),
    a_scale: Operand = None,
    a_zero_point: Operand = 0,
    b_scale: Operand = None,
    b_zero_point: Operand = 0,
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    axis: int | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def unary(
    op: Step,
    x: Operand,
    *,
    post_ops: Steps = (),
    x_scale: Operand = None,
    x_zero_point: Operand = 0,
    out_scale: Operand = None,
    out_zero_point: Operand = 0,
    axis: int | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
def select(
    condition: Operand, a: Operand, b: Operand, *, post_ops: Steps = (), out: Operand = None, out_dtype: DType = None
) -> Array: ...
