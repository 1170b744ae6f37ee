"""Builds PackedWeights from their parameters and a source of codes. Every way of making weights ends here."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qkernels.core._interop import Array, to_array
from qkernels.weights._code_types import CODE_TYPES, FLOAT4_VALUES, CodeType, integer_type
from qkernels.weights._contents import Contents, column_blocks
from qkernels.weights._fields import (
    Factored,
    Field,
    Grid,
    finite_floats,
    integer_zero_points,
    real_fields,
    zero_point_field,
)
from qkernels.weights._sheets import CODEBOOK_ENTRIES, Sheets
from qkernels.weights._weights import PackedWeights

__all__ = ["Factored", "assemble_weights"]

# Gives the codes `(stop - start, K)` of the columns from `start` to `stop`, which count through all the matrices.
type CodeReader = Callable[[int, int], Array]


def checked_codebook(given: Any) -> Array:
    values = to_array(given, "codebook")
    if values.ndim != 1 or not 1 <= len(values) <= CODEBOOK_ENTRIES:
        raise ValueError(f"codebook has shape {values.shape}; it must have 1 to {CODEBOOK_ENTRIES} values in one axis")
    return np.broadcast_to(finite_floats(values, "codebook"), values.shape).astype(np.float32)


def _order_by_group(group_index: Any, k: int, group_size: int | None) -> Array | None:
    index = to_array(group_index, "group_index")
    in_order = np.arange(k) // (group_size or max(k, 1))
    if index.dtype.kind not in "iu" or index.shape != (k,) or not np.array_equal(np.sort(index), in_order):
        raise ValueError(
            f"group_index has dtype {index.dtype} and shape {index.shape}; it must be {k} integers "
            f"that put group_size={group_size} rows in each group but the last"
        )
    return None if np.array_equal(index, in_order) else np.argsort(index, kind="stable").astype(np.int32)


def _code_blocks(codes: Array | CodeReader, shape: tuple[int, ...]) -> Iterator[tuple[int, int, Array]]:
    """Each block's first matrix, its first column, and its codes `(matrices, K, columns)`."""
    *batch, k, n = shape
    if isinstance(codes, np.ndarray):
        yield 0, 0, codes.reshape(math.prod(batch), k, n)
        return
    for start, stop in column_blocks(shape):
        block = codes(start, stop).reshape(-1, min(stop - start, n), k)
        yield *divmod(start, n), block.swapaxes(1, 2)


def _check_finite(codes: Array, code_type: CodeType) -> None:
    assert code_type.infinity is not None
    sign_bit = 1 << code_type.bits - 1
    bits = codes.view(f"u{codes.itemsize}")
    highest_positive = int(codes.view(f"i{codes.itemsize}").max())
    if highest_positive >= code_type.infinity or int(bits.max()) >= sign_bit | code_type.infinity:
        raise ValueError("codes holds NaN or inf; weights must be finite")


def assemble_weights(
    shape: tuple[int, ...],
    read_codes: Array | CodeReader,
    *,
    code_type: str,
    group_size: int | None = None,
    scale: Any = None,
    zero_point: Any = 0,
    offset: Any = None,
    codebook: Any = None,
    group_index: Any = None,
) -> PackedWeights:
    """Checks and packs the parameters, of which `scale` and `offset` may be Factored.

    The codes must fit their type. They are an array of `shape`, or come from a reader, a block at a time.
    """
    kind = CODE_TYPES[code_type]
    k = shape[-2]
    # Weights that cannot fit in memory are refused before any long work. Untouched pages cost nothing.
    np.empty(math.prod(shape) * kind.bits // 8, np.uint8)
    grid = Grid(shape, group_size)
    zeros = grid.check(integer_zero_points(zero_point), "zero_point")
    low, high = integer_type(8, kind.is_signed).check_range(zeros, "zero_point")
    if (low or high) and (kind.is_float or codebook is not None):
        raise ValueError(f"zero_point holds {low or high}; with float codes or a codebook it must be 0")
    if codebook is not None and (kind.is_float or kind.is_signed or 1 << kind.bits > CODEBOOK_ENTRIES):
        raise ValueError(f"codes of {kind.name} cannot index a codebook; they must be unsigned, of at most 4 bits")
    fields: dict[str, Field] = real_fields(scale, "scale", grid) | real_fields(offset, "offset", grid)
    if low != high:
        fields["zero_point"] = zero_point_field(zeros, low)
    entries = None if codebook is None else checked_codebook(codebook)
    sheets = Sheets.allocate(
        shape,
        kind,
        min(group_size or k, k) or 1,
        fields,
        zero_bias=low + kind.bias,
        near_zeros=low + kind.bias >= 0 and high + kind.bias < 1 << kind.stored_bits,
        codebook=FLOAT4_VALUES if kind.name == "float4_e2m1fn" else entries,
        order=None if group_index is None else _order_by_group(group_index, k, group_size),
    )
    for first_matrix, first_column, codes in _code_blocks(read_codes, shape) if math.prod(shape) else ():
        if kind.is_float and kind.bits >= 8:
            _check_finite(codes, kind)
        sheets.write_codes(first_matrix, first_column, codes)
    field_shapes = {name: field.values.shape for name, field in fields.items()}
    field_kinds = {name: field.kind for name, field in fields.items()}
    return PackedWeights._holding(Contents(shape, kind, group_size, sheets, field_shapes, field_kinds, low, entries))
