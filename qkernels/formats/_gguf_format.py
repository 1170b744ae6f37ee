"""How a GGUF type is described. A tensor is an array of blocks, each of which holds a run of weights along K."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qkernels.core._interop import Array
from qkernels.formats._bits import unpack_rows
from qkernels.weights._assemble import Factored

SMALL_BLOCK = 32  # weights
SUPER_BLOCK = 256

# The name, dtype and count of each part of a block, in the order of the file.
type Layout = list[tuple[str, str, int]]

# The block's own scale and offset. A super-block multiplies them by a small integer for each of its groups.
SCALE = ("scale", "<f2", 1)
OFFSET = ("offset", "<f2", 1)


class BlockFormat(NamedTuple):
    """Each function that takes blocks takes a 1-D structured array of them, and gives arrays with a row for each."""

    layout: Layout
    block_size: int
    code_type: str
    codes: Callable[[Array], Array]
    group_size: int | None = None
    scale: Callable[[Array], Array | Factored] | None = None
    offset: Callable[[Array], Array | Factored] | None = None
    zero_point: int = 0
    codebook: Callable[[], Array] | None = None

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype([(name, dtype, (count,)) for name, dtype, count in self.layout])


def gather(blocks: Array, name: str) -> Array:
    """A contiguous copy of one part of each block."""
    part = blocks[name]
    # NumPy is slow along a short last axis, so each block's part moves as one item.
    part_bytes = part.shape[-1] * part.itemsize
    return part.view(f"V{part_bytes}").copy().view(part.dtype)


def unpack_part(blocks: Array, name: str, bits: int) -> Array:
    """The consecutive fields of one part of each block."""
    one_stream = gather(blocks, name).reshape(1, -1)
    return unpack_rows(one_stream, bits).reshape(len(blocks), -1)


def block_scale(blocks: Array) -> Array:
    return gather(blocks, "scale")


def block_offset(blocks: Array) -> Array:
    return gather(blocks, "offset")
