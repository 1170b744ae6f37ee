"""load_checkpoint: the tensors of a whole model."""

import itertools
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.formats import _methods
from qkernels.formats._blocks import Stored
from qkernels.formats._compressed_tensors import compressed_tensors
from qkernels.formats._container import is_container
from qkernels.formats._files import load
from qkernels.formats._gguf_file import GGUF_MAGIC, open_gguf
from qkernels.formats._layer import Config, Layer, Method
from qkernels.formats._replace import regular_file_status
from qkernels.formats._shards import open_folder, open_safetensors, read_json
from qkernels.weights._weights import PackedWeights

type Tensors = dict[str, PackedWeights | Array]
type Progress = Callable[[list[str]], Iterable[str]]

_METHODS: dict[str, Callable[[Config], Method]] = {
    "gptq": _methods.gptq,
    "awq": _methods.awq,
    "bitsandbytes": _methods.bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fp8": _methods.fp8,
    "mxfp4": _methods.mxfp4,
}
# What a configuration of the wrong form makes Python raise, wherever it is looked at.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def _method_of(folder: Path) -> Method | None:
    model = read_json(folder / "config.json")
    config = model.get("quantization_config") or model.get("compression_config")
    if not config and (older := read_json(folder / "quantize_config.json")):
        config = {"quant_method": "gptq"} | older
    if not config:
        return None
    name = config.get("quant_method") if isinstance(config, dict) else None
    if not isinstance(name, str) or name.lower() not in _METHODS:
        raise ValueError(f"its quant_method is {name!r:.100}; it must be one of {', '.join(_METHODS)}")
    try:
        return _METHODS[name.lower()](config)
    except _MALFORMED as error:
        raise ValueError(f"in the configuration for {name}, {error}") from None


def _read_layer(method: Method, layer: Layer) -> PackedWeights:
    try:
        return method.read(layer)
    except _MALFORMED as error:
        raise ValueError(f"in the layer {layer.prefix.rstrip('.')!r}, {error}") from None


def _read_stored(unclaimed: dict[str, Stored], method: Method | None, progress: Progress) -> Tensors:
    layers = {}
    if method:
        for name, (marker, ending) in itertools.product(unclaimed, method.markers.items()):
            if name.endswith(marker):
                prefix = name.removesuffix(marker)
                layers[prefix + ending] = partial(_read_layer, method, Layer(prefix, unclaimed))
        if not layers:
            markers = " or ".join(method.markers)
            raise ValueError(f"its configuration says that it is quantized, but no tensor's name ends in {markers}")
    tensors: Tensors = {}
    for name in progress([*layers, *unclaimed]):  # the layers come first, and claim their tensors
        if name in layers and name not in tensors:
            tensors[name] = layers[name]()
        elif name in unclaimed and name not in tensors:
            tensors[name] = unclaimed.pop(name).whole()
    return tensors


def _read_file(path: Path, files: ExitStack, progress: Progress) -> Any:
    regular_file_status(str(path))
    with path.open("rb") as file:
        is_gguf = file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
        is_ours = not is_gguf and is_container(file)
    if is_gguf:
        readers = open_gguf(path)
        return {name: readers[name]() for name in progress(list(readers))}
    return load(path) if is_ours else _read_stored(open_safetensors(path, files), None, progress)


@composite
def load_checkpoint(path: str | os.PathLike[str], *, progress: Progress = iter) -> Tensors:
    """Read a GGUF file, a safetensors file or a Hugging Face folder, which may be sharded and quantized.

    A quantized layer becomes PackedWeights `(in, out)`, under the name of its float weight. Every other tensor is an
    array, as it is stored. `progress` wraps the list of names as they are read, so `tqdm.tqdm` shows a bar.

    >>> qk.save("model.safetensors", {"norm": np.ones(4)})
    >>> qk.load_checkpoint("model.safetensors")
    {'norm': array([1., 1., 1., 1.])}
    """
    path = Path(os.fsdecode(path))
    if not callable(progress):
        raise TypeError(f"progress is {progress!r}; it must be a function of an iterable, such as tqdm.tqdm")
    try:
        with ExitStack() as files:
            if not path.is_dir():
                return dict(_read_file(path, files, progress))
            method = _method_of(path)
            return _read_stored(open_folder(path, files), method, progress)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
