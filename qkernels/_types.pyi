from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Operand: TypeAlias = Any  # an array, tensor, buffer, list or scalar
DType: TypeAlias = Any  # a NumPy, ml_dtypes or torch dtype, or its name
Step: TypeAlias = str | tuple[Any, ...] | list[Any]
Steps: TypeAlias = Sequence[Step] | None
Rounding: TypeAlias = Literal["single", "double", "double_up"]
Compute: TypeAlias = Literal["f32", "int16", "bf16", "int8"]
