"""Turns `x @ dequantize(codes, ...)` into a product with the codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qkernels.core._interop import PART_BYTES, SMALL_FLOATS, Array
from qkernels.ops._blocks import Blocks
from qkernels.weights._pack_weights import pack_weights
from qkernels.weights._weights import PackedWeights


def _along_axes(parameter: Any, shape: tuple[int, ...], axis: int | None, is_grouped: bool) -> Any:
    """The parameter as a scalar, or with as many axes as the codes."""
    if not np.ndim(parameter):
        return parameter
    parameter = np.asarray(parameter) if isinstance(parameter, list | tuple) else parameter
    if parameter.ndim > 1 or parameter.size == 1:
        return parameter.reshape((1,) * (len(shape) - parameter.ndim) + parameter.shape)
    own_axis = axis if axis is not None else -1 if is_grouped else shape.index(parameter.size)
    return parameter.reshape([-1 if other == own_axis % len(shape) else 1 for other in range(len(shape))])


@dataclass(frozen=True)
class Quantized:
    """Each part is traced or constant."""

    codes: Any
    scale: Any
    zero_point: Any
    sides: tuple[int, ...] | None  # of the blocks that share parameters

    @classmethod
    def of(cls, named: dict[str, Any]) -> Self | None:
        """From the arguments of `dequantize`, which has accepted them. None if no product can read such codes."""
        codes, axis, group_size = named["q"], named.get("axis"), named.get("group_size")
        has_floats = codes.dtype.name in SMALL_FLOATS and codes.dtype.name != "float8_e8m0fnu"
        if codes.ndim < 2 or not (has_floats or codes.dtype.name in ("int8", "uint8", *PART_BYTES)):
            return None
        scale = _along_axes(named["scale"], codes.shape, axis, bool(group_size))
        zero_point = _along_axes(0 if has_floats else named.get("zero_point", 0), codes.shape, axis, bool(group_size))
        if isinstance(group_size, tuple | list):
            return cls(codes, scale, zero_point, Blocks.of(codes.shape, group_size, None).sides)
        group_axis = (-1 if axis is None else axis) % codes.ndim
        sides = group_size and tuple(group_size if other == group_axis else 1 for other in range(codes.ndim))
        return cls(codes, scale, zero_point, sides)

    def transpose(self, order: Sequence[int]) -> Self:
        codes, scale, zero_point = (
            part.transpose(list(order)) if np.ndim(part) else part for part in (self.codes, self.scale, self.zero_point)
        )
        sides = self.sides and tuple(self.sides[axis] for axis in order)
        return replace(self, codes=codes, scale=scale, zero_point=zero_point, sides=sides)

    @property
    def only_scales_columns(self) -> bool:
        """Then the codes need no packing, and the scales can follow the product."""
        has_zero_point = type(self.zero_point) is not int or self.zero_point != 0
        varies_along_k = np.ndim(self.scale) > 0 and self.scale.shape[-2] > 1
        return self.codes.dtype.name in ("int8", "uint8") and not (has_zero_point or varies_along_k or self.sides)


def pack_quantized(codes: Array, scale: Any, zero_point: Any, sides: tuple[int, ...] | None) -> PackedWeights:
    """Packed weights have groups only along K, so the parameters of blocks are repeated along the other axes."""
    k_axis = codes.ndim - 2
    parameters = [np.asarray(scale), np.asarray(zero_point)]
    has_rows = any(part.ndim and part.shape[k_axis] == codes.shape[k_axis] > 1 for part in parameters)
    for axis, side in enumerate(sides or ()):
        for i, part in enumerate(parameters):
            is_grouped = part.ndim and part.shape[axis] not in (1, codes.shape[axis])
            if is_grouped and (axis != k_axis or has_rows):
                parameters[i] = part.take(np.arange(codes.shape[axis]) // side, axis)
    bits = int(codes.dtype.name[-1]) if codes.dtype.name in PART_BYTES else 8
    group_size = 1 if has_rows else sides[k_axis] if sides and sides[k_axis] > 1 else None
    return pack_weights(codes, *parameters, bits=bits, group_size=group_size)
