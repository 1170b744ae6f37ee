"""from_gguf: the checks on a tensor, and the way from its blocks to packed weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.formats import _gguf_i_quants, _gguf_k_quants, _gguf_plain
from qkernels.formats._gguf_format import BlockFormat
from qkernels.weights._assemble import Factored, assemble_weights
from qkernels.weights._pack_weights import MOST_AXES
from qkernels.weights._weights import PackedWeights

_FORMATS = _gguf_plain.FORMATS | _gguf_k_quants.FORMATS | _gguf_i_quants.FORMATS


def _checked_shape(given: Any, title: str) -> tuple[int, ...]:
    """From GGUF's lengths, of which the first is K, to `(..., K, N)`. A vector is one column."""
    lengths = np.asarray(given)
    is_list_of_integers = lengths.ndim == 1 and lengths.dtype.kind in "iu"
    if not is_list_of_integers or not 1 <= len(lengths) <= MOST_AXES or lengths.min() < 1:
        raise ValueError(f"{title} has the shape {lengths.tolist()}; it must be 1 to {MOST_AXES} positive integers")
    if not lengths.dtype.isnative:
        raise ValueError(f"{title} comes from a big-endian file; convert that with gguf-convert-endian")
    k, *outer = lengths.tolist()
    n, *batch = outer or [1]
    return (*reversed(batch), k, n)


def _checked_blocks(given: Any, shape: tuple[int, ...], form: BlockFormat, title: str) -> Array:
    k = shape[-2]
    if k % form.block_size:
        raise ValueError(f"{title} has rows of {k} weights; they must be whole blocks of {form.block_size}")
    data = np.ascontiguousarray(given)
    expected_bytes = math.prod(shape) // form.block_size * form.dtype.itemsize
    if data.nbytes != expected_bytes:
        raise ValueError(f"{title} has {data.nbytes} bytes; weights of shape {shape} must have {expected_bytes}")
    return data.reshape(-1).view(np.uint8).view(form.dtype)


def _parameter(
    decode: Callable[[Array], Array | Factored] | None, blocks: Array, shape: tuple[int, ...]
) -> Array | Factored | None:
    """Decodes a scale or an offset, and views its values as `(..., groups, N)`."""
    *batch, _, n = shape

    def by_column(values: Array) -> Array:
        return values.reshape(*batch, n, -1).swapaxes(-1, -2) if values.ndim else values

    if decode is None:
        return None
    decoded = decode(blocks)
    if isinstance(decoded, Factored):
        return Factored(by_column(decoded.outer), by_column(decoded.factors), decoded.kind)
    return by_column(decoded)


def _assemble(blocks: Array, shape: tuple[int, ...], form: BlockFormat) -> PackedWeights:
    k = shape[-2]
    blocks_per_column = k // form.block_size

    def read_codes(start: int, stop: int) -> Array:
        codes = form.codes(blocks[start * blocks_per_column : stop * blocks_per_column])
        return codes.reshape(stop - start, k)

    return assemble_weights(
        shape,
        read_codes,
        code_type=form.code_type,
        group_size=form.group_size,
        scale=_parameter(form.scale, blocks, shape),
        zero_point=form.zero_point,
        offset=_parameter(form.offset, blocks, shape),
        codebook=form.codebook() if form.codebook else None,
    )


@composite
def from_gguf(tensor: Any) -> PackedWeights:
    """Import a `gguf.ReaderTensor` of any quantized type that `gguf` decodes, or of F16 or BF16, without loss.

    A layer's tensor becomes weights of shape `(in_features, out_features)`, and a tensor of experts has a batch axis.

    >>> tensors = {t.name: t for t in gguf.GGUFReader("model.gguf").tensors}
    >>> w = qk.from_gguf(tensors["blk.0.attn_q.weight"])
    >>> w.shape, w.bits
    ((64, 16), 4)
    """
    if not all(hasattr(tensor, name) for name in ("tensor_type", "shape", "data")):
        raise TypeError(f"tensor is a {type(tensor).__name__}; it must be one of a gguf.GGUFReader's tensors")
    title = f"tensor {tensor.name!r}" if hasattr(tensor, "name") else "tensor"
    kind = str(getattr(tensor.tensor_type, "name", tensor.tensor_type))
    if kind not in _FORMATS:
        raise ValueError(
            f"{title} has type {kind}; it must be one of {', '.join(_FORMATS)} (quantize_weights takes floats)"
        )
    form = _FORMATS[kind]
    title = f"{title} of type {kind}"
    shape = _checked_shape(tensor.shape, title)
    blocks = _checked_blocks(tensor.data, shape, form, title)
    try:
        return _assemble(blocks, shape, form)
    except ValueError as error:
        raise ValueError(f"{title} has a malformed block: {error}") from None
