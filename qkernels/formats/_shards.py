"""The files of a Hugging Face folder: its configuration, and the safetensors files that hold its tensors."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from qkernels.formats import _safetensors
from qkernels.formats._blocks import Stored
from qkernels.formats._replace import regular_file_status

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MOST_JSON_BYTES = 100_000_000


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as an empty object."""
    if not path.exists():
        return {}
    regular_file_status(str(path))
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"{path.name} has over {_MOST_JSON_BYTES} bytes")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return value


def open_safetensors(path: Path, files: ExitStack) -> dict[str, Stored]:
    """The tensors can be read until `files` is closed."""
    regular_file_status(str(path))
    try:
        return _safetensors.read(files.enter_context(path.open("rb")))[1]
    except ValueError as error:
        raise ValueError(f"in {path.name}, {error}") from None


def _shard_path(folder: Path, name: str) -> Path:
    """The name is checked, and not where it leads, because Hugging Face's cache is made of links."""
    if name in ("", "..") or Path(name).name != name or "\\" in name:
        raise ValueError(f"{_INDEX} names the shard {name!r}; it must be a file in the folder itself")
    if not (folder / name).exists():
        raise FileNotFoundError(f"{folder} lacks the shard {name}, which {_INDEX} names")
    return folder / name


def _open_shards(folder: Path, files: ExitStack) -> dict[str, Stored]:
    shard_of = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{_INDEX} has no weight_map from tensors to files")
    tensors: dict[str, Stored] = {}
    for shard in sorted(set(shard_of.values())):
        found = open_safetensors(_shard_path(folder, shard), files)
        tensors |= {name: tensor for name, tensor in found.items() if shard_of.get(name, shard) == shard}
    if missing := shard_of.keys() - tensors.keys():
        raise ValueError(f"{shard_of[min(missing)]} lacks the tensor {min(missing)!r}, which {_INDEX} puts there")
    return tensors


def open_folder(folder: Path, files: ExitStack) -> dict[str, Stored]:
    if (folder / _SINGLE_FILE).exists():
        return open_safetensors(folder / _SINGLE_FILE, files)
    if (folder / _INDEX).exists():
        return _open_shards(folder, files)
    candidates = sorted(folder.glob("*.safetensors"))
    is_one_whole_file = len(candidates) == 1 and "-of-" not in candidates[0].name
    if is_one_whole_file:
        return open_safetensors(candidates[0], files)
    raise FileNotFoundError(
        f"{folder} has neither {_SINGLE_FILE} nor {_INDEX}. Pickles such as pytorch_model.bin are never read, "
        "because they can run code"
    )
