"""The packed layouts of ONNX Runtime's MatMulNBits, GPTQ and AWQ."""

import sys
from typing import Any

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import to_array
from qkernels.core._runtime import composite
from qkernels.formats._bits import checked, merge_last, unpack_last_axis
from qkernels.ops._convert import reorder
from qkernels.weights._pack_weights import check_bits_and_groups, pack_weights, widen_tiny_floats
from qkernels.weights._packing import Array, split
from qkernels.weights._weights import PackedWeights

_WORDS = ("int32", "uint32")
_FLOATS = ()
_WORD_BITS = 32


def _float32(values: Array) -> Array:
    return reorder(widen_tiny_floats(values), out_dtype=np.float32)


@composite
def from_matmul_nbits(
    b: Any, scales: Any, zero_points: Any = None, *, k: int, n: int, bits: int, block_size: int
) -> PackedWeights:
    """Import the inputs and attributes of ONNX Runtime's MatMulNBits, with 4 or 8 bits.

    >>> b = np.full((1, 1, 8), 0x9A, np.uint8)
    >>> qk.from_matmul_nbits(b, [0.5], k=3, n=1, bits=4, block_size=16).take([0])
    array([[1. , 0.5, 1. ]], dtype=float32)
    """
    bits, _ = check_bits_and_groups(bits, None)
    k, n, block_size = (
        checked_index(value, name, 1, sys.maxsize) for name, value in (("k", k), ("n", n), ("block_size", block_size))
    )
    if block_size * bits % 8:
        raise ValueError(f"block_size is {block_size}; a block must fill whole bytes")
    blocks = -(-k // block_size)
    codes = unpack_last_axis(merge_last(checked(b, "b", ("uint8",), (n, blocks, block_size * bits // 8))), bits)
    scale, offset = checked(scales, "scales", _FLOATS, (n, blocks)).T, None
    if zero_points is None:
        zeros: Any = 1 << bits - 1
    elif to_array(zero_points, "zero_points").dtype.kind in "iu":
        packed = checked(zero_points, "zero_points", ("uint8",), (n, -(-blocks * bits // 8)))
        zeros = unpack_last_axis(packed, bits)[:, :blocks].T
    else:
        real = _float32(checked(zero_points, "zero_points", _FLOATS, (n, blocks)).T)
        zeros = reorder(real, out_dtype=np.uint8)
        if (zeros != real).any():
            with np.errstate(all="ignore"):  # pack_weights names an offset that is not finite
                offset = (zeros - real) * _float32(scale)
    return pack_weights(codes[:, :k].T, scale, zeros, bits=bits, group_size=block_size, offset=offset)


def _words(qweight: Any) -> Array:
    words = checked(qweight, "qweight", _WORDS)
    if words.ndim != 2 or not words.size:
        raise ValueError(f"qweight has shape {words.shape}; it must be a matrix")
    return words


def _groups(k: int, group_size: Any) -> tuple[int, int]:
    size = checked_index(group_size, "group_size", -1, sys.maxsize)
    if not size:
        raise ValueError("group_size is 0; it must be positive, or -1 for all of K")
    return (k, 1) if size < 0 else (size, -(-k // size))


def _gptq_zero_points(words: Array, bits: int, version: int, carry: bool) -> Array:
    """Version 1 stores each zero point minus one. Its writers differ in what a zero point of 0 does to its word."""
    if version == 2:
        return unpack_last_axis(words, bits)
    if carry:
        # The writer subtracted from the whole word, so a zero point of 0 borrowed from the next field.
        one_in_each_field = sum(1 << shift for shift in range(0, _WORD_BITS, bits))
        return unpack_last_axis(words.astype(np.uint32) + np.uint32(one_in_each_field), bits)
    field_mask = (1 << bits) - 1
    return (unpack_last_axis(words, bits) + np.uint8(1)) & field_mask


@composite
def from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    *,
    bits: int,
    group_size: int,
    version: int,
    carry: bool = True,
) -> PackedWeights:
    """Import a GPTQ layer with 4 or 8 bits, act-order included.

    `version` is 1 for the checkpoint format "gptq", which stores zero points minus one, and 2 for "gptq_v2".
    For version 1, one is added to every field of a 32-bit word at once, with carries. Pass `carry=False` for a file
    whose writer subtracted from each field on its own. The two differ only where a zero point is 0.

    >>> qweight, qzeros = np.full((1, 8), 0x76543210, np.int32), np.int32([[0x33333333]])
    >>> qk.from_gptq(qweight, qzeros, np.ones((1, 8)), bits=4, group_size=-1, version=1).take([0])
    array([[-4., -3., -2., -1.,  0.,  1.,  2.,  3.]], dtype=float32)
    """
    bits, _ = check_bits_and_groups(bits, None)
    version, words = checked_index(version, "version", 1, 2), _words(qweight)
    k, n = len(words) * _WORD_BITS // bits, words.shape[1]
    size, groups = _groups(k, group_size)
    scale = checked(scales, "scales", _FLOATS, (groups, n))
    zero_words = checked(qzeros, "qzeros", _WORDS, (groups, -(-n * bits // _WORD_BITS)))
    zeros = _gptq_zero_points(zero_words, bits, version, carry)[:, :n]
    codes = unpack_last_axis(reorder(words.view(words.dtype.str.replace("u", "i")).T), bits).T
    index = None if g_idx is None else checked(g_idx, "g_idx", (*_WORDS, "int64"), (k,))
    return pack_weights(codes, scale, zeros, bits=bits, group_size=size, group_index=index)


def _awq_columns(words: Array) -> Array:
    """A word's nibbles hold the even columns, then the odd ones."""
    return merge_last(reorder(split(split(unpack_last_axis(words, 4), -1, 8), -1, 4).swapaxes(-1, -2)), 3)


@composite
def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group_size: int) -> PackedWeights:
    """Import a 4-bit AWQ layer in the GEMM layout.

    >>> qk.from_awq(np.int32([[0x75316420]]), np.int32([[0]]), np.ones((1, 8)), group_size=-1).dequantize()
    array([[0., 1., 2., 3., 4., 5., 6., 7.]], dtype=float32)
    """
    words = _words(qweight)
    size, groups = _groups(len(words), group_size)
    scale = checked(scales, "scales", _FLOATS, (groups, words.shape[1] * 8))
    zeros = _awq_columns(checked(qzeros, "qzeros", _WORDS, (groups, words.shape[1])))
    return pack_weights(_awq_columns(words), scale, zeros, bits=4, group_size=size)
