from qkernels.core._types import Array, DType, Operand

def ele_qmul(
    lhs: Operand,
    rhs: Operand,
    lhs_scale: Operand,
    rhs_scale: Operand,
    res_scale: Operand,
    *,
    lhs_zero_point: Operand = 0,
    rhs_zero_point: Operand = 0,
    res_zero_point: Operand = 0,
    axis: int | None = None,
    out: Operand = None,
    out_dtype: DType = None,
) -> Array: ...

ele_qadd = ele_qmul
ele_qsub = ele_qmul
