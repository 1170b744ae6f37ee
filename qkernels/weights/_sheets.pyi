from typing import Any

from qkernels.core._interop import Array
from qkernels.weights._code_types import CodeType
from qkernels.weights._fields import Field

SHEET: int
MOST_SHARING_GROUPS: int
CODEBOOK_ENTRIES: int

class ColumnError(ValueError, IndexError): ...

class Sheets:
    batch_shape: tuple[int, ...]
    memory: Array
    order: Array | None
    @staticmethod
    def allocate(
        shape: tuple[int, ...],
        code_type: CodeType,
        group_size: int,
        fields: dict[str, Field],
        *,
        zero_bias: int,
        near_zeros: bool,
        codebook: Array | None,
        order: Array | None,
    ) -> Sheets: ...
    def part(self, index: int) -> Sheets: ...
    def columns(self, start: int, stop: int) -> Sheets: ...
    def layout(self) -> object: ...
    def read_field(self, name: str, columns: slice = ...) -> Array: ...
    def write_codes(self, first_matrix: int, first_column: int, codes: Array) -> None: ...
    def read_codes(self, start: int, stop: int) -> Array: ...
    def take(self, columns: Any) -> Array: ...
