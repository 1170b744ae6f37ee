"""GGUF's K-quants: super-blocks with a float16 scale, which a small integer multiplies for each group."""

import numpy as np

from qkernels.core._interop import Array
from qkernels.formats._bits import EACH_BYTE, join_bits, join_stripes, unpack_stripes
from qkernels.formats._gguf_format import OFFSET, SCALE, SUPER_BLOCK, BlockFormat, block_offset, block_scale, gather
from qkernels.weights._assemble import Factored

_SIX_BIT_BIAS = 32


def _scale(blocks: Array, factors: Array) -> Factored:
    return Factored(block_scale(blocks), factors.view(np.int8))


def _offset(blocks: Array, factors: Array) -> Factored:
    """These types subtract their offsets. Negating the float, and not the factor, keeps the sign of a zero."""
    return Factored(-block_offset(blocks), factors.view(np.int8))


def signed_six_bit_scale(blocks: Array, low: Array, high: Array) -> Factored:
    """From the low four bits and the high two bits of each factor."""
    factors = join_bits(low, low_bits=4, high=high).view(np.int8)
    factors -= _SIX_BIT_BIAS
    return _scale(blocks, factors)


def _q2_codes(blocks: Array) -> Array:
    return unpack_stripes(blocks["low"], bits=2, stripe=32)


def _q2_scale(blocks: Array) -> Factored:
    return _scale(blocks, gather(blocks, "factors") & 0x0F)


def _q2_offset(blocks: Array) -> Factored:
    return _offset(blocks, gather(blocks, "factors") >> 4)


def _q3_codes(blocks: Array) -> Array:
    return join_stripes(_q2_codes(blocks), low_bits=2, packed=blocks["high"], bits=1, stripe=32)


def _q3_scale(blocks: Array) -> Factored:
    low = unpack_stripes(blocks["low_factors"], bits=4, stripe=8)
    high = unpack_stripes(blocks["high_factors"], bits=2, stripe=4)
    return signed_six_bit_scale(blocks, low, high)


def _q4_codes(blocks: Array) -> Array:
    return unpack_stripes(blocks["low"], bits=4, stripe=32)


def _six_bit_factors(own: Array, shared: Array) -> Array:
    """Eight factors from two words. Four are the low six bits of the bytes of `own`. The others have their top two
    bits above those, and their low four bits in the bytes of `shared`."""
    first_four = own & (0x3F * EACH_BYTE)
    top_bits = (own >> 2) & (0x30 * EACH_BYTE)
    low_bits = shared & (0x0F * EACH_BYTE)
    return np.concatenate([first_four, top_bits | low_bits], axis=-1)


def _q4_scale(blocks: Array) -> Factored:
    return _scale(blocks, _six_bit_factors(blocks["scale_factors"], blocks["shared_factors"]))


def _q4_offset(blocks: Array) -> Factored:
    return _offset(blocks, _six_bit_factors(blocks["offset_factors"], blocks["shared_factors"] >> 4))


def _q5_codes(blocks: Array) -> Array:
    return join_stripes(_q4_codes(blocks), low_bits=4, packed=blocks["high"], bits=1, stripe=32)


def _q6_codes(blocks: Array) -> Array:
    low = unpack_stripes(blocks["low"], bits=4, stripe=64)
    return join_stripes(low, low_bits=4, packed=blocks["high"], bits=2, stripe=32)


def _q6_scale(blocks: Array) -> Factored:
    return _scale(blocks, gather(blocks, "factors"))


_SIX_BIT_FACTORS = [("scale_factors", "<u4", 1), ("offset_factors", "<u4", 1), ("shared_factors", "<u4", 1)]

FORMATS = {
    "Q2_K": BlockFormat(
        layout=[("factors", "u1", 16), ("low", "u1", 64), SCALE, OFFSET],
        block_size=SUPER_BLOCK,
        code_type="uint2",
        codes=_q2_codes,
        group_size=16,
        scale=_q2_scale,
        offset=_q2_offset,
    ),
    "Q3_K": BlockFormat(
        layout=[("high", "u1", 32), ("low", "u1", 64), ("low_factors", "u1", 8), ("high_factors", "u1", 4), SCALE],
        block_size=SUPER_BLOCK,
        code_type="uint3",
        codes=_q3_codes,
        group_size=16,
        scale=_q3_scale,
        zero_point=4,
    ),
    "Q4_K": BlockFormat(
        layout=[SCALE, OFFSET, *_SIX_BIT_FACTORS, ("low", "u1", 128)],
        block_size=SUPER_BLOCK,
        code_type="uint4",
        codes=_q4_codes,
        group_size=32,
        scale=_q4_scale,
        offset=_q4_offset,
    ),
    "Q5_K": BlockFormat(
        layout=[SCALE, OFFSET, *_SIX_BIT_FACTORS, ("high", "u1", 32), ("low", "u1", 128)],
        block_size=SUPER_BLOCK,
        code_type="uint5",
        codes=_q5_codes,
        group_size=32,
        scale=_q4_scale,
        offset=_q4_offset,
    ),
    "Q6_K": BlockFormat(
        layout=[("low", "u1", 128), ("high", "u1", 64), ("factors", "i1", 16), SCALE],
        block_size=SUPER_BLOCK,
        code_type="uint6",
        codes=_q6_codes,
        group_size=16,
        scale=_q6_scale,
        zero_point=32,
    ),
}
