"""The tensors of a GGUF file, or of all the files of a split one."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qkernels.core._interop import Array, named_dtype
from qkernels.formats._gguf import from_gguf
from qkernels.weights._weights import PackedWeights

GGUF_MAGIC = b"GGUF"
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def _read_tensor(tensor: Any) -> PackedWeights | Array:
    if tensor.tensor_type.name == "BF16":
        return np.array(tensor.data).view(named_dtype("bfloat16"))
    return from_gguf(tensor) if tensor.data.dtype == np.uint8 else np.array(tensor.data)


def _tensors_of(path: Path) -> list[Any]:
    import gguf  # an optional package

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            """The package would go on reading a damaged list past the end of the file, perhaps for ever."""
            if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise ValueError("it ends too soon")
            return super()._get(offset, dtype, count, override_order)

    try:
        return Reader(path).tensors
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path.name} is truncated or damaged ({error})") from None


def open_gguf(path: Path) -> dict[str, Callable[[], PackedWeights | Array]]:
    """For each tensor, a function that reads it."""
    paths = [path]
    if split := _SPLIT_NAME.fullmatch(path.name):
        paths = [path.with_name(f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf") for part in range(int(split[2]))]
    return {tensor.name: partial(_read_tensor, tensor) for part in paths for tensor in _tensors_of(part)}
