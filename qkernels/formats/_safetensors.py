"""The safetensors layout: the length of a JSON table of contents, that table, and the tensors' bytes with no gaps.

The `safetensors` package writes only tensors that are all in memory at once, and cannot give NumPy 8-bit floats.
"""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qkernels.formats._blocks import Source, Stored

_TABLE_LENGTH = struct.Struct("<Q")
_MOST_TABLE_BYTES = 100_000_000  # the format's own limit
_ALIGNMENT = 8
_METADATA = "__metadata__"

_NUMPY_TYPES = {
    "BOOL": "bool",
    "I8": "int8",
    "U8": "uint8",
    "I16": "int16",
    "U16": "uint16",
    "I32": "int32",
    "U32": "uint32",
    "I64": "int64",
    "U64": "uint64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_ML_TYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_TYPE_CODES = {name: code for code, name in (_NUMPY_TYPES | _ML_TYPES).items()}


def type_code(dtype: np.dtype[Any]) -> str:
    if dtype.name not in _TYPE_CODES:
        raise TypeError(f"an array has dtype {dtype}; it must be one of {', '.join(_TYPE_CODES)}")
    return _TYPE_CODES[dtype.name]


def _dtype(code: str) -> np.dtype[Any]:
    if code in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[code])
    if code not in _ML_TYPES:
        raise ValueError(f"a tensor has the unknown type {code!r}")
    import ml_dtypes  # an optional package

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_TYPES[code]))
    return dtype


def _byte_count(tensor: Source) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


class Writer:
    """Writes each tensor in blocks, in any order, and the table last, so that its metadata can hold checksums.

    The first `metadata` only reserves room. The final one must be no longer.
    """

    def __init__(self, file: BinaryIO, tensors: Mapping[str, Source], metadata: Mapping[str, str]) -> None:
        self._file = file
        self._table: dict[str, Any] = {}
        end = 0
        # Gaps are forbidden, so only putting the widest types first keeps every tensor aligned.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            start = end
            end = start + _byte_count(tensor)
            self._table[name] = {"dtype": type_code(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
        length = len(self._encode_table(metadata))
        self._table_bytes = length + -length % _ALIGNMENT
        if self._table_bytes > _MOST_TABLE_BYTES:
            raise ValueError(f"the names and headers take {length} bytes; safetensors allows {_MOST_TABLE_BYTES}")

    def _encode_table(self, metadata: Mapping[str, str]) -> bytes:
        # Escaping to ASCII would let through names that are not valid Unicode, which other readers refuse.
        return json.dumps({_METADATA: metadata} | self._table, ensure_ascii=False, separators=(",", ":")).encode()

    def write(self, name: str, blocks: Iterable[memoryview]) -> None:
        start, end = self._table[name]["data_offsets"]
        self._file.seek(_TABLE_LENGTH.size + self._table_bytes + start)
        written = sum(self._file.write(block) for block in blocks)
        if written != end - start:
            raise RuntimeError(f"the blocks of {name!r} hold {written} bytes, but its shape needs {end - start}")

    def finish(self, metadata: Mapping[str, str]) -> None:
        table = self._encode_table(metadata)
        if len(table) > self._table_bytes:
            raise RuntimeError("the metadata outgrew the room that was reserved for it")
        self._file.seek(0)
        self._file.write(_TABLE_LENGTH.pack(self._table_bytes))
        self._file.write(table.ljust(self._table_bytes))


def is_list_of_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(count) is int and count >= 0 for count in value)


def _read_elements(file: BinaryIO, offset: int, dtype: np.dtype[Any], start: int, stop: int) -> NDArray[Any]:
    file.seek(offset + start * dtype.itemsize)
    length = (stop - start) * dtype.itemsize
    data = np.empty(length, np.uint8)
    if file.readinto(data) != length:  # type: ignore[attr-defined]  # BinaryIO omits it
        raise ValueError("it was truncated while it was being read")
    return data.view(dtype)


def _read_table(file: BinaryIO, file_bytes: int) -> dict[str, Any]:
    if file_bytes < _TABLE_LENGTH.size:
        raise ValueError("it is too short to be a safetensors file")
    (length,) = _TABLE_LENGTH.unpack(file.read(_TABLE_LENGTH.size))
    if length > min(_MOST_TABLE_BYTES, file_bytes - _TABLE_LENGTH.size):
        raise ValueError("it is truncated, or is not a safetensors file")
    try:
        table = json.loads(file.read(length).decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its table of contents is not JSON ({error})") from None
    if not isinstance(table, dict):
        raise ValueError("its table of contents is not a JSON object")
    return table


def _locate(file: BinaryIO, data_start: int, name: str, description: Any) -> tuple[Stored, tuple[int, int]]:
    """A tensor, and the span of its bytes."""
    match description:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(end)]} if is_list_of_counts(shape):
            dtype = _dtype(code)
            tensor = Stored(dtype, tuple(shape), partial(_read_elements, file, data_start + start, dtype))
            if end - start == _byte_count(tensor):
                return tensor, (start, end)
    raise ValueError(f"the description of the tensor {name!r} is inconsistent")


def read(file: BinaryIO) -> tuple[dict[str, str], dict[str, Stored]]:
    """The metadata and the tensors, which can be read while `file` is open. Anything malformed is a ValueError."""
    file_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    table = _read_table(file, file_bytes)
    data_start = file.tell()
    metadata = table.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not a JSON object of strings")

    located = {name: _locate(file, data_start, name, description) for name, description in table.items()}
    covered = 0
    for start, end in sorted(span for _, span in located.values()):
        if start != covered:
            raise ValueError("its tensors overlap, or have gaps between them")
        covered = end
    if data_start + covered != file_bytes:
        raise ValueError(f"it has {file_bytes} bytes, but its table of contents describes {data_start + covered}")
    return metadata, {name: tensor for name, (tensor, _) in located.items()}
