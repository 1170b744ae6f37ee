"""From float weights to PackedWeights."""

from typing import Any

import numpy as np

from qkernels.core._interop import BFLOAT16_BITS, SMALL_FLOATS, Array, to_array
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary
from qkernels.ops._qparams import choose_qparams
from qkernels.weights._assemble import checked_codebook
from qkernels.weights._importance import Levels, carry_errors, checked_importance, error_carriers, search_parameters
from qkernels.weights._pack_weights import check_bits_and_groups, pack_weights
from qkernels.weights._views import pieces, split
from qkernels.weights._weights import PackedWeights

DEFAULT_GROUP_SIZE = 32
ELEMENTS_AT_ONCE = 1 << 18  # of rounding errors, so that they stay cached


def _squared_errors(groups: Array, scale: Array, bits: int) -> Array:
    errors = Levels(bits, False, None).errors(groups, scale)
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


def _integer_parameters(w: Array, levels: Levels, length: int) -> tuple[Array, Array]:
    scale, zero_point = _choose(w, levels.bits, not levels.has_zero_points, length)
    if not levels.has_zero_points and levels.bits < 8:
        leans_high = _choose(w, levels.bits, False, length)[1] < 0
        for rows, indices, size in pieces(w.shape[-2], length):
            at = (..., indices, None, slice(None))
            _use_lowest_code(split(w[..., rows, :], -2, size), scale[at], leans_high[at], levels.bits)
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


def _fit_to_inputs(w: Array, importance: Array, levels: Levels, length: int, scale: Array, zero_point: Array) -> Array:
    """Improves the parameters in place, and returns the values to round."""
    values = reorder(w, out_dtype=np.float32)
    carriers = error_carriers(importance) if importance.ndim == 2 else None
    for matrix in np.ndindex(w.shape[:-2]):
        search_parameters(values[matrix], importance, levels, length, scale[matrix], zero_point[matrix])
        if carriers:
            carry_errors(values[matrix], carriers, levels, length, scale[matrix], zero_point[matrix])
    return values


def round_weights(
    w: Array, codes: Array, levels: Levels, length: int, importance: Array | None = None
) -> tuple[Array, Array]:
    """Writes the codes, in groups of `length` rows, and returns the scales and zero points."""
    if levels.codebook is None:
        scale, zero_point = _integer_parameters(w, levels, length)
    else:
        scale = _codebook_scales(w, levels.codebook, length)
        zero_point = np.zeros_like(scale, np.int8)
    if importance is not None:
        scale, zero_point = np.ascontiguousarray(scale), np.ascontiguousarray(zero_point)
        w = _fit_to_inputs(w, importance, levels, length, scale, zero_point)
    for rows, indices, size in pieces(w.shape[-2], length):
        at = (..., indices, None, slice(None))
        zeros = zero_point[at] if levels.has_zero_points else 0
        levels.write_codes(split(w[..., rows, :], -2, size), scale[at], zeros, split(codes[..., rows, :], -2, size))
    return scale, zero_point


def as_float_weights(given: Any) -> Array:
    w = to_array(given, "w").astype(np.float32) if isinstance(given, list | tuple) else to_array(given, "w")
    if w.dtype.name not in ("float16", "bfloat16", "float32", "float64", *SMALL_FLOATS) and w.dtype != BFLOAT16_BITS:
        raise TypeError(
            f"w has dtype {w.dtype}; it must be a float type (pack_weights and pack_filters take integer codes)"
        )
    return w


@composite
def quantize_weights(
    w: Any,
    *,
    bits: int = 8,
    group_size: int | None = None,
    symmetric: bool = False,
    codebook: Any = None,
    importance: Any = None,
) -> PackedWeights:
    """Quantize and pack float weights `(..., K, N)`; pass `weight.T` for a Linear layer.

    The codes are integers of 2 to 8 `bits`, or indices into a `codebook` of up to 16 floats. By default there is a
    scale per column for 8 bits, and one per 32 rows of a column for fewer. `importance` describes the layer's inputs,
    as their mean squares `(K,)` or their Gram matrix `(K, K)`. The error of its output is then made small.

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
    if k:
        levels = Levels(bits, not symmetric and codebook is None, codebook)
        weighting = None if importance is None else checked_importance(importance, k)
        scale, zero_point = round_weights(w, codes, levels, length, weighting)
    return pack_weights(codes, scale, zero_point, bits=bits, group_size=group_size, codebook=codebook)
