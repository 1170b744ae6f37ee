"""Small integers packed into bytes and words, the first in the lowest bits."""

import math
from typing import Any

import numpy as np

from qkernels.core._interop import to_array
from qkernels.ops._elementwise import binary
from qkernels.weights._packing import Array


def fields(packed: Array, bits: int, axis: int = -1) -> Array:
    """The `bits`-wide fields of uint8, along a new axis at the negative position `axis`."""
    if bits == 8:
        return np.expand_dims(packed, axis)
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(-1, *[1] * (-1 - axis))
    source = np.expand_dims(packed, axis)
    out = np.empty(np.broadcast_shapes(source.shape, shifts.shape), np.uint8)
    binary("shr", source, shifts, post_ops=[("and", (1 << bits) - 1)], out=out)
    return out


def merge_last(x: Array, axes: int = 2) -> Array:
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def unpack_last_axis(packed: Array, bits: int) -> Array:
    """The fields of bytes or words, in order along the last axis."""
    little_endian = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<"))
    return merge_last(fields(little_endian.view(np.uint8), bits))


def checked(x: Any, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Array:
    """An array with one of the dtypes, or any float type if there are none, and with this shape or flat."""
    array = to_array(x, name)
    if not (array.dtype.name in dtypes if dtypes else "float" in str(array.dtype.descr[0][0] or array.dtype.name)):
        raise TypeError(f"{name} has dtype {array.dtype}; it must be {' or '.join(dtypes) or 'a float type'}")
    if shape is not None and array.shape not in (shape, (math.prod(shape),)):
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")
    return array if shape is None else array.reshape(shape)
