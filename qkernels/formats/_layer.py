"""The tensors of one quantized layer of a checkpoint, and what the readers of all methods share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qkernels.core._interop import Array, named_dtype
from qkernels.formats._bits import unpack_rows
from qkernels.formats._blocks import Stored
from qkernels.weights._weights import PackedWeights

type Config = Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    prefix: str  # of its tensors' names
    unclaimed: dict[str, Stored]  # of the whole checkpoint

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self.unclaimed

    def dtype_of(self, suffix: str) -> np.dtype[Any]:
        return self.unclaimed[self.prefix + suffix].dtype

    def take(self, suffix: str, ndim: int | None = None) -> Array:
        if not self.has(suffix):
            raise ValueError(f"the tensor {self.prefix + suffix!r} is missing")
        values = self.unclaimed.pop(self.prefix + suffix).whole()
        if not values.size:
            raise ValueError(f"{suffix} has shape {values.shape}; it must not be empty")
        if ndim is not None and values.ndim != ndim:
            raise ValueError(f"{suffix} has shape {values.shape}; it must have {ndim} axes")
        return values

    def take_if_there(self, suffix: str) -> Array | None:
        """An empty tensor counts as absent."""
        if self.has(suffix) and 0 in self.unclaimed[self.prefix + suffix].shape:
            del self.unclaimed[self.prefix + suffix]
        return self.take(suffix) if self.has(suffix) else None


@dataclass(frozen=True)
class Method:
    """A layer is quantized if a tensor's name ends in one of the `markers`, each with how its float weight's does."""

    markers: Mapping[str, str]
    read: Callable[[Layer], PackedWeights]


def require(config: Config, key: str, *supported: Any) -> Any:
    """The first supported value is also the default."""
    value = config.get(key, supported[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ValueError(f"its {key} is {value!r}; it must be one of {', '.join(map(repr, supported))}")
    return value


def positive(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r:.100}; it must be a positive integer")
    return value


def group_size_of(k: int, groups: int, declared: Any) -> int:
    """A configuration may give some layers other groups than the rest. Their shapes tell, unless the last is short."""
    if type(declared) is int and declared > 0 and math.ceil(k / declared) == groups:
        return declared
    if k % groups:
        raise ValueError(f"it has {groups} scales for {k} inputs, which does not fit the group_size {declared!r}")
    return k // groups


def spread_over_columns(scale: Array, n: int, block_rows: Any) -> Array:
    """From a scale for each block of the float weight `(..., N, K)` to one for each group and column."""
    by_block = scale.mT
    if by_block.shape[-1] in (1, n):
        return by_block
    return by_block.take(np.arange(n) // group_size_of(n, by_block.shape[-1], block_rows), -1)


def float4_codes(packed: Array) -> Array:
    """From bytes `(..., N, K / 2)`, with the earlier code in the low half, to codes `(..., K, N)`."""
    if packed.dtype != np.uint8:
        raise ValueError(f"its packed float4 codes have dtype {packed.dtype}; they must be uint8")
    codes = unpack_rows(packed.reshape(-1, packed.shape[-1]), 4, 2 * packed.shape[-1])
    return codes.reshape(*packed.shape[:-1], -1).view(named_dtype("float4_e2m1fn")).mT


def as_powers(scale: Array) -> Array:
    """MX formats store their scales' exponents as plain bytes."""
    return scale.view(named_dtype("float8_e8m0fnu")) if scale.dtype == np.uint8 else scale
