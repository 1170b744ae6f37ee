"""Taking weights apart and joining them: experts, ranges of columns, and merged projections."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.weights._assemble import assemble_weights
from qkernels.weights._contents import Contents, as_float32
from qkernels.weights._fields import Factored
from qkernels.weights._sheets import ColumnError
from qkernels.weights._weights import PackedWeights

type Part = tuple[Contents, range]  # some columns of some weights


def _join_arrays(arrays: Sequence[Array], widths: Sequence[int]) -> Array:
    if not any(array.ndim or array != arrays[0] for array in arrays):
        return arrays[0]
    leading = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
    return np.concatenate([np.broadcast_to(a, (*leading, width)) for a, width in zip(arrays, widths, strict=True)], -1)


def _levels(parameter: Any) -> object:
    """Parameters that agree in this can be joined level by level."""
    return isinstance(parameter, Factored) and (parameter.kind, np.shape(parameter.outer)[-2:-1])


def _join_parameter(values: Sequence[Any], widths: Sequence[int]) -> Any:
    if values[0] is None:
        return None
    if _levels(values[0]) and all(_levels(value) == _levels(values[0]) for value in values):
        outer = _join_arrays([value.outer for value in values], widths)
        return Factored(outer, _join_arrays([value.factors for value in values], widths), values[0].kind)
    return _join_arrays([np.asarray(as_float32(value)) for value in values], widths)


def _join(parts: Sequence[Part]) -> PackedWeights:
    """The parts have the same format."""
    parts = [part for part in parts if part[1]] or parts[:1]
    widths = [len(columns) for _, columns in parts]
    starts = [0, *itertools.accumulate(widths)]
    n = starts[-1]

    def read_codes(start: int, stop: int) -> Array:
        blocks = []
        for matrix in range(start // n, math.ceil(stop / n)):
            for (contents, columns), first in zip(parts, starts, strict=False):
                skipped = matrix * n + first
                if wanted := columns[max(start - skipped, 0) : max(stop - skipped, 0)]:
                    before = matrix * contents.shape[-1]
                    blocks.append(contents.sheets.read_codes(before + wanted.start, before + wanted.stop))
        return np.concatenate(blocks)

    each = [contents.parameters(slice(columns.start, columns.stop)) for contents, columns in parts]
    joined = {name: _join_parameter([one[name] for one in each], widths) for name in ("scale", "offset")}
    joined["zero_point"] = _join_arrays([one["zero_point"] for one in each], widths)
    return assemble_weights((*parts[0][0].shape[:-1], n), read_codes, **each[0] | joined)


@composite
def _slice_columns(contents: Contents, columns: slice) -> PackedWeights:
    wanted = range(contents.shape[-1])[columns]
    if wanted.step != 1:
        raise ColumnError(f"the columns have a step of {wanted.step}; it must be 1")
    return _join([(contents, wanted)])


def index_weights(w: PackedWeights, index: Any) -> PackedWeights:
    contents = w._contents
    indices = list(index) if isinstance(index, tuple) else [index]
    while indices and hasattr(indices[0], "__index__") and not isinstance(indices[0], bool):
        position = operator.index(indices.pop(0))
        if len(contents.shape) == 2:
            raise ColumnError(
                f"weights of shape {w.shape} have no batch axis left to index; take(columns) gives columns"
            )
        if not -contents.shape[0] <= position < contents.shape[0]:
            raise ColumnError(f"index {position} is out of range for a batch axis of length {contents.shape[0]}")
        contents = contents.part(position)
    match indices:
        case []:
            return PackedWeights._holding(contents)
        case [*others, slice() as columns] if _are_other_axes(others, len(contents.shape) - 1):
            return _slice_columns(contents, columns)
    raise ColumnError(f"the index is {index!r:.200}; weights take w[i] along a batch axis, and w[..., start:stop]")


def _are_other_axes(indices: list[Any], count: int) -> bool:
    """Whether the indices take all of `count` axes."""
    are_whole = all(index is ... or (isinstance(index, slice) and index == slice(None)) for index in indices)
    return are_whole and (len(indices) == count or (... in indices and len(indices) <= count + 1))


def _format_of(contents: Contents) -> dict[str, Any]:
    order = contents.sheets.order
    return {
        "shape but for N": contents.shape[:-1],
        "type of codes": contents.code_type.name,
        "group_size": contents.group_size,
        "codebook": None if contents.codebook is None else contents.codebook.tolist(),
        "having a scale": "scale" in contents.field_shapes,
        "having an offset": "offset" in contents.field_shapes,
        "group_index": None if order is None else order.tolist(),
    }


@composite
def concatenate(weights: Iterable[PackedWeights]) -> PackedWeights:
    """Join weights that have the same K and format along N, so that one product replaces several.

    >>> gate, up = qk.quantize_weights(np.ones((64, 8))), qk.quantize_weights(np.ones((64, 24)))
    >>> qk.concatenate([gate, up]).shape
    (64, 32)
    """
    if isinstance(weights, PackedWeights) or not isinstance(weights, Iterable):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a list of PackedWeights")
    listed = list(weights)
    if not listed:
        raise ValueError("weights is empty; it must hold at least one PackedWeights")
    for position, w in enumerate(listed):
        if not isinstance(w, PackedWeights):
            raise TypeError(f"weights[{position}] is a {type(w).__name__}; it must be PackedWeights")
        wanted = _format_of(listed[0]._contents)
        for name, value in _format_of(w._contents).items():
            if value != wanted[name]:
                raise ValueError(
                    f"weights[{position}] differs from weights[0] in {name}: {value!s:.80} against {wanted[name]!s:.80}"
                )
    return _join([(w._contents, range(w.shape[-1])) for w in listed])
