"""Finds the files of a model, on disk or by its name on Hugging Face."""

from pathlib import Path
from typing import Any


def find_model(name: str) -> Path:
    if Path(name).exists():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "model*.safetensors"]))


def find_tokenizer(name: str) -> Any:
    """Of a folder, of a model on Hugging Face, or the one within a GGUF file."""
    from transformers import AutoTokenizer

    path = Path(name)
    try:
        if path.is_file():
            return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        return AutoTokenizer.from_pretrained(name)
    except (KeyError, ValueError) as error:
        raise ValueError(f"{name} has no tokenizer that transformers can read ({error})") from None
