"""matmul_top_k: multiplies by a strip of columns at a time, and keeps the products that could be among the best."""

import math
from typing import Any, Literal

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import Array, to_array, to_codes
from qkernels.core._runtime import composite
from qkernels.ops._elementwise import binary
from qkernels.ops._matmul import matmul
from qkernels.weights._weights import PackedWeights

PRODUCTS_AT_ONCE = 1 << 20
# Strips start on whole sheets. None is so narrow that matmul would take another way, which could change the bits.
NARROWEST_STRIP = 512


class _Best:
    """The candidates of each row. They are sorted and cut back to `k` once there are many."""

    def __init__(self, rows: int, k: int) -> None:
        self.k = k
        self.rows = rows
        self.bar = np.full((rows, 1), np.nan, np.float32)  # a later column must beat this; NaN lets all pass
        self.found: list[tuple[Array, Array, Array]] = []  # rows, scores and columns
        self.count = 0

    def offer(self, scores: Array, first_column: int) -> None:
        passes = binary("le", scores, self.bar, post_ops=[("eq", 0)])
        if np.count_nonzero(passes) > 4 * self.k * self.rows:
            strips_kth = -np.partition(-scores.astype(np.float64), self.k - 1)[:, self.k - 1, None]
            passes &= ~(scores < strips_kth)
        rows, columns = np.divmod(np.flatnonzero(passes), scores.shape[1])
        self.found.append((rows, scores[rows, columns], columns + first_column))
        self.count += len(rows)
        if self.count > 2 * self.k * self.rows:
            self.settle()

    def settle(self) -> tuple[Array, Array]:
        rows, scores, columns = (np.concatenate(part) for part in zip(*self.found, strict=True))
        order = np.lexsort((-scores.astype(np.float64), rows))  # it is stable, and puts NaN last
        kept = order[np.searchsorted(rows[order], np.arange(self.rows))[:, None] + np.arange(self.k)]
        self.bar = scores[kept[:, -1:]]
        self.found = [(rows[kept].ravel(), scores[kept].ravel(), columns[kept].ravel())]
        self.count = kept.size
        return scores[kept], columns[kept]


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
    best = _Best(math.prod(first.shape[:-1]), k)
    best.offer(first.reshape(best.rows, stop), 0)
    while stop < n and best.rows:
        # Each strip is at most as wide as all before it, so it brings about `k` candidates.
        start, stop = stop, end_of_strip(stop, min(stop, max(PRODUCTS_AT_ONCE // best.rows, k)))
        best.offer(products(start, stop).reshape(best.rows, -1), start)
    scores, columns = best.settle()
    return scores.reshape(*first.shape[:-1], k), columns.reshape(*first.shape[:-1], k)
