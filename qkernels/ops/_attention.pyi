from qkernels.core._types import Array, Compute, DType, Operand

def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool = False,
    window: int | None = None,
    mask: Operand = None,
    scale: float | None = None,
    k_scale: Operand = None,
    v_scale: Operand = None,
    compute: Compute = "f32",
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...
