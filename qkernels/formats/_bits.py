"""Small integers packed into bytes and words, the first in the lowest bits."""

import math

import numpy as np

from qkernels.core._interop import Array
from qkernels.ops._elementwise import binary
from qkernels.weights._bit_streams import unpack_bits

BYTE_BITS = 8


def merge_last(x: Array, axes: int = 2) -> Array:
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def unpack_rows(packed: Array, bits: int, count: int | None = None) -> Array:
    """The first `count` fields, or all, of each row of bytes or words. A field may straddle two of those."""
    little_endian = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<"))
    data = little_endian.view(np.uint8)
    if count is None:
        count = data.shape[-1] * BYTE_BITS // bits
    return unpack_bits(data, bits, count)


def unpack_stripes(packed: Array, bits: int, stripe: int) -> Array:
    """The fields of each row of bytes, where each `stripe` bytes hold that many consecutive fields in their lowest
    bits, the next ones above those, and so on."""
    rows, length = packed.shape
    stripes = packed.reshape(rows, length // stripe, 1, stripe)
    shifts = np.arange(0, BYTE_BITS, bits, dtype=np.uint8)[:, None]
    mask = (1 << bits) - 1
    fields = np.empty((rows, length // stripe, len(shifts), stripe), np.uint8)
    binary("shr", stripes, shifts, post_ops=[("and", mask)], out=fields)
    return merge_last(fields, 3)


def join_bits(low: Array, high: Array, low_bits: int) -> Array:
    """Puts `high` above the `low_bits` bits of `low`, in place."""
    binary("mul", high, 1 << low_bits, post_ops=[("add", low)], out=low)
    return low
