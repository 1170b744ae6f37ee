"""PackedWeights, and the checks on what goes into them."""

import math
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from qkernels import _packing as packing
from qkernels._arrays import checked_index
from qkernels._convert import reorder
from qkernels._elementwise import binary
from qkernels._interop import to_array, to_codes
from qkernels._packing import Array
from qkernels._panels import PANEL, Panels
from qkernels._runtime import composite

MOST_AXES = 32
_ONES = np.ones((1, 1, 1, PANEL), np.float32)


class ColumnError(ValueError, IndexError):
    """Like our other refusals, and like NumPy's."""


@dataclass(frozen=True)
class _Parameter:
    shape: tuple[int, ...]  # as it was given
    packed: Array

    @classmethod
    def pack(cls, values: Array, batch: tuple[int, ...]) -> "_Parameter":
        groups, n = (1, 1, *values.shape)[-2:]
        if math.prod(values.shape[:-2]) != 1:
            values = np.broadcast_to(values, (*batch, groups, n))
        return cls(values.shape, packing.pack_parameter(values.reshape(math.prod(values.shape[:-2]), groups, n)))

    def read(self) -> Array:
        return packing.read_parameter(self.packed, (1, *self.shape)[-1]).reshape(self.shape)

    def columns(self, index: Array) -> Array:
        """The values (..., groups, len(index)) of some columns."""
        if (1, *self.shape)[-1] == 1:
            return np.atleast_2d(self.read())
        taken = np.moveaxis(self.packed[:, index // PANEL, :, index % PANEL], 0, -1)
        return taken.reshape(*self.shape[:-2], *taken.shape[1:])


class PackedWeights:
    """Quantized weights `(..., K, N)` in the layout that `matmul` reads. `pack_weights` and `quantize_weights` make them.

    They are immutable, own their memory, work under every back end and thread, and pickle.

    >>> w = qk.pack_weights(np.int8([[1, -2], [3, 4]]), [0.5, 2.0])
    >>> np.float32([1, 1]) @ w
    array([2., 4.], dtype=float32)
    """

    __slots__ = (
        "_bits",
        "_codes",
        "_group_size",
        "_offset",
        "_order",
        "_panels",
        "_scale",
        "_shape",
        "_signed",
        "_zero",
        "_zero_bias",
    )
    __array_ufunc__ = None  # makes `ndarray @ w` come to __rmatmul__

    _shape: tuple[int, ...]
    _bits: int
    _group_size: int | None
    _signed: bool
    _codes: Array
    _scale: _Parameter | None
    _zero: _Parameter | None  # unsigned, like the codes; None if all are `_zero_bias`
    _zero_bias: int
    _offset: _Parameter | None
    _order: Array | None  # for each packed k, the caller's
    _panels: Panels

    def __init__(self) -> None:
        raise TypeError("PackedWeights come from pack_weights, quantize_weights, load or an importer")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("PackedWeights are immutable")

    __delattr__ = __setattr__

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def group_size(self) -> int | None:
        return self._group_size

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays() if array is not None)

    @property
    def _code_type(self) -> str:
        return f"{'int' if self._signed else 'uint'}{self._bits}"

    def _arrays(self) -> list[Array | None]:
        return [self._codes, self._order, *(p.packed if p else None for p in (self._scale, self._zero, self._offset))]

    def _lanes(self) -> Array:
        return packing.lanes_of(self._codes, self._shape[:-2], self._bits)

    def _read_columns(self, lanes: Array) -> Array:
        """The codes (..., columns, K), with K in packed order."""
        return packing.read_lanes(lanes, self._shape[-2], self._bits, self._signed)

    def _all_codes(self) -> Array:
        codes = self._read_columns(self._lanes())
        return codes.reshape(*self._shape[:-2], codes.shape[-3] * PANEL, self._shape[-2])[..., : self._shape[-1], :]

    def _in_callers_order(self, columns: Array) -> Array:
        return columns if self._order is None else columns.take(np.argsort(self._order), -1)

    def _zero_point(self, stored: Array | int) -> Array:
        unbiased = np.add(stored, self._zero_bias - packing.code_bias(self._bits, self._signed), dtype=np.int16)
        return np.asarray(unbiased.astype(np.int8 if self._signed else np.uint8))

    def _dequantize(self, codes: Array, index: Array, out: Array) -> None:
        """From the codes of the columns `index` to their weights; both are (..., K, len(index))."""
        scale = self._scale.columns(index) if self._scale else np.ones((1, 1), np.float32)
        zero = np.atleast_2d(self._zero_point(self._zero.columns(index) if self._zero else 0))
        parameters = [scale, zero, *([self._offset.columns(index)] if self._offset else [])]
        k = self._shape[-2]
        for rows, groups, length in packing.pieces(k, min(self._group_size or k, k) or 1):
            scale, zero, *offset = (p[..., groups if p.shape[-2] > 1 else slice(None), None, :] for p in parameters)
            part, result = (packing.split(x[..., rows, :], -2, length) for x in (codes, out))
            binary("mul", part, scale, a_zero_point=zero, post_ops=[("add", o) for o in offset], out=result)

    @composite
    def dequantize(self) -> Array:
        """The weights as float32 `(..., K, N)`.

        >>> qk.pack_weights(np.uint8([[8, 9]]), 0.5, 8, bits=4).dequantize()
        array([[0. , 0.5]], dtype=float32)
        """
        out = np.empty(self._shape, np.float32)
        self._dequantize(self._all_codes().swapaxes(-1, -2), np.arange(self._shape[-1]), out)
        return out if self._order is None else out.take(np.argsort(self._order), -2)

    @composite
    def take(self, columns: Any) -> Array:
        """The weights of some columns as float32 `(len(columns), K)`: an embedding lookup.

        >>> qk.pack_weights(np.int8([[1, 2], [3, 4]]), 0.5).take([1])
        array([[1., 2.]], dtype=float32)
        """
        given, (*batch, k, n) = to_array(columns, "columns"), self._shape
        if given.dtype.kind not in "iu" and given.size:
            raise TypeError(f"columns has dtype {given.dtype}; it must hold integers")
        if (outside := given[(given < -n) | (given >= n)]).size:
            raise ColumnError(f"columns holds {outside[0]}; it must be from {-n} to {n - 1}")
        index = given.astype(np.intp).ravel() % max(n, 1)
        out = np.empty((*batch, len(index), k), np.float32)
        codes = self._read_columns(self._lanes()[..., index // PANEL, index % PANEL, :, :, :])
        self._dequantize(codes.swapaxes(-1, -2), index, out.swapaxes(-1, -2))
        return self._in_callers_order(out).reshape(*batch, *given.shape, k)

    @composite
    def unpack(self) -> dict[str, Any]:
        """The arguments with which `pack_weights` makes equal weights.

        >>> w = qk.quantize_weights(np.ones((64, 3)), bits=4)
        >>> qk.pack_weights(**w.unpack()) == w
        True
        """
        parts = {
            "codes": self._in_callers_order(self._all_codes()).swapaxes(-1, -2),
            "scale": self._scale and reorder(self._scale.read(), out_dtype=np.float32),
            "zero_point": self._zero_point(self._zero.read() if self._zero else 0)[()],
            "bits": self._bits,
            "group_size": self._group_size,
            "offset": self._offset and reorder(self._offset.read()),
        }
        if self._order is not None:
            parts["group_index"] = (np.argsort(self._order) // (self._group_size or 1)).astype(np.int32)
        return parts

    def __rmatmul__(self, x: Any) -> Any:
        from qkernels._matmul import matmul  # which imports this module

        return matmul(x, self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedWeights):
            return NotImplemented
        same_arrays = (np.array_equal(a, b) for a, b in zip(self._arrays(), other._arrays(), strict=True))
        return self._key() == other._key() and all(same_arrays)

    def _key(self) -> tuple[Any, ...]:
        return self._shape, self._code_type, self._group_size, self._zero_bias

    def __hash__(self) -> int:
        return hash(self._key())

    def __copy__(self, memo: object = None) -> "PackedWeights":
        return self

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        from qkernels.formats import _record  # which imports this module

        return _record.from_record, _record.to_record(self)

    def __repr__(self) -> str:
        named = {"scale": self._scale, "zero_point": self._zero, "offset": self._offset}
        parameters = "".join(f", {name}{list(p.shape)}" for name, p in named.items() if p)
        return f"<PackedWeights {self._code_type}{list(self._shape)}, group_size={self._group_size}{parameters}, {self.nbytes} bytes>"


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
            f"{name} has shape {values.shape}; for codes of shape {shape} and group_size={group_size} it must be a scalar, {(n,)} or {full}"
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
            f"group_index has dtype {index.dtype} and shape {index.shape}; it must be {k} integers that put group_size={group_size} rows in each group but the last"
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
        else _Parameter.pack(smallest_exact(_real_parameter(scale, "scale", shape, group_size)), batch)
    )
    offsets = None if offset is None else _Parameter.pack(_real_parameter(offset, "offset", shape, group_size), batch)
    order = None if group_index is None else _order_by_group(group_index, shape[-2], group_size)

    stored_zeros = None if low == high else _Parameter.pack(binary("sub", zeros, low, out_dtype=np.uint8), batch)
    zero_bias = low + packing.code_bias(bits, signed)
    packed = packing.pack_codes(codes if order is None else codes.take(order, -2), bits)
    ungrouped = scales is not None and scales.packed.shape[2] == 1
    panels = Panels(
        shape,
        bits,
        min(group_size or shape[-2], shape[-2]) or 1,
        packed,
        scales.packed if scales else _ONES,
        stored_zeros and stored_zeros.packed,
        offsets and offsets.packed,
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
