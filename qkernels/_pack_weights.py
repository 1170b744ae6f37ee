"""pack_weights: the checks on what goes into PackedWeights."""

import math
import sys
from typing import Any

import numpy as np

from qkernels import _packing as packing
from qkernels._arrays import checked_index
from qkernels._convert import reorder
from qkernels._elementwise import binary
from qkernels._interop import to_array, to_codes
from qkernels._packing import Array
from qkernels._panels import PANEL, Panels
from qkernels._runtime import composite
from qkernels._weights import PackedWeights, Parameter

MOST_AXES = 32
_ONES = np.ones((1, 1, 1, PANEL), np.float32)


def check_bits_and_groups(bits: Any, group_size: Any) -> tuple[int, int | None]:
    if checked_index(bits, "bits", -sys.maxsize, sys.maxsize) not in (4, 8):
        raise ValueError(f"bits is {bits}; it must be 4 or 8")
    return int(bits), None if group_size is None else checked_index(group_size, "group_size", 1, sys.maxsize)


def _check_range(values: Array, name: str, bits: int, signed: bool) -> tuple[int, int]:
    lowest = -packing.code_bias(bits, signed)
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    if low < lowest or high >= lowest + (1 << bits):
        kind = f"{'int' if signed else 'uint'}{bits}"
        raise ValueError(
            f"{name} holds {low if low < lowest else high}; it must fit {kind}, {lowest} to {lowest + (1 << bits) - 1}"
        )
    return low, high


def _widen_nibbles(array: Array) -> Array:
    return array.astype(array.dtype.name.replace("4", "8")) if array.dtype.name in ("int4", "uint4") else array


def _checked_codes(given: Any, bits: int, zero_point: Array) -> Array:
    unsigned_first = zero_point.max(initial=0) > 127 or (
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
    array = _check_shape(to_array(given, name), name, shape, group_size)
    try:
        values = np.asarray(reorder(array, out_dtype=np.float32))
    except TypeError:
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold real numbers") from None
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"{name} holds a value that is {values[~finite][0]} in float32; it must be finite")
    return values


def smallest_exact(scale: Array) -> Array:
    """Scales from weight files are float16, and reading them so saves bandwidth."""
    half = np.asarray(reorder(scale, out_dtype=np.float16))
    return half if np.all(binary("eq", half, scale)) else scale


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
    zeros = _widen_nibbles(to_array(zero_point, "zero_point"))
    if zeros.dtype.kind not in "iub":
        raise TypeError(f"zero_point has dtype {zeros.dtype}; it must hold integers (a float shift is an `offset`)")
    codes = _checked_codes(codes, bits, zeros)
    shape, batch, signed = codes.shape, codes.shape[:-2], codes.dtype == np.int8
    zeros = _check_shape(zeros, "zero_point", shape, group_size)
    low, high = _check_range(zeros, "zero_point", 8, signed)
    scales = (
        None
        if scale is None
        else Parameter.pack(smallest_exact(_real_parameter(scale, "scale", shape, group_size)), batch)
    )
    offsets = None if offset is None else Parameter.pack(_real_parameter(offset, "offset", shape, group_size), batch)
    order = None if group_index is None else _order_by_group(group_index, shape[-2], group_size)

    stored_zeros = None if low == high else Parameter.pack(binary("sub", zeros, low, out_dtype=np.uint8), batch)
    zero_bias = low + packing.code_bias(bits, signed)
    packed = packing.pack_codes(codes if order is None else reorder(codes).take(order, -2), bits)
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
