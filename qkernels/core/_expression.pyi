from typing import Any

from qkernels.core._interop import Array

RUNNING: int

class Fragment:
    def __init__(self, nodes: list[tuple[Any, ...]], results: tuple[int, ...], types_seen: int) -> None: ...

class Expression:
    def __init__(self, fragment: Fragment, arrays: tuple[Array, ...], more_outs: tuple[Array, ...] = ()) -> None: ...
