"""pack_weights: the checks on what goes into PackedWeights."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import distinct_values, to_array, to_codes
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary
from qkernels.weights import _packing as packing
from qkernels.weights._packing import Array
from qkernels.weights._panels import PANEL, Panels
from qkernels.weights._weights import PackedWeights, Parameter

MOST_AXES = 32
_ONES = np.ones((1, 1, 1, PANEL), np.float32)
_TINY_FLOATS = ("float8_", "float6_", "float4_")  # how the names of ml_dtypes' types begin

# Fills lanes that have one batch axis. Its second argument has the caller's row for each packed row, or is None.
type CodeWriter = Callable[[Array, Array | None], None]


def check_bits_and_groups(bits: Any, group_size: Any) -> tuple[int, int | None]:
    if checked_index(bits, "bits", -sys.maxsize, sys.maxsize) not in (4, 8):
        raise ValueError(f"bits is {bits}; it must be 4 or 8")
    return int(bits), None if group_size is None else checked_index(group_size, "group_size", 1, sys.maxsize)


def _converted(values: Array, dtype: Any) -> Array:
    return np.broadcast_to(distinct_values(values).astype(dtype), values.shape)


def _check_range(values: Array, name: str, bits: int, signed: bool) -> tuple[int, int]:
    lowest = -packing.code_bias(bits, signed)
    values = distinct_values(values)
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    if low < lowest or high >= lowest + (1 << bits):
        kind = f"{'int' if signed else 'uint'}{bits}"
        raise ValueError(
            f"{name} holds {low if low < lowest else high}; it must fit {kind}, {lowest} to {lowest + (1 << bits) - 1}"
        )
    return low, high


def _widen_nibbles(array: Array) -> Array:
    is_nibbles = array.dtype.name in ("int4", "uint4")
    return _converted(array, array.dtype.name.replace("4", "8")) if is_nibbles else array


def widen_tiny_floats(array: Array) -> Array:
    """The kernels do not read floats of 8 bits or fewer, but float32 holds each of their values."""
    return _converted(array, np.float32) if array.dtype.name.startswith(_TINY_FLOATS) else array


def _checked_zero_point(given: Any) -> Array:
    zeros = _widen_nibbles(to_array(given, "zero_point"))
    if zeros.dtype.kind not in "iub":
        raise TypeError(f"zero_point has dtype {zeros.dtype}; it must hold integers (a float shift is an `offset`)")
    return zeros


def _checked_codes(given: Any, bits: int, zero_point: Array) -> Array:
    unsigned_first = distinct_values(zero_point).max(initial=0) > 127 or (
        bits == 4 and isinstance(given, list | tuple) and to_array(given, "codes").max(initial=0) > 7
    )
    codes = _widen_nibbles(to_codes(given, "codes", ("uint8", "int8") if unsigned_first else ("int8", "uint8")))
    if codes.dtype not in (np.int8, np.uint8):
        raise TypeError(f"codes has dtype {codes.dtype}; it must be int8, uint8, int4 or uint4")
    if not 2 <= codes.ndim <= MOST_AXES:
        raise ValueError(f"codes has shape {codes.shape}; it must be (..., K, N), with at most {MOST_AXES} axes")
    if bits == 4:
        _check_range(codes, "codes", bits, codes.dtype == np.int8)
    return codes


def _check_shape(values: Array, name: str, shape: tuple[int, ...], group_size: int | None) -> Array:
    *batch, k, n = shape
    full = (*batch, -(-k // group_size) if group_size else 1, n)
    if values.size == 1:
        return values.reshape(())
    if values.ndim > len(full) or any(
        have not in (1, want) for have, want in zip(values.shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {values.shape}; for codes of shape {shape} and group_size={group_size} "
            f"it must be a scalar, {(n,)} or {full}"
        )
    return values if math.prod(shape) else np.zeros((), values.dtype)  # no weight needs them


def _real_parameter(given: Any, name: str, shape: tuple[int, ...], group_size: int | None) -> Array:
    """The values in a type that the kernels read, and without a copy if they already were."""
    values = widen_tiny_floats(_check_shape(to_array(given, name), name, shape, group_size))
    for block in _float32_blocks(values, name):
        if not (finite := np.isfinite(block)).all():
            raise ValueError(f"{name} holds a value that is {block[~finite][0]} in float32; it must be finite")
    return values


def _float32_blocks(values: Array, name: str) -> Iterator[Array]:
    distinct = np.atleast_1d(distinct_values(values))
    # Blocks that follow the order in memory need no transposing.
    distinct = distinct.transpose(np.argsort(np.abs(distinct.strides))[::-1].tolist())
    for index in packing.blocks(distinct.shape):
        try:
            yield reorder(distinct[index], out_dtype=np.float32)
        except TypeError:
            raise TypeError(
                f"{name} has dtype {values.dtype}; it must be an integer type, or a float type of at most 64 bits"
            ) from None


def _pack_scales(scales: Array, batch: tuple[int, ...]) -> Parameter:
    """Scales from weight files are float16, and keeping them so saves bandwidth."""
    fits_float16 = all(
        np.all(binary("eq", reorder(block, out_dtype=np.float16), block)) for block in _float32_blocks(scales, "scale")
    )
    return Parameter.pack(scales, batch, np.float16 if fits_float16 else np.float32)


def _pack_zero_points(zeros: Array, lowest: int, signed: bool, batch: tuple[int, ...]) -> Parameter:
    """Each is held as its distance from the lowest. Subtracting in place, in bytes that wrap around, saves a copy."""
    parameter = Parameter.pack(zeros, batch, np.int8 if signed else np.uint8)
    distances = parameter.packed.view(np.uint8)
    distances -= lowest % 256
    n = parameter.shape[-1]
    if n > 1 and n % PANEL:
        distances[:, -1, :, n % PANEL :] = 0  # the columns that pad the last panel
    return Parameter(parameter.shape, distances)


def _order_by_group(group_index: Any, k: int, group_size: int | None) -> Array | None:
    index, in_order = to_array(group_index, "group_index"), np.arange(k) // (group_size or max(k, 1))
    if index.dtype.kind not in "iu" or index.shape != (k,) or not np.array_equal(np.sort(index), in_order):
        raise ValueError(
            f"group_index has dtype {index.dtype} and shape {index.shape}; it must be {k} integers "
            f"that put group_size={group_size} rows in each group but the last"
        )
    return None if np.array_equal(index, in_order) else np.argsort(index, kind="stable").astype(np.int32)


@composite
def pack_weights(
    codes: Any,
    scale: Any = None,
    zero_point: Any = 0,
    *,
    bits: int = 8,
    group_size: int | None = None,
    offset: Any = None,
    group_index: Any = None,
) -> PackedWeights:
    """Pack int8 or uint8 `codes` of shape `(..., K, N)`, which stand for `(codes - zero_point) * scale + offset`.

    Each parameter is a scalar, `(N,)`, or `(..., groups, N)` with a group per `group_size` rows. If the rows of a
    group are not adjacent, `group_index` gives each row's group.

    >>> qk.pack_weights(np.zeros((64, 32), np.int8), np.ones((2, 32)), bits=4, group_size=32)
    <PackedWeights int4[64, 32], group_size=32, scale[2, 32], 1152 bytes>
    """
    bits, group_size = check_bits_and_groups(bits, group_size)
    zeros = _checked_zero_point(zero_point)
    codes = _checked_codes(codes, bits, zeros)

    def write_codes(lanes: Array, order: Array | None) -> None:
        in_packed_order = codes if order is None else reorder(codes).take(order, -2)
        packing.write_codes(in_packed_order, lanes.reshape(*codes.shape[:-2], *lanes.shape[1:]), bits)

    return assemble_weights(
        codes.shape,
        write_codes,
        bits=bits,
        signed=codes.dtype == np.int8,
        group_size=group_size,
        scale=scale,
        zero_point=zeros,
        offset=offset,
        group_index=group_index,
    )


def assemble_weights(
    shape: tuple[int, ...],
    write_codes: CodeWriter,
    *,
    bits: int,
    signed: bool,
    group_size: int | None,
    scale: Any = None,
    zero_point: Any = 0,
    offset: Any = None,
    group_index: Any = None,
) -> PackedWeights:
    """Checks and packs the parameters. The codes come from `write_codes`, so they need not be in memory whole."""
    # Allocating comes first, so that weights which cannot fit in memory are refused before any long work.
    packed = packing.allocate_codes(shape, bits)
    batch = shape[:-2]
    zeros = _check_shape(_checked_zero_point(zero_point), "zero_point", shape, group_size)
    low, high = _check_range(zeros, "zero_point", 8, signed)
    scales = None
    if scale is not None:
        scales = _pack_scales(_real_parameter(scale, "scale", shape, group_size), batch)
    offsets = None
    if offset is not None:
        offsets = Parameter.pack(_real_parameter(offset, "offset", shape, group_size), batch, np.float32)
    order = None if group_index is None else _order_by_group(group_index, shape[-2], group_size)

    stored_zeros = None if low == high else _pack_zero_points(zeros, low, signed, batch)
    zero_bias = low + packing.code_bias(bits, signed)
    if packed.size:
        write_codes(packing.lanes_of(packed, (len(packed),), bits), order)
    ungrouped = scales is not None and scales.packed.shape[2] == 1
    panels = Panels(
        shape,
        bits,
        min(group_size or shape[-2], shape[-2]) or 1,
        packed,
        scales.packed if scales else _ONES,
        stored_zeros.packed if stored_zeros else None,
        offsets.packed if offsets else None,
        zero_bias,
        zero_bias >= 0 and zero_bias + high - low < 1 << bits,
        np.atleast_2d(scales.read()) if scales and ungrouped else None,
        order,
    )
    weights = object.__new__(PackedWeights)
    fields = {
        "_shape": shape,
        "_bits": bits,
        "_group_size": group_size,
        "_signed": signed,
        "_codes": packed,
        "_scale": scales,
    }
    fields |= {"_zero": stored_zeros, "_zero_bias": zero_bias, "_offset": offsets, "_order": order, "_panels": panels}
    for name, value in fields.items():
        object.__setattr__(weights, name, value)
    return weights
