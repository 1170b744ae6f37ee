from typing import Any

from qkernels.core._interop import Array

class Taps:
    codes: Array
    scales: Array | None
    zero_points: Array
    groups: int
    def __init__(self, codes: Array, scales: Array | None, zero_points: Array, groups: int) -> None: ...
    def nbytes(self) -> int: ...
    def format_key(self) -> tuple[Any, ...]: ...
