from collections.abc import Sequence
from typing import Any, Literal

from qkernels.core._interop import Array as Array

type Operand = Any  # an array, tensor, buffer, list or scalar
type DType = Any  # a NumPy, ml_dtypes or torch dtype, or its name
type Step = str | tuple[Any, ...] | list[Any]
type Steps = Sequence[Step] | None
type Rounding = Literal["half_even", "half_away", "half_up", "floor", "ceil", "trunc"]
type FixedRounding = Literal["single", "double", "double_up", "half_even", "floor"]
type Compute = Literal["f32", "int16", "bf16", "int8"]
type PerAxis = int | Sequence[int]
type Padding = Literal["same", "valid"] | int | Sequence[int | Sequence[int]]
