"""The global and closure variables that a function names. A trace is current while none of them has been rebound."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from qkernels.fusion._fused import UNBOUND, Fused

type Binding = tuple[dict[str, Any] | CellType, str | None, Any]

_LIBRARIES = {"qkernels", "numpy", *sys.stdlib_module_names} - {"__main__"}


@functools.lru_cache
def _global_names(code: CodeType) -> frozenset[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(own).union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _own_bindings(function: FunctionType) -> Iterator[Binding]:
    for name in _global_names(function.__code__):
        yield function.__globals__, name, function.__globals__.get(name, UNBOUND)
    for cell in function.__closure__ or ():
        yield cell, None, _contents(cell)


def _parts(value: Any) -> list[Any]:
    """What calling the value may call in turn."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, Fused):
        return [value.__wrapped__]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, FunctionType):
        return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return [type(value).__call__] if callable(value) else []


def bindings_of(*roots: Any) -> tuple[Binding, ...]:
    """Those of some callables, and of the functions that they name in turn."""
    found: list[Binding] = []
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        pending += _parts(value)
        if isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] not in _LIBRARIES:
            own = list(_own_bindings(value))
            found += own
            pending += [bound for _, _, bound in own]
    return tuple(found)
