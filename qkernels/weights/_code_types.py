"""The types that the codes of weights can have."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qkernels.core._interop import Array, distinct_values, named_dtype

# The kernels take float4 codes as indices into these values.
_FLOAT4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
FLOAT4_VALUES = np.concatenate([_FLOAT4_MAGNITUDES, -_FLOAT4_MAGNITUDES])


@dataclass(frozen=True)
class CodeType:
    name: str
    bits: int
    is_signed: bool = False
    infinity: int | None = None  # for a float type, the first magnitude that is not finite, as bits

    @property
    def is_float(self) -> bool:
        return self.infinity is not None

    @property
    def stored_bits(self) -> int:
        """Seven bits would take longer to decode than eight take to read."""
        return 8 if self.bits == 7 else self.bits

    @property
    def bias(self) -> int:
        """What makes integer codes unsigned."""
        return self.is_signed << (self.bits - 1)

    @property
    def integer_dtype(self) -> np.dtype[Any]:
        """That of its zero points."""
        return np.dtype(np.int8 if self.is_signed else np.uint8)

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self.name) if self.is_float else self.integer_dtype

    def check_range(self, values: Array, name: str) -> tuple[int, int]:
        """Returns the lowest and the highest of the integers."""
        values = distinct_values(values)
        low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
        lowest = -self.bias
        highest = lowest + (1 << self.bits) - 1
        if low < lowest or high > highest:
            outlier = low if low < lowest else high
            raise ValueError(f"{name} holds {outlier}; it must fit {self.name}, {lowest} to {highest}")
        return low, high


def integer_type(bits: int, is_signed: bool) -> CodeType:
    return CodeType(f"int{bits}" if is_signed else f"uint{bits}", bits, is_signed)


_ALL = [
    *(integer_type(bits, is_signed) for bits in range(2, 9) for is_signed in (False, True)),
    CodeType("float16", 16, infinity=0x7C00),
    CodeType("bfloat16", 16, infinity=0x7F80),
    CodeType("float8_e4m3fn", 8, infinity=0x7F),
    CodeType("float8_e5m2", 8, infinity=0x7C),
    CodeType("float4_e2m1fn", 4, infinity=0x8),  # all of its codes are finite
]
CODE_TYPES = {code_type.name: code_type for code_type in _ALL}
