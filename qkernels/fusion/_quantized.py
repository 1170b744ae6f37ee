"""Turns `x @ dequantize(codes, ...)` into a product with the codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qkernels.core._interop import Array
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
    group_axis: int | None
    group_size: int | None

    @classmethod
    def of(cls, named: dict[str, Any]) -> Self | None:
        """From the arguments of `dequantize`, which has accepted them. None if no product can read such codes."""
        codes, axis, group_size = named["q"], named.get("axis"), named.get("group_size")
        if codes.ndim < 2 or codes.dtype.name not in ("int8", "uint8", "int4", "uint4"):
            return None
        scale = _along_axes(named["scale"], codes.shape, axis, bool(group_size))
        zero_point = _along_axes(named.get("zero_point", 0), codes.shape, axis, bool(group_size))
        group_axis = group_size and (-1 if axis is None else axis) % codes.ndim
        return cls(codes, scale, zero_point, group_axis, group_size)

    def transpose(self, order: Sequence[int]) -> Self:
        codes, scale, zero_point = (
            part.transpose(list(order)) if np.ndim(part) else part for part in (self.codes, self.scale, self.zero_point)
        )
        group_axis = None if self.group_axis is None else list(order).index(self.group_axis)
        return replace(self, codes=codes, scale=scale, zero_point=zero_point, group_axis=group_axis)

    @property
    def only_scales_columns(self) -> bool:
        """Then the codes need no packing, and the scales can follow the product."""
        has_zero_point = type(self.zero_point) is not int or self.zero_point != 0
        varies_along_k = np.ndim(self.scale) > 0 and self.scale.shape[-2] > 1
        return self.codes.dtype.name in ("int8", "uint8") and not (has_zero_point or varies_along_k or self.group_size)


def pack_quantized(codes: Array, scale: Any, zero_point: Any, group_axis: Any, group_size: int | None) -> PackedWeights:
    k_axis = codes.ndim - 2
    parameters = [np.asarray(scale), np.asarray(zero_point)]
    has_rows = any(part.ndim and part.shape[k_axis] == codes.shape[k_axis] > 1 for part in parameters)
    keeps_groups = group_axis == k_axis and not has_rows
    for i, part in enumerate(parameters):
        if group_size and not keeps_groups and part.ndim and part.shape[group_axis] not in (1, codes.shape[group_axis]):
            parameters[i] = part.take(np.arange(codes.shape[group_axis]) // group_size, group_axis)
    bits = 4 if codes.dtype.name.endswith("4") else 8
    return pack_weights(
        codes, *parameters, bits=bits, group_size=group_size if keeps_groups else 1 if has_rows else None
    )
