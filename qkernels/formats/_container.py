"""Named entries in a file or a pickle, with their version and checksums. docs/formats.md specifies them.

An entry is a JSON header and named arrays. What they mean is not known here.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qkernels.formats import _safetensors
from qkernels.formats._blocks import Source, Stored
from qkernels.formats._checksum import Checksum

VERSION = 2
_FIRST_WITH_CHECKSUMS = 2

_VERSION_KEY = "qkernels.version"
_ENTRIES_KEY = "qkernels.weights"
_CHECKSUM_KEY = "qkernels.checksum"
_PICKLE_NAME = ""  # a pickled entry has none of its own


@dataclass(frozen=True)
class Entry[ArrayType: Source]:
    header: dict[str, Any]  # without the keys "arrays" and "checksum", which are the container's
    arrays: Mapping[str, ArrayType]  # their names have no dots, so that no two tensors of a file get the same name


def _check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"the format version is {version!r:.200}; it must be a positive integer")
    if version > VERSION:
        raise ValueError(f"the format version is {version}, but this qkernels reads 1 to {VERSION}; upgrade it")


def _begin_checksum(version: int, name: str, entry: Entry[Any]) -> Checksum:
    layouts = [[part, _safetensors.type_code(array.dtype), array.shape] for part, array in entry.arrays.items()]
    return Checksum([version, name, entry.header, layouts])


def _checksum(version: int, name: str, entry: Entry[Stored]) -> str:
    checksum = _begin_checksum(version, name, entry)
    for array in entry.arrays.values():
        checksum.add(array)
    return checksum.text()


def _stored_header(entry: Entry[Any], checksum: str) -> dict[str, Any]:
    return entry.header | {"arrays": list(entry.arrays), "checksum": checksum}


def _listed_arrays(stored_header: Any) -> list[str]:
    match stored_header:
        case {"arrays": list(parts)} if all(isinstance(part, str) for part in parts):
            return parts
    raise ValueError(f"the header {stored_header!r:.200} has no list of arrays")


def _verified(version: int, name: str, stored_header: Any, arrays: Mapping[str, Stored]) -> Entry[Stored]:
    parts = _listed_arrays(stored_header)
    if set(arrays) != set(parts):
        raise ValueError(f"the arrays are not those that the header lists, {parts}")
    header = {key: value for key, value in stored_header.items() if key not in ("arrays", "checksum")}
    entry = Entry(header, {part: arrays[part] for part in parts})
    if version >= _FIRST_WITH_CHECKSUMS:
        expected = stored_header.get("checksum")
        if not isinstance(expected, str) or expected != _checksum(version, name, entry):
            raise ValueError("the checksum does not match, so the header or the data is damaged")
    elif "checksum" in stored_header:
        raise ValueError(f"there is a checksum, which version {version} never had, so the version is damaged")
    return entry


def _list_checksum(version: int, listing: str) -> str | None:
    """No entry's own checksum can show that another entry is missing, or out of order."""
    return Checksum([version, listing]).text() if version >= _FIRST_WITH_CHECKSUMS else None


def _metadata(entries: Mapping[str, Entry[Source]], checksums: Mapping[str, Checksum]) -> dict[str, Any]:
    headers = {name: _stored_header(entry, checksums[name].text()) for name, entry in entries.items()}
    listing = json.dumps(headers, separators=(",", ":"))
    return {_VERSION_KEY: str(VERSION), _ENTRIES_KEY: listing, _CHECKSUM_KEY: _list_checksum(VERSION, listing)}


def write_entries(file: BinaryIO, entries: Mapping[str, Entry[Source]]) -> None:
    """Writes to an empty file. Each array is produced once, and only one block is needed at a time."""
    tensors = {f"{name}.{part}": array for name, entry in entries.items() for part, array in entry.arrays.items()}
    checksums = {name: _begin_checksum(VERSION, name, entry) for name, entry in entries.items()}
    writer = _safetensors.Writer(file, tensors, _metadata(entries, checksums))
    for name, entry in entries.items():
        for part, array in entry.arrays.items():
            writer.write(f"{name}.{part}", checksums[name].adding(array))
    writer.finish(_metadata(entries, checksums))


def _read_metadata(metadata: Mapping[str, str]) -> tuple[int, dict[str, Any]]:
    """The version, and each entry's header."""
    if not metadata.get(_VERSION_KEY, "").isdecimal():
        raise ValueError("it was not written by qkernels.save")
    version = int(metadata[_VERSION_KEY])
    _check_version(version)
    listing = metadata.get(_ENTRIES_KEY, "null")
    if metadata.get(_CHECKSUM_KEY) != _list_checksum(version, listing):
        raise ValueError("the checksum does not match, so the version or the list of entries is damaged")
    try:
        headers = json.loads(listing)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its list of entries is not JSON ({error})") from None
    if not isinstance(headers, dict):
        raise ValueError("it has no list of entries")
    return version, headers


def is_container(file: BinaryIO) -> bool:
    return _VERSION_KEY in _safetensors.read(file)[0]


def read_entries(file: BinaryIO) -> Iterator[tuple[int, str, Entry[Stored]]]:
    """The file's version, with each name and entry. An entry is verified before it is given out."""
    metadata, unclaimed = _safetensors.read(file)
    version, headers = _read_metadata(metadata)
    for name, header in headers.items():
        try:
            present = [part for part in _listed_arrays(header) if f"{name}.{part}" in unclaimed]
            arrays = {part: unclaimed.pop(f"{name}.{part}") for part in set(present)}
            entry = _verified(version, name, header, arrays)
        except ValueError as error:
            raise ValueError(f"in {name!r}, {error}") from None
        yield version, name, entry
    if unclaimed:
        raise ValueError(f"the tensor {min(unclaimed)!r} belongs to none of its entries")


def to_pickled(entry: Entry[Source]) -> tuple[int, dict[str, Any], dict[str, NDArray[Any]]]:
    """The version, the header and the arrays, in types that need nothing from this package."""
    arrays = {part: array.whole() for part, array in entry.arrays.items()}
    in_memory = Entry(entry.header, {part: Stored.of(array) for part, array in arrays.items()})
    return VERSION, _stored_header(entry, _checksum(VERSION, _PICKLE_NAME, in_memory)), arrays


def from_pickled(version: Any, header: Any, arrays: Any) -> Entry[Stored]:
    _check_version(version)
    if not isinstance(arrays, dict) or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("the arrays are not a dict of ndarrays")
    try:
        return _verified(version, _PICKLE_NAME, header, {part: Stored.of(array) for part, array in arrays.items()})
    except TypeError as error:  # the header is not JSON, or an array has a type that is never saved
        raise ValueError(str(error)) from None
