"""Small integers packed into bytes and words, the first in the lowest bits."""

import math

import numpy as np

from qkernels.core._interop import Array
from qkernels.ops._elementwise import binary
from qkernels.weights._bit_streams import unpack_bits

BYTE_BITS = 8
EACH_BYTE = 0x01010101  # of a word
_WORD_BYTES = 4


def merge_last(x: Array, axes: int = 2) -> Array:
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def unpack_rows(packed: Array, bits: int, count: int | None = None) -> Array:
    """The first `count` fields, or all, of each row of bytes or words. A field may straddle two of those."""
    little_endian = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<"))
    data = little_endian.view(np.uint8)
    if count is None:
        count = data.shape[-1] * BYTE_BITS // bits
    if bits == 1:  # NumPy is three times as fast at this width
        return np.unpackbits(data, axis=-1, count=count, bitorder="little")
    return unpack_bits(data, bits, count)


def _striped_words(packed: Array, bits: int, stripe: int) -> tuple[Array, Array]:
    """A view `(rows, stripes, 1, words)`, and the shifts that broadcast along its third axis.

    The kernels work in 32-bit lanes, so with a word in each they shift and mask four bytes for the price of one.
    """
    words = packed.view(np.int32).reshape(len(packed), -1, 1, stripe // _WORD_BYTES)
    shifts = np.arange(0, BYTE_BITS, bits, dtype=np.int32)[:, None]
    return words, shifts


def _byte_masks(bits: int) -> int:
    return ((1 << bits) - 1) * EACH_BYTE


def unpack_stripes(packed: Array, bits: int, stripe: int) -> Array:
    """The fields of each row of bytes, where each `stripe` bytes hold that many consecutive fields in their lowest
    bits, the next ones above those, and so on. A stripe is a whole number of words."""
    words, shifts = _striped_words(packed, bits, stripe)
    fields = np.empty(np.broadcast_shapes(words.shape, shifts.shape), np.int32)
    binary("shr", words, shifts, post_ops=[("and", _byte_masks(bits))], out=fields)
    return merge_last(fields, 3).view(np.uint8)


def join_stripes(low: Array, low_bits: int, packed: Array, bits: int, stripe: int) -> Array:
    """As `join_bits` with the result of `unpack_stripes`, but in one pass."""
    words, shifts = _striped_words(packed, bits, stripe)
    fields = low.view(np.int32).reshape(np.broadcast_shapes(words.shape, shifts.shape))
    steps = [("and", _byte_masks(bits)), ("shl", low_bits), ("or", fields)]
    binary("shr", words, shifts, post_ops=steps, out=fields)
    return low


def join_bits(low: Array, low_bits: int, high: Array) -> Array:
    """Puts each byte of `high` above the `low_bits` bits of one of `low`, in place. Together they have at most 7."""
    fields = low.view(np.int32)
    binary("shl", high.view(np.int32), low_bits, post_ops=[("or", fields)], out=fields)
    return low
