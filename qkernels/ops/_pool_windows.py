"""Reduces the windows of an image. Along each axis, the results whose windows lose the same taps to the padding make a
stretch. One stretch of each axis makes a region, whose windows are a plain view of the image."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.ops._elementwise import binary
from qkernels.ops._rows import reduce

MOST_CHAINED_TAPS = 32  # Up to this, a chain over the taps is faster, because it can stay in narrow lanes.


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


def _stretches(axis: Axis) -> Iterator[_Stretch]:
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
        yield _Stretch(slice(result, result + count), max(last_tap - first_tap + 1, 0), pixels)
        result += count


def has_empty_windows(axis: Axis) -> bool:
    return any(not stretch.taps for stretch in _stretches(axis))


def cells_inside(axis: Axis) -> Array:
    cells = np.empty(axis.results, np.intp)
    for stretch in _stretches(axis):
        cells[stretch.results] = stretch.taps
    return cells


def _shifted(stretch: _Stretch, axis: Axis) -> list[slice]:
    pixels = stretch.pixels
    shifts = range(0, stretch.taps * axis.dilation, axis.dilation)
    return [slice(pixels.start + shift, pixels.stop + shift, pixels.step) for shift in shifts]


def _chain_taps(
    step: Any, x: Array, axes: list[Axis], region: tuple[_Stretch, ...], zero_point: Any, out: Array
) -> None:
    first, *others = (x[:, *pixels] for pixels in itertools.product(*map(_shifted, region, axes, strict=True)))
    steps = [(step, tap) for tap in others[1:]]
    if zero_point is not None:
        steps.append(("sub", np.asarray(zero_point, np.int32) * (len(others) + 1)))
    binary(step, first, others[0], post_ops=steps, out=out)


def _reduce_taps(
    op: Any, x: Array, axes: list[Axis], region: tuple[_Stretch, ...], zero_point: Any, out: Array
) -> None:
    corner = x[:, *(stretch.pixels for stretch in region)]
    tap_strides = [axis.dilation * stride for axis, stride in zip(axes, x.strides[1:], strict=False)]
    shape = (*(stretch.taps for stretch in region), *corner.shape)
    windows = as_strided(corner.view(f"V{x.itemsize}"), shape, (*tap_strides, *corner.strides)).view(x.dtype)
    zeros = 0 if zero_point is None else np.array(zero_point, ndmin=2)  # a 1-D parameter would look for its axis
    reduce(op, windows, tuple(range(len(axes))), x_zero_point=zeros, out=out)


def _reduce_regions(op: str, x: Array, axes: list[Axis], zero_point: Any, out: Array) -> None:
    can_chain = op == "max" or x.itemsize <= 2 or x.dtype.kind == "f"  # a chain of wide integers could saturate early
    for region in itertools.product(*map(_stretches, axes)):
        taps = math.prod(stretch.taps for stretch in region)
        results = out[:, *(stretch.results for stretch in region)]
        if not taps:
            results[...] = 0
        elif can_chain and 1 < taps <= MOST_CHAINED_TAPS:
            _chain_taps("max" if op == "max" else "add", x, axes, region, zero_point, results)
        else:
            _reduce_taps("max" if op == "max" else "sum", x, axes, region, zero_point, results)


@composite
def reduce_windows(op: Literal["max", "sum", "mean"], x: Array, axes: list[Axis], zero_point: Any, out: Array) -> None:
    """For a mean, this gives the sums."""
    if op != "max":
        return _reduce_regions(op, x, axes, zero_point, out)
    # A maximum can be taken one axis at a time, which reads fewer cells, and mostly in long rows.
    for i, axis in enumerate(axes):
        shape = (*x.shape[: i + 1], axis.results, *x.shape[i + 2 :])
        reduced = out if i == len(axes) - 1 else np.empty(shape, out.dtype)
        _reduce_regions(op, x.swapaxes(1, i + 1), [axis], None, reduced.swapaxes(1, i + 1))
        x = reduced
