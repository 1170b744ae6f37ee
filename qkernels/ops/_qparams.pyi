from qkernels.core._types import Array, DType, Operand, PerAxis

def choose_qparams(
    x: Operand,
    dtype: DType = ...,
    *,
    symmetric: bool = False,
    axis: int | None = None,
    group_size: PerAxis | None = None,
    code_range: tuple[int, int] | None = None,
    scale_dtype: DType = ...,
) -> tuple[Array, Array]: ...
