"""save and load. They import what they need when called, to keep `import qkernels` quick."""

import os
from collections.abc import Mapping

from qkernels._packing import Array
from qkernels._weights import PackedWeights
from qkernels.formats._record import ARRAYS, VERSION, check_version, from_record, to_record

_VERSION_KEY, _WEIGHTS_KEY = "qkernels.version", "qkernels.weights"


def save(path: str | os.PathLike[str], weights: Mapping[str, PackedWeights]) -> None:
    """Write named weights to a safetensors file. The file appears whole or not at all. Needs `safetensors`.

    >>> qk.save("layers.safetensors", {"up": qk.quantize_weights(np.ones((64, 8)), bits=4)})
    """
    import json
    import shutil
    import tempfile

    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a dict from names to PackedWeights")
    headers = {}
    tensors: dict[str, Array] = {}
    for name, w in weights.items():
        if not isinstance(name, str) or not isinstance(w, PackedWeights):
            raise TypeError(f"weights has {name!r}: {type(w).__name__}; it must map strings to PackedWeights")
        _, headers[name], arrays = to_record(w)
        tensors |= {f"{name}.{part}": array for part, array in arrays.items()}

    target = os.path.realpath(path)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
        draft, new_file = os.path.join(folder, "draft"), os.path.join(folder, "new")
        try:
            save_file(tensors, draft, {_VERSION_KEY: str(VERSION), _WEIGHTS_KEY: json.dumps(headers)})
        except SafetensorError as error:
            raise OSError(f"could not write {target}: {error}") from None
        with open(draft, "rb+") as written, open(new_file, "x"):
            os.fsync(written.fileno())
        shutil.copymode(target if os.path.isfile(target) else new_file, draft)
        os.replace(draft, target)


def load(path: str | os.PathLike[str]) -> dict[str, PackedWeights]:
    """Read the weights that `save` wrote. A truncated, inconsistent or newer file is a ValueError.

    >>> qk.save("layers.safetensors", {"up": qk.quantize_weights(np.ones((64, 8)))})
    >>> qk.load("layers.safetensors")["up"].shape
    (64, 8)
    """
    import json

    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy", backend="pread") as file:
            metadata, unread = file.metadata() or {}, set(file.keys())
            if not metadata.get(_VERSION_KEY, "").isdecimal():
                raise ValueError("it was not written by qkernels.save")
            check_version(int(metadata[_VERSION_KEY]))
            headers = json.loads(metadata.get(_WEIGHTS_KEY, "null"))
            if not isinstance(headers, dict):
                raise ValueError("it has no list of weights")
            loaded = {}
            for name, header in headers.items():
                arrays = {part: file.get_tensor(f"{name}.{part}") for part in ARRAYS if f"{name}.{part}" in unread}
                unread -= {f"{name}.{part}" for part in arrays}
                try:
                    loaded[name] = from_record(VERSION, header, arrays)
                except ValueError as error:
                    raise ValueError(f"in {name!r}, {error}") from None
            if unread:
                raise ValueError(f"the tensor {min(unread)!r} belongs to none of its weights")
            return loaded
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None
