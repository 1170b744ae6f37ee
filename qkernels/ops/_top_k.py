"""matmul_top_k: multiplies by a strip of columns at a time, and keeps the best products so far."""

import math
from typing import Any, Literal

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import Array, to_array, to_codes
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.ops._matmul import matmul
from qkernels.ops._ranking import offer, sort_heaps
from qkernels.weights._weights import PackedWeights

PRODUCTS_AT_ONCE = 1 << 17  # so that they are still cached when they are ranked
# Strips start on whole sheets. None is so narrow that matmul would take another way, which could change the bits.
NARROWEST_STRIP = 512


def _strip_of(w: Any, start: int, stop: int) -> Any:
    if stop - start == w.shape[-1]:
        return w
    has_view = isinstance(w, PackedWeights) and len(w.shape) == 2
    return w._sheets.columns(start, stop) if has_view else w[..., start:stop]


@composite
def matmul_top_k(
    x: Any,
    w: Any,
    k: int,
    *,
    bias: Any = None,
    compute: Literal["f32", "int16", "bf16", "int8"] = "f32",
    x_group_size: int | None = 32,
    x_scale: Any = None,
    x_zero_point: Any = 0,
) -> tuple[Array, Array]:
    """Return the `k` largest values in each row of `matmul(x, w)`, in descending order, and their columns.

    The whole product is never stored. Ties go to the lower column, and NaN ranks last.

    >>> qk.matmul_top_k(np.int8([1, 1]), np.int8([[5, 1, 7, 0], [0, 9, 0, 7]]), 2)
    (array([10,  7], dtype=int32), array([1, 2]))
    """
    w = w if isinstance(w, PackedWeights) else to_codes(w, "w")
    if len(w.shape) < 2:
        raise ValueError(f"w has shape {w.shape}; it must be (..., K, N)")
    n = w.shape[-1]
    k = checked_index(k, "k", 1, n)
    has_columns = np.shape(bias)[-1:] not in ((), (1,))
    if has_columns and np.shape(bias)[-1] != n:
        raise ValueError(f"bias has shape {np.shape(bias)}; its last axis must have 1 value, or {n}")
    is_list = isinstance(bias, list | tuple)  # whose integers follow a rule of their own
    biases = to_array(bias, "bias") if has_columns else bias
    options: dict[str, Any] = {"compute": compute, "x_group_size": x_group_size}
    options |= {"x_scale": x_scale, "x_zero_point": x_zero_point}

    def products(start: int, stop: int) -> Array:
        part = biases[..., start:stop] if has_columns else bias
        return matmul(x, _strip_of(w, start, stop), bias=part.tolist() if has_columns and is_list else part, **options)

    def end_of_strip(start: int, width: int) -> int:
        stop = start + -(-width // NARROWEST_STRIP) * NARROWEST_STRIP
        return stop if stop + NARROWEST_STRIP <= n else int(n)

    stop = end_of_strip(0, k)
    first = products(0, stop)
    rows = math.prod(first.shape[:-1])
    scores = np.empty((rows, k), np.int32 if first.dtype == np.int32 else np.float32)
    columns = np.empty((rows, k), np.intp)

    def rank(strip: Array, start: int) -> None:
        lanes = strip if strip.dtype == scores.dtype else reorder(strip, out_dtype=scores.dtype)
        offer(lanes.reshape(rows, strip.shape[-1]), start, scores, columns)

    rank(first, 0)
    while stop < n and rows:
        start, stop = stop, end_of_strip(stop, max(PRODUCTS_AT_ONCE // rows, 1))
        rank(products(start, stop), start)
    sort_heaps(scores, columns)
    shape = (*first.shape[:-1], k)
    return scores.astype(first.dtype, copy=False).reshape(shape), columns.reshape(shape)
