"""save and load."""

import os
from collections.abc import Mapping

from qkernels.core._runtime import composite
from qkernels.formats._container import read_entries, write_entries
from qkernels.formats._record import from_entry, to_entry
from qkernels.formats._replace import regular_file_status, replacing
from qkernels.weights._weights import PackedWeights


@composite
def save(path: str | os.PathLike[str], weights: Mapping[str, PackedWeights]) -> None:
    """Write named weights to a safetensors file, with checksums. The file appears whole or not at all.

    A path that names a read-only file, or anything but a regular file, is an OSError.

    >>> qk.save("layers.safetensors", {"up": qk.quantize_weights(np.ones((64, 8)), bits=4)})
    """

    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a dict from names to PackedWeights")
    entries = {}
    for name, w in weights.items():
        if not isinstance(name, str) or not isinstance(w, PackedWeights):
            raise TypeError(f"weights has {name!r}: {type(w).__name__}; it must map strings to PackedWeights")
        entries[name] = to_entry(w)
    with replacing(os.fsdecode(path)) as file:
        write_entries(file, entries)


@composite
def load(path: str | os.PathLike[str]) -> dict[str, PackedWeights]:
    """Read the weights that `save` wrote. A damaged, truncated or newer file is a ValueError.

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
                    loaded[name] = from_entry(version, entry)
                except ValueError as error:
                    raise ValueError(f"in {name!r}, {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return loaded
