"""Checks the scales, zero points and offsets of weights, and chooses how each is stored: as one or two fields."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from qkernels.core._interop import PART_BYTES, SMALL_FLOATS, Array, distinct_values, to_array
from qkernels.core._parameters import check_zeros
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary
from qkernels.weights._sheets import MOST_SHARING_GROUPS

type FactorKind = Literal["int8", "power", "e4m3"]

# Scales of these types are held in one byte, as factors of this kind and of this constant.
_BYTE_SCALES: dict[str, tuple[FactorKind, float]] = {"float8_e8m0fnu": ("power", 2.0), "float8_e4m3fn": ("e4m3", 1.0)}


@dataclass(frozen=True)
class Field:
    values: Array  # 0-d if they are constant
    kind: str
    groups: int  # that share a value; 0 if it serves the whole column


@cache
def _factor_values(kind: FactorKind) -> Array:
    """What each byte stands for."""
    byte = np.arange(256)
    if kind == "int8":
        return byte.astype(np.int8).astype(np.float32)
    if kind == "power":
        return np.ldexp(1.0, byte - 128).astype(np.float32)
    exponent = byte >> 3 & 15
    significand = (byte & 7) + 8 * (exponent > 0)
    magnitude = np.where(byte & 127 == 127, np.nan, np.ldexp(significand, np.maximum(exponent, 1) - 10))
    return np.where(byte > 127, -magnitude, magnitude).astype(np.float32)


@dataclass(frozen=True)
class Factored:
    """Scales or offsets on two levels. Each group's one-byte factor multiplies the `outer` value of its block.

    A factor is an int8, a byte e that stands for the "power" 2^(e - 128), or the bits of a float8 "e4m3".
    """

    outer: Any  # a scalar, or (..., blocks, N)
    factors: Array  # (..., groups, N)
    kind: FactorKind = "int8"

    def product(self) -> Array:
        outer = np.atleast_2d(reorder(self.outer, out_dtype=np.float32))
        repeats = self.factors.shape[-2] // outer.shape[-2]
        return binary("mul", outer.repeat(repeats, -2), _factor_values(self.kind)[self.factors.view(np.uint8)])


@dataclass(frozen=True)
class Grid:
    """The groups and columns that a parameter's values belong to."""

    shape: tuple[int, ...]  # of the codes
    group_size: int | None

    @property
    def groups(self) -> int:
        return -(-self.shape[-2] // self.group_size) if self.group_size else 1

    def check(self, values: Array, name: str) -> Array:
        full = (*self.shape[:-2], self.groups, self.shape[-1])
        if values.size == 1:
            return values.reshape(())
        lengths = zip(values.shape[::-1], full[::-1], strict=False)
        if values.ndim > len(full) or any(have not in (1, want) for have, want in lengths):
            raise ValueError(
                f"{name} has shape {values.shape}; for codes of shape {self.shape} and group_size={self.group_size} "
                f"it must be a scalar, {full[-1:]} or {full}"
            )
        return values if math.prod(self.shape) else np.zeros((), values.dtype)  # no weight needs them


def _rows(values: Array) -> int:
    return (1, 1, *values.shape)[-2]


def converted(values: Array, dtype: Any) -> Array:
    return np.broadcast_to(distinct_values(values).astype(dtype), values.shape)


def widen_part_bytes(array: Array) -> Array:
    name = array.dtype.name
    return converted(array, name[:-1] + "8") if name in PART_BYTES else array


def _largest_magnitude(values: Array) -> float:
    if values.dtype == np.float16:  # which NumPy reduces slowly; the bits of magnitudes have the same order
        return float((values.view(np.uint16) & 0x7FFF).max().view(np.float16))
    return float(max(values.max(), -values.min()))


def finite_floats(values: Array, name: str) -> Array:
    """As float16 if they are already, and else as float32."""
    floats = distinct_values(values)
    if floats.dtype not in (np.float16, np.float32):
        try:
            floats = np.asarray(reorder(floats, out_dtype=np.float32))
        except TypeError:
            raise TypeError(
                f"{name} has dtype {values.dtype}; it must be an integer type, or a float type of at most 64 bits"
            ) from None
    if floats.size and not math.isfinite(_largest_magnitude(floats)):
        raise ValueError(
            f"{name} holds a value that is {floats[~np.isfinite(floats)][0]} in float32; it must be finite"
        )
    return floats


def _fits_float16(values: Array) -> bool:
    return bool(np.all(binary("eq", reorder(values, out_dtype=np.float16), values)))


def _real_field(values: Array, name: str, groups: int) -> Field:
    """Values from weight files are float16, and keeping them so saves bandwidth."""
    floats = finite_floats(values, name)
    if floats.dtype == np.float32 and floats.ndim and _fits_float16(floats[..., :1]) and _fits_float16(floats):
        floats = reorder(floats, out_dtype=np.float16)
    return Field(np.broadcast_to(floats, values.shape), floats.dtype.name, groups if _rows(values) > 1 else 0)


def _factored_fields(given: Factored, name: str, grid: Grid) -> dict[str, Field]:
    outer = to_array(given.outer, name)
    factors = grid.check(given.factors, f"{name}_factors")
    if factors.dtype not in (np.int8, np.uint8) or _rows(given.factors) != grid.groups or grid.groups % _rows(outer):
        raise ValueError(f"{name} of shape {outer.shape} does not fit its factors of shape {given.factors.shape}")
    sharing = grid.groups // _rows(outer)
    fits_blocks = _rows(outer) == 1 or (sharing.bit_count() == 1 and sharing <= MOST_SHARING_GROUPS)
    if _rows(factors) == 1 or not fits_blocks:
        return real_fields(given.product(), name, grid)
    field = _real_field(Grid(grid.shape, sharing * (grid.group_size or 1)).check(outer, name), name, sharing)
    largest_factor = float(np.nanmax(np.abs(_factor_values(given.kind))))
    has_nan = given.kind == "e4m3" and (factors & 127).max() == 127
    if has_nan or not _largest_magnitude(field.values) * largest_factor < np.finfo(np.float32).max.item():
        finite_floats(given.product(), name)
    return {name: field, f"{name}_factors": Field(factors, given.kind, 1)}


def real_fields(given: Any, name: str, grid: Grid) -> dict[str, Field]:
    """For "scale" or "offset"."""
    if given is None:
        return {}
    if isinstance(given, Factored):
        return _factored_fields(given, name, grid) if math.prod(grid.shape) else real_fields(0.0, name, grid)
    values = grid.check(to_array(given, name), name)
    if values.dtype.name in _BYTE_SCALES and _rows(values) > 1:
        kind, constant = _BYTE_SCALES[values.dtype.name]
        return _factored_fields(Factored(constant, values.view(np.uint8), kind), name, grid)
    return {name: _real_field(values, name, 1)}


def integer_zero_points(given: Any) -> Array:
    zeros = widen_part_bytes(to_array(given, "zero_point"))
    if zeros.dtype.name in SMALL_FLOATS:
        check_zeros(zeros, "zero_point")
        return np.zeros((), np.uint8)
    if zeros.dtype.kind not in "iub":
        raise TypeError(f"zero_point has dtype {zeros.dtype}; it must hold integers (a float shift is an `offset`)")
    return zeros


def zero_point_field(zeros: Array, lowest: int) -> Field:
    """Each is held as its distance from the lowest. Bytes wrap around, which saves a wider copy."""
    distances = distinct_values(zeros).astype(np.uint8)
    distances -= lowest % 256
    return Field(np.broadcast_to(distances, zeros.shape), "uint8", int(_rows(zeros) > 1))
