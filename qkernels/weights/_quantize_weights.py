"""From float weights to PackedWeights."""

from typing import Any

import numpy as np

from qkernels.core._interop import BFLOAT16_BITS, Array, to_array
from qkernels.core._runtime import composite
from qkernels.ops._elementwise import binary
from qkernels.ops._qparams import choose_qparams
from qkernels.weights._assemble import checked_codebook
from qkernels.weights._pack_weights import check_bits_and_groups, pack_weights
from qkernels.weights._views import pieces, split
from qkernels.weights._weights import PackedWeights

DEFAULT_GROUP_SIZE = 32
ELEMENTS_AT_ONCE = 1 << 18  # of rounding errors, so that they stay cached


def _rounding(bits: int, zero_point: Any = 0) -> list[Any]:
    return ["round", ("add", zero_point), ("clip", -(1 << bits - 1), (1 << bits - 1) - 1)]


def _squared_errors(groups: Array, scale: Array, bits: int) -> Array:
    errors = binary(
        "div", groups, scale, post_ops=[*_rounding(bits), ("mul", scale), ("sub", groups)], out_dtype=np.float32
    )
    summed: Array = np.einsum("...kn,...kn->...n", errors, errors)
    return summed[..., None, :]


def _use_lowest_code(groups: Array, scale: Array, leans_high: Array, bits: int) -> None:
    """Where it is more accurate, changes a scale so that the group's largest magnitude becomes the lowest code.

    That code has no positive twin: for 4 bits, the magnitude becomes -8 instead of 7 or -7.
    """
    shrunk = np.float32(1 - 2.0 ** (1 - bits))
    axis = -1 if abs(groups.strides[-1]) > abs(groups.strides[-2]) or groups.shape[-3] == 1 else -3
    step = max(16 if axis == -1 else 1, ELEMENTS_AT_ONCE * groups.shape[axis] // max(groups.size, 1))
    for start in range(0, groups.shape[axis], step):
        part: Any = (..., slice(start, start + step), *[slice(None)] * (-1 - axis))
        other = scale[part] * np.where(leans_high[part], -shrunk, shrunk)
        with np.errstate(all="ignore"):
            # The margin covers the rounding of the sums.
            better = _squared_errors(groups[part], other, bits) < 0.999 * _squared_errors(
                groups[part], scale[part], bits
            )
        np.copyto(scale[part], other, where=better)


def _choose(w: Array, bits: int, symmetric: bool, group_size: int) -> tuple[Array, Array]:
    codes = -(1 << bits - 1), (1 << bits - 1) - 1
    try:
        return choose_qparams(w, np.int8, symmetric=symmetric, axis=-2, group_size=group_size, code_range=codes)
    except ValueError:
        raise ValueError("w holds NaN or inf in float32; weights must be finite") from None


def round_to_integers(w: Array, codes: Array, bits: int, symmetric: bool, length: int) -> tuple[Array, Array]:
    """Writes the codes, and returns the scales and zero points."""
    scale, zero_point = _choose(w, bits, symmetric, length)
    leans_high = _choose(w, bits, False, length)[1] < 0 if symmetric and bits < 8 else None
    for rows, indices, size in pieces(w.shape[-2], length):
        groups = split(w[..., rows, :], -2, size)
        at = (..., indices, None, slice(None))
        if leans_high is not None:
            _use_lowest_code(groups, scale[at], leans_high[at], bits)
        steps = _rounding(bits, 0 if symmetric else zero_point[at])
        binary("div", groups, scale[at], post_ops=steps, out=split(codes[..., rows, :], -2, size))
    return scale, zero_point


def _codebook_scales(w: Array, codebook: Array, length: int) -> Array:
    """Each makes its group's largest magnitude the codebook's, and so is negative if their signs differ."""
    peak, _ = _choose(w, 2, True, length)  # the highest code of two bits is 1
    reach = np.abs(codebook).max()
    if not reach:
        raise ValueError("codebook holds only zeros; it must have another value")
    if codebook.max() == -codebook.min():
        return binary("div", peak, reach)
    group_leans_high = _choose(w, 8, False, length)[1] < 0
    return binary("div", peak, np.where(group_leans_high == (codebook.max() == reach), reach, -reach))


def _round_to_codebook(w: Array, codes: Array, codebook: Array, length: int) -> Array:
    """Writes the index of the nearest entry, and returns the scales."""
    scale = _codebook_scales(w, codebook, length)
    ascending = np.argsort(codebook, kind="stable")
    midpoints = codebook[ascending[:-1]] / 2 + codebook[ascending[1:]] / 2
    for rows, indices, size in pieces(w.shape[-2], length):
        values = binary("div", split(w[..., rows, :], -2, size), scale[..., indices, None, :], out_dtype=np.float32)
        nearest = split(codes[..., rows, :], -2, size)
        nearest[...] = ascending[0]
        for midpoint, step in zip(midpoints, np.diff(ascending), strict=True):
            binary("gt", values, midpoint, post_ops=[("mul", int(step)), ("add", nearest)], out=nearest)
    return scale


def as_float_weights(given: Any) -> Array:
    w = to_array(given, "w").astype(np.float32) if isinstance(given, list | tuple) else to_array(given, "w")
    if w.dtype.name not in ("float16", "bfloat16", "float32", "float64") and w.dtype != BFLOAT16_BITS:
        raise TypeError(
            f"w has dtype {w.dtype}; it must be a float type (pack_weights and pack_filters take integer codes)"
        )
    return w


@composite
def quantize_weights(
    w: Any, *, bits: int = 8, group_size: int | None = None, symmetric: bool = False, codebook: Any = None
) -> PackedWeights:
    """Quantize and pack float weights `(..., K, N)`; pass `weight.T` for a Linear layer.

    The codes are integers of 2 to 8 `bits`, or indices into a `codebook` of up to 16 floats. By default there is a
    scale per column for 8 bits, and one per 32 rows of a column for fewer.

    >>> qk.quantize_weights([[0.0, -8.0], [1.0, 7.0]], bits=4, symmetric=True).take([1])
    array([[-8.,  7.]], dtype=float32)
    """
    bits, group_size = check_bits_and_groups(bits, group_size)
    if codebook is not None:
        codebook = checked_codebook(codebook)
        if len(codebook) > 1 << bits:
            raise ValueError(f"codebook has {len(codebook)} values; bits={bits} can index only {1 << bits}")
    if group_size is None and (bits < 8 or codebook is not None):
        group_size = DEFAULT_GROUP_SIZE
    w = as_float_weights(w)
    if w.ndim < 2:
        raise ValueError(f"w has shape {w.shape}; it must be (..., K, N)")
    k = w.shape[-2]
    # Allocating comes first, so that a broadcast view which cannot fit in memory is refused before it is scanned.
    codes = np.empty_like(w, np.int8)
    length = min(group_size or k, k)
    scale: Any = 1.0
    zero_point: Any = 0
    if k and codebook is None:
        scale, zero_point = round_to_integers(w, codes, bits, symmetric, length)
    elif k:
        scale = _round_to_codebook(w, codes, codebook, length)
    return pack_weights(codes, scale, zero_point, bits=bits, group_size=group_size, codebook=codebook)
