"""GGUF's block formats. A block runs along K; each decoder takes an array of blocks and returns arrays per block."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qkernels.core._runtime import composite
from qkernels.formats._bits import fields, merge_last
from qkernels.ops._elementwise import binary
from qkernels.weights._pack_weights import pack_weights
from qkernels.weights._packing import Array
from qkernels.weights._weights import PackedWeights


def _striped(packed: Array, bits: int, stripe: int) -> Array:
    """Each `stripe` bytes hold `stripe` consecutive elements in their lowest bits, the next ones above, and so on."""
    return merge_last(fields(packed.reshape(len(packed), packed.shape[-1] // stripe, stripe), bits, -2), 3)


def _join(low: Array, high: Array) -> Array:
    return binary("mul", high, 16, post_ops=[("add", low)], out=low)


def _small_codes(blocks: Array) -> Array:
    low = _striped(blocks["low"], 4, 16)
    return _join(low, _striped(blocks["high"], 1, 1)) if "high" in (blocks.dtype.names or ()) else low


def _k_codes(blocks: Array) -> Array:
    low = _striped(blocks["low"], 4, 32)
    return _join(low, _striped(blocks["high"], 1, 32)) if "high" in (blocks.dtype.names or ()) else low


def _six_bit_factors(packed: Array, which: int) -> Array:
    """Eight scales (0) or minima (1). Four are the low bits of their own bytes; the others' top bits sit above those,
    and their low bits in the last four bytes."""
    own, shared = packed[:, which], packed[:, 2]  # four bytes at a time
    words = np.stack([own & 0x3F3F3F3F, (own >> 2 & 0x30303030) | (shared >> 4 * which & 0x0F0F0F0F)], -1)
    return words.view(np.uint8)


def _scaled(factors: Array, by: Array) -> Array:
    return binary("mul", factors, by, out_dtype=np.float32)


def _decode_k(blocks: Array) -> dict[str, Array]:
    scale, minimum = (_six_bit_factors(blocks["factors"], which) for which in (0, 1))
    return {"codes": _k_codes(blocks), "scale": _scaled(scale, blocks["d"]), "offset": -_scaled(minimum, blocks["m"])}


def _decode_q6_k(blocks: Array) -> dict[str, Array]:
    codes = _join(_striped(blocks["low"], 4, 64), _striped(blocks["high"], 2, 32))
    return {"codes": codes, "scale": _scaled(blocks["factors"], blocks["d"])}


def _decode_0(blocks: Array) -> dict[str, Array]:
    return {"codes": _small_codes(blocks), "scale": blocks["d"]}


def _decode_1(blocks: Array) -> dict[str, Array]:
    return _decode_0(blocks) | {"offset": blocks["m"]}


class _Format(NamedTuple):
    layout: list[tuple[str, str, int]]  # name, dtype and count
    decode: Callable[[Array], dict[str, Array]]
    elements: int  # per block
    bits: int
    zero_point: int = 0
    group_size: int = 32


_D, _M = ("d", "<f2", 1), ("m", "<f2", 1)
_FORMATS = {
    "Q8_0": _Format([_D, ("codes", "i1", 32)], lambda blocks: {"codes": blocks["codes"], "scale": blocks["d"]}, 32, 8),
    "Q4_0": _Format([_D, ("low", "u1", 16)], _decode_0, 32, 4, 8),
    "Q4_1": _Format([_D, _M, ("low", "u1", 16)], _decode_1, 32, 4),
    "Q5_0": _Format([_D, ("high", "u1", 4), ("low", "u1", 16)], _decode_0, 32, 8, 16),
    "Q5_1": _Format([_D, _M, ("high", "u1", 4), ("low", "u1", 16)], _decode_1, 32, 8),
    "Q4_K": _Format([_D, _M, ("factors", "<u4", 3), ("low", "u1", 128)], _decode_k, 256, 4),
    "Q5_K": _Format([_D, _M, ("factors", "<u4", 3), ("high", "u1", 32), ("low", "u1", 128)], _decode_k, 256, 8),
    "Q6_K": _Format([("low", "u1", 128), ("high", "u1", 64), ("factors", "i1", 16), _D], _decode_q6_k, 256, 8, 32, 16),
}


@composite
def from_gguf(tensor: Any) -> PackedWeights:
    """Import a `gguf.ReaderTensor` of type Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K or Q6_K, without loss.

    A layer's tensor becomes weights of shape `(in_features, out_features)`.

    >>> tensors = {t.name: t for t in gguf.GGUFReader("model.gguf").tensors}  # doctest: +SKIP
    >>> w = qk.from_gguf(tensors["blk.0.attn_q.weight"])  # doctest: +SKIP
    """
    if not all(hasattr(tensor, name) for name in ("tensor_type", "shape", "data")):
        raise TypeError(f"tensor is a {type(tensor).__name__}; it must be one of a gguf.GGUFReader's tensors")
    kind, dims = getattr(tensor.tensor_type, "name", tensor.tensor_type), np.asarray(tensor.shape)
    if kind not in _FORMATS:
        raise ValueError(
            f"tensor has type {kind}; it must be one of {', '.join(_FORMATS)} (quantize_weights takes floats)"
        )
    if dims.ndim != 1 or dims.dtype.kind not in "iu":
        raise ValueError(f"tensor has the shape {dims.tolist()}; it must be a list of integers")
    if not dims.dtype.isnative:
        raise ValueError("tensor comes from a big-endian file; convert that with gguf-convert-endian")
    form, data = _FORMATS[kind], np.ascontiguousarray(tensor.data)
    block = np.dtype([(name, dtype, (count,)) for name, dtype, count in form.layout])
    k, *outer = (int(length) for length in (*dims, *[1] * (2 - len(dims))))
    leading = tuple(reversed(outer))
    if min(k, *outer) < 1 or k % form.elements or data.nbytes * form.elements != k * math.prod(outer) * block.itemsize:
        raise ValueError(f"tensor has {data.nbytes} bytes, which are not the {kind} blocks of shape {dims.tolist()}")
    decoded = form.decode(data.reshape(-1).view(np.uint8).view(block))
    parts: dict[str, Any] = {name: part.reshape(*leading, -1).swapaxes(-1, -2) for name, part in decoded.items()}
    return pack_weights(**parts, zero_point=form.zero_point, bits=form.bits, group_size=form.group_size)
