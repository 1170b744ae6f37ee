"""A `group_size` that is a tuple: blocks over several last axes.

The kernels know groups along one axis. So the longest side of a block becomes their group, and the parameters are
repeated along the other axes.
"""

import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import Array, to_array


@dataclass(frozen=True)
class Blocks:
    shape: tuple[int, ...]  # of the tensor
    sides: tuple[int, ...]  # of a block, for each of its axes

    @classmethod
    def of(cls, shape: tuple[int, ...], group_size: tuple[Any, ...] | list[Any], axis: Any) -> Self:
        if axis is not None:
            raise ValueError(f"axis is {axis!r}; it must be None, because a tuple as group_size covers the last axes")
        if not 1 <= len(group_size) <= len(shape):
            raise ValueError(f"group_size has {len(group_size)} sides; it must have from 1 to the {len(shape)} axes")
        sides = tuple(checked_index(side, "group_size", 1, sys.maxsize) for side in group_size)
        return cls(shape, (1,) * (len(shape) - len(sides)) + sides)

    @property
    def axis(self) -> int:
        """The last of the longest sides."""
        return max(range(len(self.shape)), key=lambda axis: (min(self.sides[axis], self.shape[axis]), axis))

    @property
    def group_size(self) -> int:
        return self.sides[self.axis]

    @property
    def other_axes(self) -> list[int]:
        return [axis for axis, side in enumerate(self.sides) if side > 1 and axis != self.axis]

    def spread(self, parameter: Any, name: str) -> Any:
        """From a value for each block to one for each group."""
        if parameter is None or type(parameter) in (int, float) or (values := to_array(parameter, name)).size == 1:
            return parameter
        counts = tuple(-(-length // side) for length, side in zip(self.shape, self.sides, strict=True))
        shape = (1,) * (len(counts) - values.ndim) + values.shape
        if len(shape) > len(counts) or any(have not in (1, count) for have, count in zip(shape, counts, strict=True)):
            raise ValueError(
                f"{name} has shape {values.shape}; with this group_size it must be a scalar or have shape {counts}"
            )
        values = np.broadcast_to(values, counts)
        for axis in self.other_axes:
            values = values.take(np.arange(self.shape[axis]) // self.sides[axis], axis)
        return values

    def largest(self, by_group: Array) -> Array:
        """From a value for each group to the largest in each block."""
        for axis in self.other_axes:
            by_group = np.maximum.reduceat(by_group, np.arange(0, self.shape[axis], self.sides[axis]), axis)
        return by_group
