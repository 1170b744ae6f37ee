"""Buffers, and windows on them: views that exist before the memory does.

An axis of a window may be several factors, each with its own stride. So a reshape rarely needs a copy, even of an array
that was transposed or broadcast.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

type Shape = tuple[int, ...]
type Axis = tuple[tuple[int, int], ...]  # the length and stride of each factor, outermost first; none has length 1


class NeedsCopyError(Exception):
    """No window can express a view."""


def dense_strides(shape: Shape, itemsize: int, order: Iterable[int] | None = None) -> Shape:
    """`order` lists the axes from the innermost out."""
    strides = [0] * len(shape)
    for axis in order or reversed(range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(eq=False)
class Buffer:
    """An array that a program has while it runs. Without a dtype, it is any other object."""

    dtype: Any = None
    shape: Shape = ()
    strides: Shape = ()
    constant: Any = None  # its value, if the function has captured it
    is_temporary: bool = False
    origin: Buffer | None = None  # for a scalar that is an argument as it is, that argument

    @classmethod
    def temporary(cls, shape: Shape, dtype: Any) -> Self:
        return cls(np.dtype(dtype), shape, dense_strides(shape, np.dtype(dtype).itemsize), is_temporary=True)

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def whole(self) -> Window:
        return Window(
            self, 0, tuple(_axis(length, stride) for length, stride in zip(self.shape, self.strides, strict=True))
        )


class Access(NamedTuple):
    """A window with plain axes, which becomes an ndarray when the program runs."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape


def _axis(length: int, stride: int) -> Axis:
    return () if length == 1 else ((length, stride),)


def _length(axis: Axis) -> int:
    return math.prod(length for length, _ in axis)


def _merged(factors: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for length, stride in factors:
        if merged and merged[-1][1] == length * stride:
            length *= merged.pop()[0]
        merged.append((length, stride))
    return merged


def _regrouped(factors: Iterable[tuple[int, int]], lengths: Sequence[int]) -> tuple[Axis, ...]:
    """The same elements, as axes of these lengths."""
    if 0 in lengths:
        return tuple(_axis(length, 0) for length in lengths)
    pending = _merged(factors)
    axes = []
    for wanted in reversed(lengths):
        axis: Axis = ()
        while wanted > 1:
            length, stride = pending.pop()
            taken = min(length, wanted)
            if length % taken or wanted % taken:
                raise NeedsCopyError
            if length > taken:
                pending.append((length // taken, stride * taken))
            axis = ((taken, stride), *axis)
            wanted //= taken
        axes.append(axis)
    return tuple(reversed(axes))


class Window(NamedTuple):
    buffer: Buffer
    offset: int
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(map(_length, self.axes))

    @property
    def has_plain_axes(self) -> bool:
        return all(len(axis) <= 1 for axis in self.axes)

    def broadcast_to(self, shape: Shape) -> Self:
        padded = ((),) * (len(shape) - len(self.axes)) + self.axes
        return self._replace(axes=tuple(axis or _axis(length, 0) for axis, length in zip(padded, shape, strict=True)))

    def reshape(self, shape: Shape) -> Self:
        return self._replace(axes=_regrouped(itertools.chain(*self.axes), shape))

    def transpose(self, order: Sequence[int]) -> Self:
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def pick(self, ranges: Sequence[range]) -> Self:
        """Keeps these indices of each axis."""
        offset = self.offset
        axes = []
        for axis, indices in zip(self.axes, ranges, strict=True):
            if indices != range(_length(axis)):
                if len(axis) > 1:
                    raise NeedsCopyError
                stride = axis[0][1] if axis and indices else 0
                offset += indices.start * stride
                axis = _axis(len(indices), indices.step * stride)
            axes.append(axis)
        return self._replace(offset=offset, axes=tuple(axes))

    def access(self) -> Access:
        """It has an axis for each factor."""
        factors = [factor for axis in self.axes for factor in axis or ((1, 0),)]
        return Access(self.buffer, self.offset, tuple(length for length, _ in factors), tuple(s for _, s in factors))


def common_shape(shape: Shape, windows: Iterable[Window]) -> Shape:
    """Splits the axes of `shape` until all the windows, broadcast to it, have plain axes."""
    split = [window.broadcast_to(shape) for window in windows if not window.has_plain_axes]
    if not split or 0 in shape:
        return shape
    refined = []
    for place, length in enumerate(shape):
        ends = {_length(window.axes[place][i:]) for window in split for i in range(len(window.axes[place]))}
        steps = list(itertools.pairwise(sorted({length, 1, *ends}, reverse=True)))
        if any(outer % inner for outer, inner in steps):
            raise NeedsCopyError
        refined += [outer // inner for outer, inner in steps] or [1]
    return tuple(refined)
