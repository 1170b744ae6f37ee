"""Reduces the windows of an image. Along each axis, the results whose windows lose the same taps to the padding make a
stretch. One stretch of each axis makes a region, whose windows are a plain view of the image."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.ops._elementwise import binary
from qkernels.ops._rows import reduce

MOST_CHAINED_TAPS = 32  # Up to this, a chain over the taps is faster, because it can stay in narrow lanes.
MOST_KEPT_STRETCHES = 16
MOST_SMALL_TERMS = 1 << 14  # So many 16-bit integers, less their zero point, add up within int32.


class Axis(NamedTuple):
    length: int
    results: int
    taps: int
    stride: int
    dilation: int
    before: int


class _Stretch(NamedTuple):
    results: slice
    taps: int
    pixels: slice  # that the first of those taps reads
    pixels_by_tap: list[slice]  # unless there are too many to chain


def _find_stretches(axis: Axis) -> Iterator[_Stretch]:
    result = 0
    while result < axis.results:
        origin = result * axis.stride - axis.before
        first_tap = max(0, -(origin // axis.dilation))
        last_tap = min(axis.taps - 1, (axis.length - 1 - origin) // axis.dilation)
        is_whole = last_tap - first_tap + 1 == axis.taps
        room = axis.length - 1 - origin - last_tap * axis.dilation
        count = min(room // axis.stride + 1, axis.results - result) if is_whole else 1
        start = origin + first_tap * axis.dilation
        pixels = slice(start, start + (count - 1) * axis.stride + 1, axis.stride)
        taps = max(last_tap - first_tap + 1, 0)
        shifts = range(0, taps * axis.dilation, axis.dilation) if taps <= MOST_CHAINED_TAPS else ()
        by_tap = [slice(pixels.start + shift, pixels.stop + shift, pixels.step) for shift in shifts]
        yield _Stretch(slice(result, result + count), taps, pixels, by_tap)
        result += count


@lru_cache(maxsize=64)
def _few_stretches(axis: Axis) -> list[_Stretch] | None:
    """None if there are too many to keep."""
    found = list(itertools.islice(_find_stretches(axis), MOST_KEPT_STRETCHES + 1))
    return found if len(found) <= MOST_KEPT_STRETCHES else None


def _stretches(axis: Axis) -> Iterable[_Stretch]:
    return _few_stretches(axis) or _find_stretches(axis)


def has_empty_windows(axis: Axis) -> bool:
    return any(not stretch.taps for stretch in _stretches(axis))


def cells_inside(axis: Axis) -> Array:
    """For each window, or just one number if that is the same for all."""
    stretches = list(_stretches(axis))
    if len(stretches) == 1:
        return np.array([stretches[0].taps], np.float32)
    cells = np.empty(axis.results, np.float32)
    for stretch in stretches:
        cells[stretch.results] = stretch.taps
    return cells


def _chain_taps(step: Any, taps: list[Array], zero_point: Any, out: Array) -> None:
    steps = [(step, tap) for tap in taps[2:]]
    if zero_point is not None:
        steps.append(("sub", zero_point * len(taps)))
    binary(step, taps[0], taps[1], post_ops=steps, out=out)


def _reduce_taps(
    op: Any, x: Array, axes: list[Axis], region: tuple[_Stretch, ...], zero_point: Any, out: Array
) -> None:
    corner = x[:, *(stretch.pixels for stretch in region)]
    tap_strides = [axis.dilation * stride for axis, stride in zip(axes, x.strides[1:], strict=False)]
    shape = (*(stretch.taps for stretch in region), *corner.shape)
    windows = as_strided(corner.view(f"V{x.itemsize}"), shape, (*tap_strides, *corner.strides)).view(x.dtype)
    zeros = 0 if zero_point is None else np.array(zero_point, ndmin=2)  # a 1-D parameter would look for its axis
    reduce(op, windows, tuple(range(len(axes))), x_zero_point=zeros, out=out)


def _reduce_regions(op: str, x: Array, axes: list[Axis], zero_point: Any, out: Array, *, can_chain: bool) -> None:
    for region in itertools.product(*map(_stretches, axes)):
        taps = math.prod([stretch.taps for stretch in region])
        results = out[:, *[stretch.results for stretch in region]]
        if not taps:
            results[...] = 0
        elif can_chain and 1 < taps <= MOST_CHAINED_TAPS:
            views = [x[:, *pixels] for pixels in itertools.product(*[stretch.pixels_by_tap for stretch in region])]
            _chain_taps("max" if op == "max" else "add", views, zero_point, results)
        else:
            _reduce_taps("max" if op == "max" else "sum", x, axes, region, zero_point, results)


@composite
def reduce_windows(op: Literal["max", "sum", "mean"], x: Array, axes: list[Axis], zero_point: Any, out: Array) -> None:
    """For a mean, this gives the sums."""
    if zero_point is not None and type(zero_point) is not int:
        zero_point = np.asarray(zero_point, np.int32)
    has_floats = out.dtype == np.float32
    cannot_saturate = x.itemsize <= 2 and math.prod([axis.taps for axis in axes]) <= MOST_SMALL_TERMS
    if op != "max" and (has_floats or not cannot_saturate):
        return _reduce_regions(op, x, axes, zero_point, out, can_chain=has_floats)
    # Where the order is of no account, one axis at a time reads fewer cells, and mostly in long rows.
    for i, axis in enumerate(axes):
        shape = (*x.shape[: i + 1], axis.results, *x.shape[i + 2 :])
        reduced = out if i == len(axes) - 1 else np.empty(shape, out.dtype)
        _reduce_regions(op, x.swapaxes(1, i + 1), [axis], zero_point, reduced.swapaxes(1, i + 1), can_chain=True)
        x = reduced
        zero_point = None
