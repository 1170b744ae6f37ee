"""What packed weights hold, and the way back from it to arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from qkernels.core._interop import Array
from qkernels.ops._convert import reorder
from qkernels.weights._code_types import CodeType
from qkernels.weights._fields import Factored, FactorKind
from qkernels.weights._sheets import SHEET, Sheets

# Work that needs copies goes in blocks of codes, which are small beside the weights, yet worth a call each.
BLOCKS_PER_ARRAY = 32
SMALLEST_BLOCK = 1 << 14
LARGEST_BLOCK = 1 << 18  # so many stay cached between two steps

ALL_COLUMNS = slice(None)
_REALS = ("scale", "offset")


def column_blocks(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Ranges of columns, counted through all the matrices. Each is whole matrices, or whole sheets of one."""
    *batch, k, n = shape
    if not math.prod(shape):
        return
    end = math.prod(batch) * n
    codes = min(max(end * k // BLOCKS_PER_ARRAY, SMALLEST_BLOCK), LARGEST_BLOCK)
    wanted = max(codes // k // SHEET, 1) * SHEET
    run = n * max(wanted // n, 1)
    for first in range(0, end, run):
        for start in range(first, min(first + run, end), wanted):
            yield start, min(start + wanted, first + run, end)


def as_float32(parameter: Array | Factored | None) -> Array | None:
    if isinstance(parameter, Factored):
        return parameter.product()
    return None if parameter is None else reorder(parameter, out_dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Contents:
    shape: tuple[int, ...]
    code_type: CodeType
    group_size: int | None
    sheets: Sheets
    field_shapes: dict[str, tuple[int, ...]]  # as they were given, before broadcasting
    field_kinds: dict[str, str]
    lowest_zero_point: int
    codebook: Array | None

    def part(self, index: int) -> Self:
        """A view of one index along the first batch axis."""
        axes = len(self.shape) - 1
        shapes = {name: shape[-axes:] for name, shape in self.field_shapes.items()}
        return replace(self, shape=self.shape[1:], sheets=self.sheets.part(index), field_shapes=shapes)

    def field(self, name: str, columns: slice = ALL_COLUMNS) -> Array:
        """The stored values, without the axes along which they were broadcast."""
        values = self.sheets.read_field(name, columns)
        shape = self.field_shapes[name]
        if not values.ndim:
            return values
        return values[(0,) * (values.ndim - len(shape)) + tuple(slice(length) for length in shape)]

    def real_parameter(self, name: str, columns: slice = ALL_COLUMNS) -> Array | Factored | None:
        """The "scale" or the "offset", as it is stored."""
        if name not in self.field_shapes:
            return None
        factors = f"{name}_factors"
        if factors not in self.field_shapes:
            return self.field(name, columns)
        kind = cast("FactorKind", self.field_kinds[factors])
        return Factored(self.field(name, columns), self.field(factors, columns), kind)

    def zero_point(self, columns: slice = ALL_COLUMNS) -> Array:
        zeros = self.field("zero_point", columns) if "zero_point" in self.field_shapes else np.zeros((), np.uint8)
        zeros += self.lowest_zero_point % 256  # bytes wrap around, which gives the two's complement
        return zeros.view(self.code_type.integer_dtype)

    def group_index(self) -> Array | None:
        order = self.sheets.order
        return None if order is None else (np.argsort(order) // (self.group_size or 1)).astype(np.int32)

    def code_bits(self) -> Array:
        """The codes `(..., K, N)`, as unsigned integers of their size."""
        *batch, k, n = self.shape
        return self.sheets.read_codes(0, math.prod(batch) * n).reshape(*batch, n, k).swapaxes(-1, -2)

    def parameters(self, columns: slice = ALL_COLUMNS) -> dict[str, Any]:
        """As `assemble_weights` takes them."""
        return {
            "code_type": self.code_type.name,
            "group_size": self.group_size,
            "scale": self.real_parameter("scale", columns),
            "zero_point": self.zero_point(columns),
            "offset": self.real_parameter("offset", columns),
            "codebook": self.codebook,
            "group_index": self.group_index(),
        }

    def key(self) -> tuple[Any, ...]:
        """What equal weights have in common, as far as it is quick to see."""
        codebook = None if self.codebook is None else self.codebook.tobytes()
        return self.shape, self.code_type.name, self.group_size, codebook, *map(self.field_shapes.__contains__, _REALS)

    def format_key(self) -> tuple[Any, ...]:
        """Weights that agree in this give results of the same shapes and dtypes, and are refused alike."""
        has_groups = any(
            len(shape) > 1 and shape[-2] > 1 for name, shape in self.field_shapes.items() if "scale" in name
        )
        return *self.key(), has_groups, self.sheets.order is None

    def has_same_values(self, other: Self) -> bool:
        """For contents with the same key."""
        if not np.array_equal(self.sheets.order, other.sheets.order):  # type: ignore[arg-type]
            return False
        if self.sheets.layout() == other.sheets.layout() and np.array_equal(self.sheets.memory, other.sheets.memory):
            return True
        pairs = [(as_float32(self.real_parameter(name)), as_float32(other.real_parameter(name))) for name in _REALS]
        pairs.append((self.zero_point(), other.zero_point()))
        return all(np.all(a == b) for a, b in pairs) and np.array_equal(self.code_bits(), other.code_bits())
