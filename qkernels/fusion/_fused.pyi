from collections.abc import Callable
from typing import Any

UNBOUND: object
IS_FIXED: int
IS_NEW: int

def are_current(bindings: tuple[Any, ...]) -> bool: ...

class Shortcut:
    listed: list[Any]
    def record(
        self, run: Callable[[], Any], places: list[tuple[int, int, Any]], bindings: tuple[Any, ...], kept: object
    ) -> None: ...

class Fused:
    __wrapped__: Callable[..., Any]
    def __init__(self, function: Callable[..., Any], runner: Callable[..., Any]) -> None: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
