"""load_checkpoint: the tensors of a whole model."""

import os
from contextlib import ExitStack
from pathlib import Path

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.formats._shards import open_folder, open_safetensors, read_json
from qkernels.weights._weights import PackedWeights


@composite
def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, PackedWeights | Array]:
    """Read the tensors of a safetensors file or a Hugging Face folder.

    >>> tensors = qk.load_checkpoint("all-MiniLM-L6-v2")  # doctest: +SKIP
    """
    path = Path(os.fsdecode(path))
    with ExitStack() as files:
        if path.is_dir() and "quantization_config" in read_json(path / "config.json"):
            raise ValueError(f"{path} is quantized, and only floats are read")
        tensors = open_folder(path, files) if path.is_dir() else open_safetensors(path, files)
        return {name: tensor.whole() for name, tensor in tensors.items()}
