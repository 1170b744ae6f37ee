"""The steps of a trace, and the arguments of the calls that they become."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from qkernels.fusion._nodes import Formula, Node
from qkernels.fusion._windows import Access, Buffer, Shape


@dataclass(frozen=True, eq=False)
class Elementwise:
    shape: Shape
    nodes: tuple[Node, ...]
    results: tuple[Buffer, ...]

    def reads(self) -> set[Buffer]:
        return {window.buffer for node in self.nodes for window in node.windows}


@dataclass(frozen=True, eq=False)
class Call:
    """Among its arguments, an Access, a Formula or a Buffer stands for what the program has when it runs."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    results: tuple[Buffer, ...] = ()
    takes_out: bool = False  # or else it returns its results
    takes_post_ops: bool = False  # and they see the very values that its result would hold
    is_preparation: bool = False  # it checks or converts arguments, and runs before all other steps
    rows_shape: Shape | None = None  # of what it reads, if any block of those rows could be a call of its own

    def accesses(self) -> Iterator[Access]:
        return (leaf for leaf in leaves((self.arguments, self.keywords)) if isinstance(leaf, Access))

    def reads(self) -> set[Buffer]:
        found = leaves((self.arguments, self.keywords))
        return {
            leaf.buffer if isinstance(leaf, Access) else leaf for leaf in found if isinstance(leaf, Access | Buffer)
        }


type Step = Elementwise | Call


def leaves(value: Any) -> Iterator[Any]:
    """What a nest of plain tuples, lists, dicts and formulas holds."""
    if type(value) in (tuple, list, dict, Formula):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def with_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a nest of plain tuples, lists and dicts."""
    if type(value) is tuple or type(value) is list:
        return type(value)([with_leaves(item, change) for item in value])
    if type(value) is dict:
        return {key: with_leaves(item, change) for key, item in value.items()}
    return change(value)
