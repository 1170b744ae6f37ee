"""Arrays that pass to and from a file in blocks, so that they need never be in memory whole."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Produced:
    """An array that is computed in order. Each call of `blocks` gives all its elements, in C order.

    The blocks have the array's dtype, and any shapes and layouts.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[NDArray[Any]]]

    def whole(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        unfilled = array.reshape(-1)
        for block in self.blocks():
            unfilled[: block.size].reshape(block.shape)[...] = block
            unfilled = unfilled[block.size :]
        return array


@dataclass(frozen=True)
class Stored:
    """An array in a file or in memory. `read(start, stop)` gives those elements, counted in C order, as a 1-D array."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        return cls(array.dtype, array.shape, lambda start, stop: elements[start:stop])

    def blocks(self) -> Iterator[NDArray[Any]]:
        size = math.prod(self.shape)
        step = BLOCK_BYTES // self.dtype.itemsize
        for start in range(0, size, step):
            yield self.read(start, min(start + step, size))

    def whole(self) -> NDArray[Any]:
        return self.read(0, math.prod(self.shape)).reshape(self.shape)


type Source = Produced | Stored


def byte_blocks(source: Source) -> Iterator[memoryview]:
    """The bytes of the elements, little-endian and in C order."""
    for block in source.blocks():
        native = block if block.dtype.isnative else block.astype(block.dtype.newbyteorder("<"))
        yield np.ascontiguousarray(native).reshape(-1).view(np.uint8).data
