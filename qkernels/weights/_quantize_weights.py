"""From float weights to PackedWeights."""

from typing import Any

import numpy as np

from qkernels.core._interop import BFLOAT16_BITS, INT4_BITS, to_array
from qkernels.core._runtime import composite
from qkernels.ops._elementwise import binary
from qkernels.ops._qparams import choose_qparams
from qkernels.weights._pack_weights import check_bits_and_groups, pack_weights
from qkernels.weights._packing import Array, pieces, split
from qkernels.weights._weights import PackedWeights

ELEMENTS_AT_ONCE = 1 << 18  # of rounding errors, so that they stay cached


def _rounding(bits: int, zero_point: Any = 0) -> list[Any]:
    return ["round", ("add", zero_point), ("clip", -(1 << bits - 1), (1 << bits - 1) - 1)]


def _squared_errors(groups: Array, scale: Array) -> Array:
    errors = binary(
        "div", groups, scale, post_ops=[*_rounding(4), ("mul", scale), ("sub", groups)], out_dtype=np.float32
    )
    summed: Array = np.einsum("...kn,...kn->...n", errors, errors)
    return summed[..., None, :]


def _use_all_16_codes(groups: Array, scale: Array, leans_high: Array) -> None:
    """Where it is more accurate, changes a scale so that the group's largest magnitude becomes -8, not +-7."""
    axis = -1 if abs(groups.strides[-1]) > abs(groups.strides[-2]) or groups.shape[-3] == 1 else -3
    step = max(16 if axis == -1 else 1, ELEMENTS_AT_ONCE * groups.shape[axis] // max(groups.size, 1))
    for start in range(0, groups.shape[axis], step):
        part: Any = (..., slice(start, start + step), *[slice(None)] * (-1 - axis))
        other = scale[part] * np.where(leans_high[part], np.float32(-7 / 8), np.float32(7 / 8))
        with np.errstate(all="ignore"):
            # The margin covers the rounding of the sums.
            better = _squared_errors(groups[part], other) < 0.999 * _squared_errors(groups[part], scale[part])
        np.copyto(scale[part], other, where=better)


def _choose(w: Array, bits: int, symmetric: bool, group_size: int) -> tuple[Array, Array]:
    try:
        scale, zero_point = choose_qparams(
            w, np.int8 if bits == 8 else INT4_BITS, symmetric=symmetric, axis=-2, group_size=group_size
        )
    except ValueError:
        raise ValueError("w holds NaN or inf in float32; weights must be finite") from None
    return scale, zero_point if bits == 8 else (zero_point.view(np.int8) ^ 8) - 8


@composite
def quantize_weights(w: Any, *, bits: int = 8, group_size: int | None = None, symmetric: bool = False) -> PackedWeights:
    """Quantize and pack float weights `(..., K, N)`; pass `weight.T` for a Linear layer.

    By default there is a scale per column for 8 bits, and one per 32 rows of a column for 4.

    >>> qk.quantize_weights([[0.0, -8.0], [1.0, 7.0]], bits=4, symmetric=True).take([1])
    array([[-8.,  7.]], dtype=float32)
    """
    bits, group_size = check_bits_and_groups(bits, group_size)
    group_size = 32 if group_size is None and bits == 4 else group_size
    w = to_array(w, "w").astype(np.float32) if isinstance(w, list | tuple) else to_array(w, "w")
    if w.dtype.name not in ("float16", "bfloat16", "float32", "float64") and w.dtype != BFLOAT16_BITS:
        raise TypeError(f"w has dtype {w.dtype}; it must be a float type (pack_weights takes integer codes)")
    if w.ndim < 2:
        raise ValueError(f"w has shape {w.shape}; it must be (..., K, N)")
    k = w.shape[-2]
    # Allocating comes first, so that a broadcast view which cannot fit in memory is refused before it is scanned.
    codes = np.empty_like(w, np.int8)
    if not k:
        return pack_weights(codes, 1.0, bits=bits, group_size=group_size)
    length = min(group_size or k, k)
    scale, zero_point = _choose(w, bits, symmetric, length)
    leans_high = _choose(w, bits, False, length)[1] < 0 if symmetric and bits == 4 else None
    for rows, indices, size in pieces(k, length):
        groups, at = split(w[..., rows, :], -2, size), (..., indices, None, slice(None))
        if leans_high is not None:
            _use_all_16_codes(groups, scale[at], leans_high[at])
        steps = _rounding(bits, 0 if symmetric else zero_point[at])
        binary("div", groups, scale[at], post_ops=steps, out=split(codes[..., rows, :], -2, size))
    return pack_weights(codes, scale, zero_point, bits=bits, group_size=group_size)
