"""The packed layouts of ONNX Runtime's MatMulNBits, GPTQ and AWQ."""

import math
import sys
from typing import Any

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import Array, to_array
from qkernels.core._runtime import composite
from qkernels.formats._bits import BYTE_BITS, merge_last, unpack_rows
from qkernels.ops._convert import reorder
from qkernels.weights._assemble import assemble_weights
from qkernels.weights._pack_weights import check_bits_and_groups, pack_weights
from qkernels.weights._views import split
from qkernels.weights._weights import PackedWeights

_WORDS = ("int32", "uint32")
_FLOATS = ()
_WORD_BITS = 32
_GPTQ_WIDTHS = (2, 3, 4, 8)
_AWQ_BITS = 4
_AWQ_COLUMNS = _WORD_BITS // _AWQ_BITS  # in a word

# GPTQModel long subtracted the words that hold a one in each 3-bit field in reverse order. This is what that made of
# the zero points of a symmetric layer.
_MISWRITTEN_SYMMETRIC_WORDS = np.array([0x00000000, 0xB6DB6DB7, 0x49249249], np.uint32)


def _checked(x: Any, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Array:
    """An array with one of the dtypes, or any float type if there are none, and with this shape or flat."""
    array = to_array(x, name)
    if not (array.dtype.name in dtypes if dtypes else "float" in str(array.dtype.descr[0][0] or array.dtype.name)):
        raise TypeError(f"{name} has dtype {array.dtype}; it must be {' or '.join(dtypes) or 'a float type'}")
    if shape is not None and array.shape not in (shape, (math.prod(shape),)):
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")
    return array if shape is None else array.reshape(shape)


def _is_absent(optional: Any, name: str) -> bool:
    """Checkpoints and graphs hold an empty tensor in place of one that they do not need."""
    return optional is None or to_array(optional, name).size == 0


def _group_index(g_idx: Any, k: int) -> Array | None:
    return None if _is_absent(g_idx, "g_idx") else _checked(g_idx, "g_idx", (*_WORDS, "int64"), (k,))


def _middle_code(bits: int) -> int:
    """The zero point of a symmetric layer."""
    return 1 << (bits - 1)


def _float32(values: Array) -> Array:
    return reorder(values, out_dtype=np.float32)


def _nbits_zero_points(zero_points: Any, scale: Array, bits: int) -> tuple[Array | int, Array | None]:
    """Whole zero points, and the offsets that stand for the rest of them."""
    blocks, n = scale.shape
    if _is_absent(zero_points, "zero_points"):
        return _middle_code(bits), None
    if to_array(zero_points, "zero_points").dtype.kind in "iu":
        packed = _checked(zero_points, "zero_points", ("uint8",), (n, -(-blocks * bits // BYTE_BITS)))
        return unpack_rows(packed, bits, blocks).T, None
    real = _float32(_checked(zero_points, "zero_points", _FLOATS, (n, blocks)).T)
    whole = reorder(real, out_dtype=np.uint8)
    if (whole == real).all():
        return whole, None
    with np.errstate(all="ignore"):  # assemble_weights names an offset that is not finite
        return whole, (whole - real) * _float32(scale)


@composite
def from_matmul_nbits(
    b: Any, scales: Any, zero_points: Any = None, g_idx: Any = None, *, k: int, n: int, bits: int, block_size: int
) -> PackedWeights:
    """Import the inputs and attributes of ONNX Runtime's MatMulNBits, with 2 to 8 bits.

    >>> b = np.full((1, 1, 8), 0x9A, np.uint8)
    >>> qk.from_matmul_nbits(b, [0.5], k=3, n=1, bits=4, block_size=16).take([0])
    array([[1. , 0.5, 1. ]], dtype=float32)
    """
    bits, _ = check_bits_and_groups(bits, None)
    k = checked_index(k, "k", 1, sys.maxsize)
    n = checked_index(n, "n", 1, sys.maxsize)
    block_size = checked_index(block_size, "block_size", 1, sys.maxsize)
    if block_size * bits % BYTE_BITS:
        raise ValueError(f"block_size is {block_size}; a block must fill whole bytes")
    blocks = -(-k // block_size)
    columns = merge_last(_checked(b, "b", ("uint8",), (n, blocks, block_size * bits // BYTE_BITS)))
    scale = _checked(scales, "scales", _FLOATS, (n, blocks)).T
    zeros, offset = _nbits_zero_points(zero_points, scale, bits)
    return assemble_weights(
        (k, n),
        lambda start, stop: unpack_rows(columns[start:stop], bits, k),
        code_type=f"uint{bits}",
        group_size=block_size,
        scale=scale,
        zero_point=zeros,
        offset=offset,
        group_index=_group_index(g_idx, k),
    )


def _words(qweight: Any) -> Array:
    """The words as int32, which the kernels can move without changing a bit."""
    words = _checked(qweight, "qweight", _WORDS)
    if words.ndim != 2 or not words.size:
        raise ValueError(f"qweight has shape {words.shape}; it must be a matrix")
    return words.view(words.dtype.str.replace("u", "i"))


def _groups(k: int, group_size: Any) -> tuple[int, int]:
    size = checked_index(group_size, "group_size", -1, sys.maxsize)
    if not size:
        raise ValueError("group_size is 0; it must be positive, or -1 for all of K")
    return (k, 1) if size < 0 else (size, -(-k // size))


def _is_miswritten_symmetric(words: Array) -> bool:
    period = len(_MISWRITTEN_SYMMETRIC_WORDS)
    if words.shape[-1] % period:
        return False
    return bool((split(words, -1, period) == _MISWRITTEN_SYMMETRIC_WORDS).all())


def _gptq_zero_points(words: Array, n: int, bits: int, version: int, carry: bool) -> Array | int:
    """Version 1 stores each zero point minus one. Its writers differ in what a zero point of 0 does to its word."""
    if version == 2:
        return unpack_rows(words, bits, n)
    words = words.astype(np.uint32)
    if bits == 3:
        if _is_miswritten_symmetric(words):
            return _middle_code(bits)
    elif carry:
        # The writer subtracted from the whole word, so a zero point of 0 borrowed from the next field.
        one_in_each_field = sum(1 << shift for shift in range(0, _WORD_BITS, bits))
        return unpack_rows(words + np.uint32(one_in_each_field), bits, n)
    field_mask = (1 << bits) - 1
    return (unpack_rows(words, bits, n) + np.uint8(1)) & field_mask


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
    """Import a GPTQ layer with 2, 3, 4 or 8 bits, act-order included. Without `qzeros`, it is symmetric.

    `version` is 1 for the checkpoint format "gptq", which stores zero points minus one, and 2 for "gptq_v2".
    For version 1, one is added to every field of a 32-bit word at once, with carries. Pass `carry=False` for a file
    whose writer subtracted from each field on its own. The two differ only where a zero point is 0. Fields of 3 bits
    straddle words, and never carry.

    >>> qweight, qzeros = np.full((1, 8), 0x76543210, np.int32), np.int32([[0x33333333]])
    >>> qk.from_gptq(qweight, qzeros, np.ones((1, 8)), bits=4, group_size=-1, version=1).take([0])
    array([[-4., -3., -2., -1.,  0.,  1.,  2.,  3.]], dtype=float32)
    """
    bits = checked_index(bits, "bits", -sys.maxsize, sys.maxsize)
    if bits not in _GPTQ_WIDTHS:
        raise ValueError(f"bits is {bits}; it must be 2, 3, 4 or 8")
    version = checked_index(version, "version", 1, 2)
    words = _words(qweight)
    rows, n = words.shape
    k, spare_bits = divmod(rows * _WORD_BITS, bits)
    if spare_bits:
        raise ValueError(f"qweight has {rows} rows; with {bits} bits that must be a multiple of {bits}")
    size, groups = _groups(k, group_size)
    scale = _checked(scales, "scales", _FLOATS, (groups, n))
    zeros: Array | int = _middle_code(bits)
    if not _is_absent(qzeros, "qzeros"):
        zero_words = _checked(qzeros, "qzeros", _WORDS, (groups, -(-n * bits // _WORD_BITS)))
        zeros = _gptq_zero_points(zero_words, n, bits, version, carry)
    return assemble_weights(
        (k, n),
        lambda start, stop: unpack_rows(reorder(words[:, start:stop].T), bits),
        code_type=f"uint{bits}",
        group_size=size,
        scale=scale,
        zero_point=zeros,
        group_index=_group_index(g_idx, k),
    )


def _awq_columns(words: Array) -> Array:
    """A word's nibbles hold the even columns, then the odd ones."""
    by_word = split(unpack_rows(words, _AWQ_BITS), -1, _AWQ_COLUMNS)
    even_and_odd = split(by_word, -1, _AWQ_COLUMNS // 2)
    return merge_last(reorder(even_and_odd.swapaxes(-1, -2)), 3)


@composite
def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group_size: int) -> PackedWeights:
    """Import a 4-bit AWQ layer in the GEMM layout.

    >>> qk.from_awq(np.int32([[0x75316420]]), np.int32([[0]]), np.ones((1, 8)), group_size=-1).dequantize()
    array([[0., 1., 2., 3., 4., 5., 6., 7.]], dtype=float32)
    """
    words = _words(qweight)
    k, words_per_row = words.shape
    size, groups = _groups(k, group_size)
    scale = _checked(scales, "scales", _FLOATS, (groups, words_per_row * _AWQ_COLUMNS))
    zeros = _awq_columns(_checked(qzeros, "qzeros", _WORDS, (groups, words_per_row)))
    return pack_weights(_awq_columns(words), scale, zeros, bits=_AWQ_BITS, group_size=size)
