"""Records what a function does to traced values: nodes for elementwise work, and steps for all that needs memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qkernels.core import _parameters
from qkernels.core._dispatch import intercepting
from qkernels.core._interop import to_array
from qkernels.fusion._capture import FLOAT64_READERS, MOST_OPERANDS, Capture, describe_dtype, window_on
from qkernels.fusion._nodes import Node, Nodes, Operation
from qkernels.fusion._steps import Call, Elementwise, Step, with_leaves
from qkernels.fusion._traced import HostFloat, Traced, refuse
from qkernels.fusion._windows import Buffer, NeedsCopyError, Shape, Window, common_shape

MOST_OPERATIONS = 1000
MOST_WINDOWS = MOST_OPERANDS - 8  # of one value, which leaves room for the operands of a step on it

# A value per row is stored, and not computed again for each element, if the rows are at least this long.
SHORTEST_SHARING_ROW = 8


def lanes_dtype(node: Node) -> np.dtype[Any]:
    return np.dtype(np.float32 if node.operation.is_float else np.int32)


class Tracer:
    """This holds the mechanics. Its subclass knows NumPy's functions and ours."""

    def __init__(self) -> None:
        self.nodes = Nodes()
        self.steps: list[Step] = []
        self.is_open = True
        self._operations = 0
        self._constants: dict[int, Buffer] = {}
        self.reductions: set[Buffer] = set()

    def ufunc(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def numpy_function(self, function: Any, arguments: Any, keywords: Any) -> Any:
        raise NotImplementedError

    def intercept(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def count_operation(self) -> None:
        if not self.is_open:
            refuse("a traced value after its function has returned")
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise ValueError(
                f"the function has more than {MOST_OPERATIONS} operations, which is the most that fuse takes"
            )

    # Values

    def array(self, buffer: Buffer, name: str = "an array") -> Traced:
        type_bit = describe_dtype(buffer.dtype, name)[0]
        node = self.nodes.operand(buffer.whole())
        dtype = buffer.dtype if buffer.dtype.isnative else buffer.dtype.newbyteorder("=")
        return Traced(self, node, buffer.shape, dtype, type_bit, shares_memory=not buffer.is_temporary)

    def constant(self, array: Any) -> Traced:
        """The program reads it where it lies."""
        if id(array) not in self._constants:
            self._constants[id(array)] = Buffer(array.dtype, array.shape, array.strides, constant=array)
        return self.array(self._constants[id(array)])

    def as_array(self, scalar: Buffer, dtype: Any, origin: Buffer | None) -> Buffer:
        buffer = Buffer(np.dtype(dtype), origin=origin)
        self.steps.append(Call(_scalar_array, (scalar, buffer.dtype), results=(buffer,), is_preparation=True))
        return buffer

    def host_float(self, buffer: Buffer, example: float, is_argument: bool) -> Traced:
        single = self.array(self.as_array(buffer, np.float32, buffer if is_argument else None))
        exact = self.nodes.operand(self.as_array(buffer, np.float64, None).whole())
        return replace(single, types_seen=0, host=HostFloat(buffer, example, exact))

    def store(self, value: Traced) -> None:
        """Gives the value memory of its own, from which later steps read it."""
        buffer = Buffer.temporary(value.shape, lanes_dtype(value.node) if value.is_wide else value.dtype)
        self.steps.append(Elementwise(value.shape, (value.before_narrowing or value.node,), (buffer,)))
        if self.is_per_row(value):
            self.reductions.add(buffer)
        value.node = self.nodes.operand(buffer.whole(), value.node)
        value.before_narrowing = None

    def is_per_row(self, value: Traced) -> bool:
        return any(window.buffer in self.reductions and window.shape == value.shape for window in value.node.windows)

    def view(self, value: Traced, shape: Shape, change: Callable[[Window], Window]) -> Traced:
        """A view of a computed value is the same computation on views of its arrays."""

        def changed(window: Window) -> Window:
            return change(window.broadcast_to(value.shape)) if window.axes or not value.shape else window

        self.count_operation()
        try:
            node = self.nodes.with_windows(value.node, changed)
            common_shape(shape, node.windows)
        except NeedsCopyError:
            self.store(value)
            node = self.nodes.with_windows(value.node, changed)
        before_narrowing = value.before_narrowing and self.nodes.with_windows(value.before_narrowing, changed)
        value.shares_memory = True
        return replace(value, node=node, shape=shape, before_narrowing=before_narrowing, host=None, quantized=None)

    # Elementwise calls

    def capture(self, function: Any, arguments: Any, keywords: Any, *, keeps_lanes: bool) -> Traced:
        """Adds the graph of a call. With `keeps_lanes`, its result is the value before the store."""
        self.count_operation()
        capture = Capture()
        operands: list[Traced] = []

        def stand_in(value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.size != 1:
                value = self.constant(to_array(value, "an array"))
            if not isinstance(value, Traced):
                return value
            if value.tracer is not self:
                refuse("a traced value of another fused function")
            operands.append(value)
            dtype = np.float64 if value.host else lanes_dtype(value.node) if value.is_wide else value.dtype
            _, _, low, high, _ = value.node.operation
            declared = None if value.host else value.dtype
            return capture.stand_in(value.shape, dtype, declared, low, high, value.types_seen, value.widened)

        with intercepting(None):
            result = capture.call(function.__wrapped__, *with_leaves((arguments, keywords), stand_in))
        for number, (name, *details) in capture.checks:
            self._add_check(operands[number], getattr(_parameters, name), details)
        self._make_compatible(operands, result.shape)
        nodes = self._splice(capture, operands)
        if keeps_lanes:
            return Traced(
                self, nodes[capture.value], result.shape, result.dtype, capture.types_seen, True, capture.widened
            )
        type_bit = describe_dtype(result.dtype, "the result")[0]
        narrowed = nodes[capture.narrowed]
        return Traced(self, narrowed, result.shape, result.dtype, type_bit, before_narrowing=nodes[capture.converted])

    def _add_check(self, value: Traced, check: Callable[..., None], details: list[Any]) -> None:
        """Only what the caller has given can be checked before anything runs."""
        window = value.node.window
        if window is None or window.buffer.is_temporary:
            return
        access = window.access()
        if window.buffer.constant is None:
            self.steps.append(Call(check, (access, *details), is_preparation=True))
        else:
            check(window_on(window.buffer.constant, *access[1:]), *details)

    def _make_compatible(self, operands: list[Traced], shape: Shape) -> None:
        """Stores those operands that are better not computed within a pass of this shape."""
        computed = sorted(
            (value for value in operands if not value.node.window), key=lambda value: len(value.node.windows)
        )
        for value in computed:
            if value.size * SHORTEST_SHARING_ROW <= math.prod(shape) and self.is_per_row(value):
                self.store(value)
        while computed and len(frozenset().union(*(value.node.windows for value in operands))) > MOST_WINDOWS:
            self.store(computed.pop())
        try:
            common_shape(shape, (window for value in operands for window in value.node.windows))
        except NeedsCopyError, ValueError:
            for value in operands:
                if not all(window.has_plain_axes for window in value.node.windows):
                    self.store(value)

    def _splice(self, capture: Capture, operands: list[Traced]) -> list[Any]:
        """Our node for each of the call's."""
        nodes: list[Any] = [None]
        exact: dict[int, Node] = {}
        for opcode, inputs, *facts, source in capture.nodes:
            if source is None:
                reads_exactly = opcode in FLOAT64_READERS
                chosen = tuple(exact[i] if reads_exactly and i in exact else nodes[i] for i in inputs)
                nodes.append(self.nodes.make(Operation(opcode, *facts), chosen))
            elif isinstance(source, np.ndarray):
                nodes.append(self.constant(source).node)
            else:
                value = operands[source[0]]
                if value.host:
                    exact[len(nodes)] = value.host.exact
                nodes.append(value.node if value.shape == source[1] else value.reshape(source[1]).node)
        return nodes


def _scalar_array(value: Any, dtype: Any) -> Any:
    with np.errstate(over="ignore"):
        return np.array(value, dtype)
