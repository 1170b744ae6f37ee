"""The typed nodes of a trace. They are those of graph.h, with windows for operands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qkernels.core._expression import RUNNING, Fragment
from qkernels.fusion._capture import OPERAND, describe_dtype
from qkernels.fusion._windows import Access, Window


class Operation(NamedTuple):
    opcode: int
    is_float: bool
    low: int
    high: int
    number: float = 0.0


@dataclass(eq=False, slots=True)
class Node:
    operation: Operation
    inputs: tuple[Node | None, ...]
    window: Window | None
    serial: int  # a node's is higher than those of its inputs
    windows: frozenset[Window]  # that it depends on


def in_order(roots: Iterable[Node]) -> list[Node]:
    """All that the roots depend on."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = {node for node in pending.pop().inputs if node and node not in found}
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.serial)


class Nodes:
    """Makes each distinct node once, so that a repeated subexpression is computed once."""

    def __init__(self) -> None:
        self._known: dict[Any, Node] = {}

    def make(self, operation: Operation, inputs: tuple[Node | None, ...] = (), window: Window | None = None) -> Node:
        key = operation[:-1], operation.number.hex(), inputs, window
        if key not in self._known:
            windows = frozenset([window] if window else []).union(*(node.windows for node in inputs if node))
            self._known[key] = Node(operation, inputs, window, len(self._known), windows)
        return self._known[key]

    def operand(self, window: Window, like: Node | None = None) -> Node:
        """If it holds the values of `like`, it keeps their range."""
        _, is_float, low, high = describe_dtype(window.buffer.dtype, "an array")
        if like and not is_float:
            low, high = (min(max(end, low), high) for end in (like.operation.low, like.operation.high))
        return self.make(Operation(OPERAND, is_float, low, high), window=window)

    def with_windows(self, root: Node, change: Callable[[Window], Window]) -> Node:
        copies: dict[Node, Node] = {}
        for node in in_order([root]):
            inputs = tuple(one and copies[one] for one in node.inputs)
            copies[node] = self.make(node.operation, inputs, node.window and change(node.window))
        return copies[root]


class Formula(NamedTuple):
    """It becomes an Expression when the program runs."""

    fragment: Fragment
    inputs: tuple[Access, ...]
    more_outs: tuple[Access, ...]


def formula_of(
    roots: Sequence[Node],
    access_of: Callable[[Window], Access | None],
    more_outs: tuple[Access, ...] = (),
    types_seen: int = 0,
) -> Formula:
    """A window whose access is None stands for the running value of a chain."""
    nodes = in_order(roots)
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate([None, *nodes])}
    inputs: list[Access] = []
    rows = []
    for node in nodes:
        access = access_of(node.window) if node.window else None
        opcode, is_float, low, high, number = node.operation
        array = len(inputs) if access else RUNNING if node.window else 0
        rows.append((opcode, tuple(numbers[one] for one in node.inputs), is_float, low, high, number, array))
        if access:
            inputs.append(access)
    return Formula(Fragment(rows, tuple(numbers[root] for root in roots), types_seen), tuple(inputs), more_outs)
