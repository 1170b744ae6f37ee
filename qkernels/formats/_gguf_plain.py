"""GGUF's types with one scale for each group: Q4_0 to Q8_0, the ternary types, and floats of 4 and 16 bits."""

import numpy as np

from qkernels.core._interop import Array
from qkernels.formats._bits import join_bits, unpack_stripes
from qkernels.formats._gguf_format import (
    OFFSET,
    SCALE,
    SMALL_BLOCK,
    SUPER_BLOCK,
    BlockFormat,
    block_offset,
    block_scale,
    gather,
    unpack_part,
)
from qkernels.ops._elementwise import binary
from qkernels.weights._assemble import Factored

_NVFP4_GROUP = 16
_E8M0_NAN = 0xFF
_E4M3_NAN = 0x7F
_E4M3_MAGNITUDE = 0x7F

# The parts of a TQ1_0 block, and the number of base-3 digits in each of their bytes.
_TERNARY_PARTS = (("first", 5), ("second", 5), ("third", 4))


def _whole_codes(blocks: Array) -> Array:
    return blocks["codes"]


def four_bit_codes(blocks: Array) -> Array:
    return unpack_stripes(blocks["low"], bits=4, stripe=SMALL_BLOCK // 2)


def _five_bit_codes(blocks: Array) -> Array:
    return join_bits(four_bit_codes(blocks), low_bits=4, high=unpack_part(blocks, "high", bits=1))


def _tq2_codes(blocks: Array) -> Array:
    return unpack_stripes(blocks["codes"], bits=2, stripe=32)


def _tq1_codes(blocks: Array) -> Array:
    """A byte is a fraction of 256, whose first digits in base 3 are codes. Each part is one stripe."""
    # Multiplying by a power of 3, in bytes that wrap around, drops the digits before the one that is wanted.
    fractions = np.empty((len(blocks), SUPER_BLOCK), np.uint8)
    start = 0
    for name, digits in _TERNARY_PARTS:
        packed = blocks[name]
        stop = start + digits * packed.shape[-1]
        stripes = fractions[:, start:stop].reshape(len(blocks), digits, -1)
        powers = 3 ** np.arange(digits, dtype=np.uint8)[:, None]
        binary("mul", packed[:, None], powers, post_ops=[("and", 0xFF), ("mul", 3), ("shr", 8)], out=stripes)
        start = stop
    return fractions


def _small_floats(exponent_bits: int, mantissa_bits: int) -> Array:
    """The values of a float type without infinities and NaN, in the order of their bits, and without the sign."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    is_normal = exponent > 0
    significand = is_normal + mantissa / (1 << mantissa_bits)
    values: Array = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return values


def _doubled_e2m1() -> Array:
    """GGUF doubles these values and halves the scales. As they are integers, it has no negative zero."""
    magnitudes = (2 * _small_floats(exponent_bits=2, mantissa_bits=1)).astype(np.int8)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


def _mxfp4_scale(blocks: Array) -> Factored:
    exponents = gather(blocks, "exponent")
    if exponents.max() == _E8M0_NAN:
        raise ValueError(f"scale holds the exponent {_E8M0_NAN}, which stands for NaN; it must be finite")
    return Factored(np.ones((), np.float32), exponents, "power")


def _nvfp4_codes(blocks: Array) -> Array:
    return unpack_stripes(blocks["codes"], bits=4, stripe=_NVFP4_GROUP // 2)


def _nvfp4_scale(blocks: Array) -> Array | Factored:
    """GGUF's scales are E4M3 without a sign. It reads 0x7F as zero, and otherwise ignores the top bit."""
    stored = gather(blocks, "scales")
    if stored.max() >= _E4M3_NAN:
        stored[stored == _E4M3_NAN] = 0
        stored &= _E4M3_MAGNITUDE
        if stored.max() == _E4M3_NAN:
            # This was 0xFF, which no writer gives. GGUF reads it as 480, which is beyond E4M3.
            halved = _small_floats(exponent_bits=4, mantissa_bits=3) / 2
            return halved.astype(np.float16).take(stored)
    return Factored(np.array(0.5, np.float32), stored, "e4m3")


_LOW = ("low", "u1", 16)
_HIGH = ("high", "u1", 4)

FORMATS = {
    "F16": BlockFormat(layout=[("codes", "<u2", 1)], block_size=1, code_type="float16", codes=_whole_codes),
    "BF16": BlockFormat(layout=[("codes", "<u2", 1)], block_size=1, code_type="bfloat16", codes=_whole_codes),
    "Q4_0": BlockFormat(
        layout=[SCALE, _LOW],
        block_size=SMALL_BLOCK,
        code_type="uint4",
        codes=four_bit_codes,
        group_size=SMALL_BLOCK,
        scale=block_scale,
        zero_point=8,
    ),
    "Q4_1": BlockFormat(
        layout=[SCALE, OFFSET, _LOW],
        block_size=SMALL_BLOCK,
        code_type="uint4",
        codes=four_bit_codes,
        group_size=SMALL_BLOCK,
        scale=block_scale,
        offset=block_offset,
    ),
    "Q5_0": BlockFormat(
        layout=[SCALE, _HIGH, _LOW],
        block_size=SMALL_BLOCK,
        code_type="uint5",
        codes=_five_bit_codes,
        group_size=SMALL_BLOCK,
        scale=block_scale,
        zero_point=16,
    ),
    "Q5_1": BlockFormat(
        layout=[SCALE, OFFSET, _HIGH, _LOW],
        block_size=SMALL_BLOCK,
        code_type="uint5",
        codes=_five_bit_codes,
        group_size=SMALL_BLOCK,
        scale=block_scale,
        offset=block_offset,
    ),
    "Q8_0": BlockFormat(
        layout=[SCALE, ("codes", "i1", 32)],
        block_size=SMALL_BLOCK,
        code_type="int8",
        codes=lambda blocks: gather(blocks, "codes"),
        group_size=SMALL_BLOCK,
        scale=block_scale,
    ),
    "TQ1_0": BlockFormat(
        layout=[("first", "u1", 32), ("second", "u1", 16), ("third", "u1", 4), SCALE],
        block_size=SUPER_BLOCK,
        code_type="uint2",
        codes=_tq1_codes,
        group_size=SUPER_BLOCK,
        scale=block_scale,
        zero_point=1,
    ),
    "TQ2_0": BlockFormat(
        layout=[("codes", "u1", 64), SCALE],
        block_size=SUPER_BLOCK,
        code_type="uint2",
        codes=_tq2_codes,
        group_size=SUPER_BLOCK,
        scale=block_scale,
        zero_point=1,
    ),
    "MXFP4": BlockFormat(
        layout=[("exponent", "u1", 1), _LOW],
        block_size=SMALL_BLOCK,
        code_type="uint4",
        codes=four_bit_codes,
        group_size=SMALL_BLOCK,
        scale=_mxfp4_scale,
        codebook=_doubled_e2m1,
    ),
    "NVFP4": BlockFormat(
        layout=[("scales", "u1", 4), ("codes", "u1", 32)],
        block_size=4 * _NVFP4_GROUP,
        code_type="uint4",
        codes=_nvfp4_codes,
        group_size=_NVFP4_GROUP,
        scale=_nvfp4_scale,
        codebook=_doubled_e2m1,
    ),
}
