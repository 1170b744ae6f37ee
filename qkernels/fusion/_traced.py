"""What a fused function gets in place of its arguments. They follow NumPy's protocols, with a tracer's help."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from qkernels.fusion._nodes import Node
from qkernels.fusion._windows import Buffer, Shape, Window
from qkernels.weights._weights import PackedWeights

if TYPE_CHECKING:
    from qkernels.fusion._tracer import Tracer


def refuse(operation: str, advice: str = "") -> NoReturn:
    raise TypeError(f"fuse cannot trace {operation}{advice and '; '}{advice}")


def _refusal(operation: str, advice: str = "") -> Callable[..., NoReturn]:
    return lambda *arguments, **keywords: refuse(operation, advice)


@dataclass(frozen=True)
class HostFloat:
    """A Python float. Arithmetic among such floats stays in Python, with its precision."""

    buffer: Buffer
    example: float
    exact: Node  # it as a float64


@dataclass(eq=False, repr=False)
class Traced(NDArrayOperatorsMixin):
    tracer: Tracer
    node: Node
    shape: Shape
    dtype: np.dtype[Any]  # that it would have as a result
    types_seen: int  # of the arrays that it depends on
    is_wide: bool = False  # its 32-bit lanes have not been narrowed to `dtype`
    widened: bool = False  # it has been through a step that makes an integer result int32
    before_narrowing: Node | None = None  # gives the same when it is stored as `dtype`
    host: HostFloat | None = None
    quantized: Any = None  # if it comes straight from `dequantize`, those codes and parameters
    shares_memory: bool = False  # in NumPy it would, with another array

    __bool__ = _refusal("`if`, `and`, `or` or `not` on a traced value", "use np.where, or pass a bool or an int")
    __float__ = _refusal("float() or the math module on a traced value", "use NumPy's functions")
    __int__ = __index__ = _refusal("a traced value as a Python integer", "pass an int, which is a constant")
    __array__ = _refusal("the conversion of a traced value to an array, whose contents are not known yet")
    __setitem__ = _refusal("assignment to a part of an array", "use np.where")
    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        refuse(f"ndarray.{name}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__":
            refuse(f"np.{ufunc.__name__}.{method}")
        (out,) = keywords.pop("out", (None,))
        if keywords:
            refuse(f"np.{ufunc.__name__} with {', '.join(keywords)}")
        result = self.tracer.ufunc(ufunc, inputs)
        if out is None or (out is self and self.host):
            return result
        if not isinstance(out, Traced) or out.shares_memory or out.shape != result.shape:
            refuse(f"np.{ufunc.__name__} in place on an argument, a view or another shape", "write `y = x + 1`")
        out.__dict__.update(result.__dict__)
        return out

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self.tracer.numpy_function(function, arguments, keywords)

    def __matmul__(self, other: Any) -> Any:
        return self.tracer.ufunc(np.matmul, (self, other))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._shaped())

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def _shaped(self) -> Any:
        """An array without memory, on which NumPy checks a view and finds its shape."""
        return np.broadcast_to(False, self.shape)

    # Views

    def reshape(self, *shape: Any) -> Traced:
        wanted = self._shaped().reshape(*shape).shape
        return self.tracer.view(self, wanted, lambda window: window.reshape(wanted))

    def ravel(self) -> Traced:
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self, axis: Any = None) -> Traced:
        return self.reshape(self._shaped().squeeze(axis).shape)

    def transpose(self, *axes: Any) -> Traced:
        shape = self._shaped().transpose(*axes).shape
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        result = self.tracer.view(self, shape, lambda window: window.transpose(order))
        result.quantized = self.quantized and self.quantized.transpose(order)
        return result

    def swapaxes(self, first: int, second: int) -> Traced:
        order = list(range(self.ndim))
        self._shaped().swapaxes(first, second)
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __getitem__(self, index: Any) -> Traced:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or isinstance(part, slice) or _is_integer(part) for part in parts):
            refuse("indexing by an array, a list or a bool", "only basic slices are views")
        shape = self._shaped()[(*parts, ...) if ... not in parts else parts].shape
        parts = tuple(part for part in parts if part is not None)
        gap = parts.index(...) if ... in parts else len(parts)
        parts = (*parts[:gap], *[slice(None)] * (self.ndim - len(parts) + (... in parts)), *parts[gap + 1 :])
        ranges = [_indices(part, length) for part, length in zip(parts, self.shape, strict=True)]

        def pick(window: Window) -> Window:
            return window.pick(ranges).reshape(shape)

        return self.tracer.view(self, shape, pick)

    # Arithmetic

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return np.astype(self, dtype)  # type: ignore[call-overload]

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def _method(function: Any) -> Any:
        return lambda *arguments, **keywords: function(*arguments, **keywords)

    sum = _method(np.sum)
    mean = _method(np.mean)
    min = _method(np.min)
    max = _method(np.max)
    round = _method(np.round)


def _is_integer(index: Any) -> bool:
    return isinstance(index, int | np.integer) and not isinstance(index, bool)


def _indices(index: Any, length: int) -> range:
    if isinstance(index, slice):
        return range(length)[index]
    position = operator.index(index) % length
    return range(position, position + 1)


@dataclass(eq=False)
class TracedWeights:
    """An argument that is packed weights, or anything else that only qkernels' functions can read."""

    tracer: Tracer
    buffer: Buffer
    example: Any

    __array_ufunc__ = None
    __getitem__ = _refusal("indexing weights that are an argument", "index them before the call")

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "bits", "group_size", "groups"):
            return getattr(self.example, name)
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"traced weights have no attribute {name!r}")
        refuse(f"{type(self.example).__name__}.{name}")

    def __rmatmul__(self, x: Any) -> Any:
        return self.tracer.ufunc(np.matmul, (x, self))

    def take(self, columns: Any) -> Any:
        return self.tracer.intercept(PackedWeights.take, self, columns)
