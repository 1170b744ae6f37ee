from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qkernels.core._expression import Expression
from qkernels.core._interop import Array

OPERAND: int
MOST_OPERANDS: int
FLOAT_OPCODES: dict[str, int]
FLOAT64_READERS: range

def describe_dtype(dtype: np.dtype[Any], name: str) -> tuple[int, bool, int, int]: ...

class Capture:
    checks: list[tuple[int, tuple[Any, ...]]]
    nodes: list[tuple[Any, ...]]
    value: int
    converted: int
    narrowed: int
    types_seen: int
    widened: bool
    is_float: bool
    def stand_in(
        self, shape: tuple[int, ...], dtype: Any, declared: Any, low: int, high: int, types_seen: int, widened: bool
    ) -> Array: ...
    def call(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any: ...

def evaluate(expression: Expression, *, out: Array) -> Array: ...
def empty(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Array: ...
def window_on(base: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array: ...
