"""PackedFilters: the weights of a convolution."""

import sys
from typing import Any, Self

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import Array, to_array, to_codes
from qkernels.core._runtime import composite
from qkernels.weights._code_types import integer_type
from qkernels.weights._fields import finite_floats, integer_zero_points
from qkernels.weights._immutable import Immutable
from qkernels.weights._importance import Levels
from qkernels.weights._quantize_weights import as_float_weights, round_weights
from qkernels.weights._taps import Taps

MOST_SPATIAL_AXES = 3


class PackedFilters(Immutable):
    """Quantized filters `(O, *taps, C // groups)` for `conv`.

    `pack_filters` and `quantize_filters` make them. They are immutable, and they pickle.

    >>> qk.pack_filters(np.ones((8, 3, 3, 2), np.int8), 0.5, groups=4)
    <PackedFilters int8[8, 3, 3, 2], groups=4>
    """

    __slots__ = ("_contents",)

    _contents: Taps

    def __init__(self) -> None:
        raise TypeError("PackedFilters come from pack_filters, quantize_filters or load")

    @classmethod
    def _holding(cls, contents: Taps) -> Self:
        filters = object.__new__(cls)
        object.__setattr__(filters, "_contents", contents)
        return filters

    @property
    def shape(self) -> tuple[int, ...]:
        return self._contents.codes.shape

    @property
    def groups(self) -> int:
        return self._contents.groups

    @property
    def nbytes(self) -> int:
        """This includes the layouts that `conv` has made of them so far."""
        return self._contents.nbytes()

    @composite
    def dequantize(self) -> Array:
        """The filters as float32.

        >>> qk.pack_filters(np.uint8([[[8, 9]]]), 0.5, 8).dequantize()
        array([[[0. , 0.5]]], dtype=float32)
        """
        contents = self._contents
        by_filter = (-1, *[1] * (contents.codes.ndim - 1))
        values: Array = np.subtract(contents.codes, contents.zero_points.reshape(by_filter), dtype=np.float32)
        if contents.scales is not None:
            values *= contents.scales.reshape(by_filter)
        return values

    def unpack(self) -> dict[str, Any]:
        """The arguments with which `pack_filters` makes equal filters.

        >>> w = qk.quantize_filters(np.ones((4, 3, 2)))
        >>> qk.pack_filters(**w.unpack()) == w
        True
        """
        contents = self._contents
        return {
            "codes": contents.codes.copy(),
            "scale": None if contents.scales is None else contents.scales.copy(),
            "zero_point": contents.zero_points.astype(contents.codes.dtype),
            "groups": self.groups,
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedFilters):
            return NotImplemented
        if self._contents.format_key() != other._contents.format_key():
            return False
        return all(map(np.array_equal, self.unpack().values(), other.unpack().values(), strict=True))

    def __hash__(self) -> int:
        return hash(self._contents.format_key())

    def __repr__(self) -> str:
        return f"<PackedFilters {self._contents.codes.dtype}{list(self.shape)}, groups={self.groups}>"


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if not 1 <= len(shape) - 2 <= MOST_SPATIAL_AXES or 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}; it must be (O, *taps, C // groups), with 1 to {MOST_SPATIAL_AXES} axes of taps "
            "and no empty axis"
        )


def _per_filter(values: Array, name: str, count: int) -> Array:
    if values.size != 1 and values.shape != (count,):
        raise ValueError(f"{name} has shape {values.shape}; it must be a scalar, or one per filter: ({count},)")
    return values.reshape(-1)


@composite
def pack_filters(codes: Any, scale: Any = None, zero_point: Any = 0, *, groups: int = 1) -> PackedFilters:
    """Pack int8 or uint8 `codes` of shape `(O, *taps, C // groups)`, which stand for `(codes - zero_point) * scale`.

    Each parameter is a scalar or `(O,)`. PyTorch and ONNX put the channels second, so pass `np.moveaxis(codes, 1, -1)`.

    >>> qk.pack_filters(np.zeros((16, 3, 3, 4), np.int8), np.ones(16)).shape
    (16, 3, 3, 4)
    """
    zeros = integer_zero_points(zero_point)
    is_unsigned = zeros.max(initial=0) > np.iinfo(np.int8).max
    codes = to_codes(codes, "codes", ("uint8", "int8") if is_unsigned else ("int8", "uint8"))
    if codes.dtype not in (np.int8, np.uint8):
        raise TypeError(f"codes has dtype {codes.dtype}; it must be int8 or uint8 (quantize_filters takes floats)")
    _check_shape(codes.shape, "codes")
    count = len(codes)
    groups = checked_index(groups, "groups", 1, sys.maxsize)
    if count % groups:
        raise ValueError(f"groups is {groups}; it must divide the number of filters, {count}")
    zeros = _per_filter(zeros, "zero_point", count)
    integer_type(8, codes.dtype == np.int8).check_range(zeros, "zero_point")
    if scale is not None:
        scale = finite_floats(_per_filter(to_array(scale, "scale"), "scale", count), "scale")
    return PackedFilters._holding(Taps(codes, scale, zeros, groups))


@composite
def quantize_filters(w: Any, *, groups: int = 1) -> PackedFilters:
    """Quantize float filters `(O, *taps, C // groups)` to int8, symmetrically, with a scale for each filter.

    >>> qk.quantize_filters([[[127.0], [-3.0]]]).unpack()["codes"]
    array([[[127],
            [ -3]]], dtype=int8)
    """
    w = as_float_weights(w)
    _check_shape(w.shape, "w")
    codes = np.empty(w.shape, np.int8)
    columns = codes.reshape(len(w), -1).T
    scale, _ = round_weights(w.reshape(len(w), -1).T, columns, Levels(8, False, None), len(columns))
    return pack_filters(codes, scale[0], groups=groups)
