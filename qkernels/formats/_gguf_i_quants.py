"""GGUF's IQ types, whose weights come from tables. The tables are data of the format, so they are read from `gguf`.

IQ4 has a table of 16 values, which is a codebook as it stands. IQ1 to IQ3 store an index into a grid of points, each of
which is 4 or 8 weights, and signs or a shift for those. They reach at most 16 distinct values, so they become 4-bit
codes with a codebook too. No product of a scale, a factor and such a value is rounded in float32, so their order does
not matter, and the weights are exact.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from qkernels.core._interop import Array
from qkernels.formats._bits import BYTE_BITS, EACH_BYTE, merge_last, unpack_rows
from qkernels.formats._gguf_format import SCALE, SMALL_BLOCK, SUPER_BLOCK, BlockFormat, block_scale, gather, unpack_part
from qkernels.formats._gguf_k_quants import signed_six_bit_scale
from qkernels.formats._gguf_plain import four_bit_codes
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary
from qkernels.weights._assemble import Factored

_STORED_SIGNS = 7  # of eight, where the last makes their number even
_EIGHTH_SIGN = 1 << _STORED_SIGNS
_IQ1_SHIFT = 0.125
_IQ1_INDEX_BITS = 11


def _description(kind: str) -> Any:
    """The class in which `gguf` keeps a type's table."""
    try:
        import gguf.quants
    except ImportError as error:
        raise ImportError(f"{kind} needs the gguf package, which has its table: pip install gguf") from error
    return getattr(gguf.quants, kind)


def _iq4_codebook() -> Array:
    return np.array(_description("IQ4_NL").kvalues, np.float32)


def _iq4_xs_scale(blocks: Array) -> Factored:
    low = unpack_part(blocks, "low_factors", bits=4)
    high = unpack_part(blocks, "high_factors", bits=2)
    return signed_six_bit_scale(blocks, low, high)


@cache
def _grid(kind: str) -> tuple[Array, Array]:
    """The distinct values of a grid, and each point's codes as the bytes of one word.

    A code is twice the index of its value. That leaves the lowest bit for the sign, or for the sign of IQ1's shift.
    """
    description = _description(kind)
    description.init_grid()
    points = description.grid.reshape(description.grid_shape)
    values, indices = np.unique(points, return_inverse=True)
    codes = (2 * indices).astype(np.uint8)
    return values, codes.view(f"u{points.shape[-1]}").ravel()


def _signed_codebook(kind: str, unit: float) -> Array:
    """These types multiply by `unit` times an odd number. With `unit` in here, the factors are integers."""
    values, _ = _grid(kind)
    return np.stack([values * unit, -values * unit], axis=-1).ravel()


def _shifted_codebook() -> Array:
    values, _ = _grid("IQ1_S")
    return np.stack([values + _IQ1_SHIFT, values - _IQ1_SHIFT], axis=-1).ravel()


def _look_up(table: Array, indices: Array) -> Array:
    """The bytes of the table's words. All indices are in range, and NumPy is fastest when it need not report one."""
    return table.take(indices, mode="wrap").view(np.uint8)


def _unpack_seven_signs(stored: Array) -> Array:
    """From bytes that hold seven signs to a byte for each of the eight."""
    parity = np.bitwise_count(stored) & 1
    return unpack_rows((stored | (parity * _EIGHTH_SIGN)).reshape(1, -1), bits=1)


@cache
def _signed_points(kind: str) -> Array:
    """Every point of a grid with every pattern of seven signs, which are the high bits of the index."""
    _, points = _grid(kind)
    signs = _unpack_seven_signs(np.arange(1 << _STORED_SIGNS, dtype=np.uint8)).view(points.dtype)
    table: Array = signs.T | points
    return table.ravel()


@cache
def _point_pairs() -> Array:
    """Every pair of IQ3_XXS's points, the first in the low byte of the index. That halves the look-ups."""
    _, points = _grid("IQ3_XXS")
    return np.stack(np.meshgrid(points, points), axis=-1).view(np.uint64).ravel()


@cache
def _shifted_points() -> Array:
    """IQ1's grid with a positive shift, and then with a negative one."""
    _, points = _grid("IQ1_S")
    negative = points.view(np.uint8) | 1
    return np.concatenate([points, negative.view(points.dtype)])


def _indices(low: Array, high: Array) -> Array:
    """From the low byte of each index, and the bits above it."""
    return binary("shl", high, BYTE_BITS, post_ops=[("or", low)], out_dtype=np.int32)


def _four_fields(words: Array, bits: int) -> Array:
    """The lowest four fields of each word, in a byte each."""
    mask = (1 << bits) - 1
    shifts = bits * np.arange(4, dtype=np.uint8)
    return merge_last(binary("shr", words[..., None], shifts, post_ops=[("and", mask)], out_dtype=np.uint8))


def _odd_scale(outer: Array, stored: Array) -> Factored:
    """A stored factor `s` stands for `2 * s + 1`."""
    return Factored(outer, binary("mul", stored, 2, post_ops=[("add", 1)], out_dtype=np.int8))


def _nibble_scale(blocks: Array) -> Factored:
    return _odd_scale(block_scale(blocks), unpack_part(blocks, "factors", bits=4))


def _top_nibbles(words: Array) -> Array:
    top_bytes = words.view(np.uint8)[:, words.itemsize - 1 :: words.itemsize]
    return binary("shr", top_bytes, 4, out_dtype=np.uint8)


def _iq2_xxs_codes(blocks: Array) -> Array:
    """A group has two words. The first holds four indices, and the second four times seven signs and the factor."""
    words = blocks["groups"]
    points = reorder(words[:, 0::2]).view(np.uint8)
    signs = _four_fields(words[:, 1::2], _STORED_SIGNS)
    return _look_up(_signed_points("IQ2_XXS"), _indices(points, signs))


def _iq2_xxs_scale(blocks: Array) -> Factored:
    return _odd_scale(block_scale(blocks), _top_nibbles(blocks["groups"].view("<u8")))


def _iq2_xs_codes(blocks: Array) -> Array:
    """Each point has nine bits of index, below seven signs."""
    return _look_up(_signed_points("IQ2_XS"), blocks["points"])


def _codes_with_all_signs(kind: str, high_bits: int, blocks: Array) -> Array:
    indices = _indices(blocks["low"], unpack_part(blocks, "high", high_bits))
    _, points = _grid(kind)
    codes = _look_up(points, indices)
    codes |= unpack_part(blocks, "signs", bits=1)
    return codes


def _iq3_xxs_codes(blocks: Array) -> Array:
    """Each group has a word with four times seven signs, and the factor."""
    signs = _four_fields(gather(blocks, "groups"), _STORED_SIGNS)
    codes = _look_up(_point_pairs(), blocks["pairs"])
    codes |= _unpack_seven_signs(signs).reshape(codes.shape)
    return codes


def _iq3_xxs_scale(blocks: Array) -> Factored:
    return _odd_scale(block_scale(blocks), _top_nibbles(blocks["groups"]))


def _iq1_s_codes(blocks: Array) -> Array:
    """Each group has a word with the high three bits of four indices, then the factor, then the sign of the shift."""
    words = gather(blocks, "groups")
    high = _four_fields(words, bits=3)
    sign_in_each_byte = EACH_BYTE << (_IQ1_INDEX_BITS - BYTE_BITS)
    high_words = high.view(np.uint32)
    high_words |= (words >> 15) * np.uint32(sign_in_each_byte)
    return _look_up(_shifted_points(), _indices(blocks["low"], high))


def _iq1_s_scale(blocks: Array) -> Factored:
    return _odd_scale(block_scale(blocks), _top_nibbles(gather(blocks, "groups")) & 0b111)


def _iq1_m_codes(blocks: Array) -> Array:
    """Each point has a nibble with the high three bits of its index, and the sign of its shift."""
    return _look_up(_shifted_points(), _indices(blocks["low"], unpack_part(blocks, "high", bits=4)))


def _iq1_m_scale(blocks: Array) -> Factored:
    """Each of four words holds four factors, and above them a quarter of the bits of the float16 scale."""
    words = gather(blocks, "factors")
    quarters = _top_nibbles(words)
    scale_bytes = quarters[:, 0::2] | (quarters[:, 1::2] << 4)
    return _odd_scale(scale_bytes.view("<f2"), _four_fields(words, bits=3))


_Grid = partial(BlockFormat, block_size=SUPER_BLOCK, code_type="uint4")

FORMATS = {
    "IQ1_S": _Grid(
        layout=[SCALE, ("low", "u1", 32), ("groups", "<u2", 8)],
        codes=_iq1_s_codes,
        group_size=32,
        scale=_iq1_s_scale,
        codebook=_shifted_codebook,
    ),
    "IQ1_M": _Grid(
        layout=[("low", "u1", 32), ("high", "u1", 16), ("factors", "<u2", 4)],
        codes=_iq1_m_codes,
        group_size=16,
        scale=_iq1_m_scale,
        codebook=_shifted_codebook,
    ),
    "IQ2_XXS": _Grid(
        layout=[SCALE, ("groups", "<i4", 16)],
        codes=_iq2_xxs_codes,
        group_size=32,
        scale=_iq2_xxs_scale,
        codebook=partial(_signed_codebook, "IQ2_XXS", unit=0.125),
    ),
    "IQ2_XS": _Grid(
        layout=[SCALE, ("points", "<u2", 32), ("factors", "u1", 8)],
        codes=_iq2_xs_codes,
        group_size=16,
        scale=_nibble_scale,
        codebook=partial(_signed_codebook, "IQ2_XS", unit=0.125),
    ),
    "IQ2_S": _Grid(
        layout=[SCALE, ("low", "u1", 32), ("signs", "u1", 32), ("high", "u1", 8), ("factors", "u1", 8)],
        codes=partial(_codes_with_all_signs, "IQ2_S", 2),
        group_size=16,
        scale=_nibble_scale,
        codebook=partial(_signed_codebook, "IQ2_S", unit=0.125),
    ),
    "IQ3_XXS": _Grid(
        layout=[SCALE, ("pairs", "<u2", 32), ("groups", "<i4", 8)],
        codes=_iq3_xxs_codes,
        group_size=32,
        scale=_iq3_xxs_scale,
        codebook=partial(_signed_codebook, "IQ3_XXS", unit=0.25),
    ),
    "IQ3_S": _Grid(
        layout=[SCALE, ("low", "u1", 64), ("high", "u1", 8), ("signs", "u1", 32), ("factors", "u1", 4)],
        codes=partial(_codes_with_all_signs, "IQ3_S", 1),
        group_size=32,
        scale=_nibble_scale,
        codebook=partial(_signed_codebook, "IQ3_S", unit=1),
    ),
    "IQ4_NL": BlockFormat(
        layout=[SCALE, ("low", "u1", 16)],
        block_size=SMALL_BLOCK,
        code_type="uint4",
        codes=four_bit_codes,
        group_size=SMALL_BLOCK,
        scale=block_scale,
        codebook=_iq4_codebook,
    ),
    "IQ4_XS": BlockFormat(
        layout=[SCALE, ("high_factors", "u1", 2), ("low_factors", "u1", 4), ("low", "u1", 128)],
        block_size=SUPER_BLOCK,
        code_type="uint4",
        codes=four_bit_codes,
        group_size=32,
        scale=_iq4_xs_scale,
        codebook=_iq4_codebook,
    ),
}
