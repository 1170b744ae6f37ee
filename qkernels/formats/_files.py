"""save and load."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from qkernels.core._interop import Array, to_array
from qkernels.core._runtime import composite
from qkernels.formats._blocks import Source, Stored
from qkernels.formats._container import Entry, read_entries, write_entries
from qkernels.formats._record import from_entry, to_entry
from qkernels.formats._replace import regular_file_status, replacing
from qkernels.formats._safetensors import type_code
from qkernels.weights._filters import PackedFilters
from qkernels.weights._weights import PackedWeights

type Saved = PackedWeights | PackedFilters | Array

_ARRAY_HEADER = {"type": "array"}


def _entry_of(name: Any, value: Any) -> Entry[Source]:
    if not isinstance(name, str) or not isinstance(value, PackedWeights | PackedFilters | np.ndarray):
        raise TypeError(f"weights has {name!r}: {type(value).__name__}; it must map strings to PackedWeights or arrays")
    if not isinstance(value, np.ndarray):
        return to_entry(value)
    try:
        type_code(value.dtype)
    except TypeError as error:
        raise TypeError(f"in {name!r}, {error}") from None
    return Entry(_ARRAY_HEADER, {"values": Stored.of(to_array(value, name))})


def _value_of(version: int, entry: Entry[Stored]) -> Saved:
    if entry.header == _ARRAY_HEADER and list(entry.arrays) == ["values"]:
        return entry.arrays["values"].whole()
    return from_entry(version, entry)


@composite
def save(path: str | os.PathLike[str], weights: Mapping[str, Saved]) -> None:
    """Write named weights and arrays to a safetensors file, with checksums. The file appears whole or not at all.

    A path that names a read-only file, or anything but a regular file, is an OSError.

    >>> qk.save("layers.safetensors", {"up": qk.quantize_weights(np.ones((64, 8)), bits=4)})
    """

    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a dict from names to PackedWeights")
    entries = {name: _entry_of(name, value) for name, value in weights.items()}
    with replacing(os.fsdecode(path)) as file:
        write_entries(file, entries)


@composite
def load(path: str | os.PathLike[str]) -> dict[str, Saved]:
    """Read the weights and arrays that `save` wrote. A damaged, truncated or newer file is a ValueError.

    >>> qk.save("layers.safetensors", {"up": qk.quantize_weights(np.ones((64, 8)))})
    >>> qk.load("layers.safetensors")["up"].shape
    (64, 8)
    """

    path = os.fsdecode(path)
    regular_file_status(path)
    loaded = {}
    try:
        with open(path, "rb") as file:
            for version, name, entry in read_entries(file):
                try:
                    loaded[name] = _value_of(version, entry)
                except ValueError as error:
                    raise ValueError(f"in {name!r}, {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return loaded
