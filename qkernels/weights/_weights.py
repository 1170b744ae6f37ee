"""PackedWeights, and the ways back from them to arrays."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from qkernels.core._interop import to_array
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary
from qkernels.weights import _packing as packing
from qkernels.weights._packing import Array
from qkernels.weights._panels import PANEL, Panels


class ColumnError(ValueError, IndexError):
    """Like our other refusals, and like NumPy's."""


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]  # as it was given
    packed: Array

    @classmethod
    def pack(cls, values: Array, batch: tuple[int, ...], dtype: Any) -> Self:
        groups, n = (1, 1, *values.shape)[-2:]
        if math.prod(values.shape[:-2]) != 1:
            values = np.broadcast_to(values, (*batch, groups, n))
        matrices = values.reshape(math.prod(values.shape[:-2]), groups, n)
        return cls(values.shape, packing.pack_parameter(matrices, dtype))

    def read(self) -> Array:
        return packing.read_parameter(self.packed, (1, *self.shape)[-1]).reshape(self.shape)

    def blocks(self) -> Iterator[Array]:
        """The values in C order, some rows at a time."""
        n = (1, *self.shape)[-1]
        batches, panels, groups, _ = self.packed.shape
        for matrices, rows in packing.blocks((batches, groups), panels * PANEL):
            yield packing.read_parameter(self.packed[matrices, :, rows], n)

    def columns(self, index: Array) -> Array:
        """The values (..., groups, len(index)) of some columns."""
        if (1, *self.shape)[-1] == 1:
            return np.atleast_2d(self.read())
        taken = np.moveaxis(self.packed[:, index // PANEL, :, index % PANEL], 0, -1)
        return taken.reshape(*self.shape[:-2], *taken.shape[1:])


class PackedWeights:
    """Quantized weights `(..., K, N)` in the layout that `matmul` reads.

    `pack_weights` and `quantize_weights` make them. They are immutable, own their memory, and pickle.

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
    _scale: Parameter | None
    _zero: Parameter | None  # unsigned, like the codes; None if all are `_zero_bias`
    _zero_bias: int
    _offset: Parameter | None
    _order: Array | None  # for each packed k, the caller's
    _panels: Panels
    __rmatmul__: Callable[[Any], Any]  # which the module of matmul supplies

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

    def _arrays(self) -> list[Any]:
        return [self._codes, self._order, *(p.packed if p else None for p in (self._scale, self._zero, self._offset))]

    def _lanes(self) -> Array:
        return packing.lanes_of(self._codes, self._shape[:-2], self._bits)

    def _read_columns(self, lanes: Array) -> Array:
        """The codes (..., columns, K), with K in packed order."""
        return packing.read_lanes(lanes, self._shape[-2], self._bits, self._signed)

    def _all_codes(self) -> Array:
        codes = self._read_columns(self._lanes())
        return codes.reshape(*self._shape[:-2], codes.shape[-3] * PANEL, self._shape[-2])[..., : self._shape[-1], :]

    def _column_blocks(self) -> Iterator[Array]:
        """The codes `(matrices, columns, K)` of some columns at a time, in order."""
        k = self._shape[-2]
        lanes = packing.lanes_of(self._codes, (len(self._codes),), self._bits)
        packed_rows = None if self._order is None else np.argsort(self._order)
        for block, matrices, columns in packing.column_blocks(lanes, self._shape):
            codes = self._read_columns(block).reshape(matrices, -1, k)[:, :columns]
            yield codes if packed_rows is None else codes.take(packed_rows, -1)

    def _group_index(self) -> Array:
        assert self._order is not None
        return (np.argsort(self._order) // (self._group_size or 1)).astype(np.int32)

    def _in_callers_order(self, columns: Array) -> Array:
        return columns if self._order is None else columns.take(np.argsort(self._order), -1)

    def _zero_point(self, stored: Array | int) -> Array:
        lowest = self._zero_bias - packing.code_bias(self._bits, self._signed)
        # Bytes wrap around, which gives the two's complement of a signed zero point without a wider copy.
        unbiased = np.asarray(np.add(stored, lowest % 256, dtype=np.uint8))
        return unbiased.view(np.int8 if self._signed else np.uint8)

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
            parts["group_index"] = self._group_index()
        return parts

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # Without this, NumPy would wrap the object in a 0-d array, and fail later in some obscure way.
        raise TypeError("PackedWeights are not an array; dequantize() gives their values, and unpack() their codes")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedWeights):
            return NotImplemented
        same_arrays = (np.array_equal(a, b) for a, b in zip(self._arrays(), other._arrays(), strict=True))
        return self._key() == other._key() and all(same_arrays)

    def _key(self) -> tuple[Any, ...]:
        return self._shape, self._code_type, self._group_size, self._zero_bias

    def __hash__(self) -> int:
        return hash(self._key())

    def __copy__(self, memo: object = None) -> Self:
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        named = {"scale": self._scale, "zero_point": self._zero, "offset": self._offset}
        parameters = "".join(f", {name}{list(p.shape)}" for name, p in named.items() if p)
        codes = f"{self._code_type}{list(self._shape)}"
        return f"<PackedWeights {codes}, group_size={self._group_size}{parameters}, {self.nbytes} bytes>"
