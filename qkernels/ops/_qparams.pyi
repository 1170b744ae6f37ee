from qkernels.core._types import Array, DType, Operand

def choose_qparams(
    x: Operand,
    dtype: DType = ...,
    *,
    symmetric: bool = False,
    axis: int | None = None,
    group_size: int | None = None,
    code_range: tuple[int, int] | None = None,
) -> tuple[Array, Array]: ...
