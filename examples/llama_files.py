"""Reads the settings and tensors of a Llama-family model. Both kinds of file give their tensors GGUF's names."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import qkernels as qk

type Array = NDArray[Any]

ARCHITECTURES = ("llama", "mistral", "qwen2")


@dataclass
class Settings:
    layers: int
    heads: int
    key_heads: int
    head_width: int
    eps: float
    frequencies: Array  # at which the pairs of a head turn
    interleaved: bool
    stop_tokens: list[int]
    window: int | None = None


def require(setting: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise ValueError(f"{setting} is {value!r}; this example implements only {', '.join(map(repr, supported))}")


def frequencies_of(base: float, width: int) -> Array:
    return np.power(base, -np.arange(0, width, 2) / width)


class Source:
    """Each tensor is a GGUF tensor, an array `(out, in)` or packed weights, and is handed out once."""

    def __init__(self, settings: Settings, tensors: dict[str, Any], x_group_size: int = 32) -> None:
        self.settings = settings
        self.x_group_size = x_group_size
        self._names = set(tensors)
        self._unread = tensors

    def has(self, name: str) -> bool:
        return name in self._names

    def _take(self, name: str) -> Any:
        if name not in self._unread:
            raise ValueError(f"the model has no tensor {name}")
        return self._unread.pop(name)

    def vector(self, name: str) -> Array:
        tensor = self._take(name)
        values = gguf.dequantize(tensor.data, tensor.tensor_type) if isinstance(tensor, gguf.ReaderTensor) else tensor
        return np.array(values, np.float32)

    def matrix(self, name: str) -> qk.PackedWeights:
        """Floats are quantized to 8 bits, except the 16-bit ones of a GGUF file."""
        tensor = self._take(f"{name}.weight")
        if isinstance(tensor, qk.PackedWeights):
            return tensor
        if isinstance(tensor, gguf.ReaderTensor) and tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            return qk.from_gguf(tensor)
        floats = tensor.data if isinstance(tensor, gguf.ReaderTensor) else tensor
        return qk.quantize_weights(floats.T, group_size=32, symmetric=True)

    def check_all_was_read(self) -> None:
        if self._unread:
            raise ValueError(f"the model has a tensor that this example does not implement: {min(self._unread)}")


def open_gguf(path: Path) -> Source:
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    require("the architecture", architecture, *ARCHITECTURES)
    tensors = {tensor.name: tensor for tensor in reader.tensors}

    def setting(name: str, default: Any = None) -> Any:
        field = reader.fields.get(f"{architecture}.{name}")
        return default if field is None else field.contents()

    require("rope.scaling.type", setting("rope.scaling.type", "none"), "none", "linear")
    require("expert_count", setting("expert_count", 0), 0)
    heads = setting("attention.head_count")
    width = setting("attention.key_length", setting("embedding_length") // heads)
    require("attention.value_length", setting("attention.value_length", width), width)
    frequencies = frequencies_of(setting("rope.freq_base", 1e4), setting("rope.dimension_count", width))
    if setting("rope.scaling.type") != "none":
        frequencies /= setting("rope.scaling.factor", setting("rope.scale_linear")) or 1
    if "rope_freqs.weight" in tensors:
        frequencies /= tensors.pop("rope_freqs.weight").data
    stops = (reader.fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot"))
    settings = Settings(
        layers=setting("block_count"),
        heads=heads,
        key_heads=setting("attention.head_count_kv", heads),
        head_width=width,
        eps=setting("attention.layer_norm_rms_epsilon"),
        frequencies=frequencies,
        interleaved=architecture != "qwen2",  # converting a Llama reorders the rows of Q and K for this
        stop_tokens=[field.contents() for field in stops if field],
    )
    # As llama.cpp does, give the activations a scale for each block of the weights' type.
    block = (
        gguf.GGML_QUANT_SIZES[tensors["blk.0.ffn_up.weight"].tensor_type][0] if "blk.0.ffn_up.weight" in tensors else 0
    )
    return Source(settings, tensors, max(block, 32))


def scaled_frequencies(frequencies: Array, rope: dict[str, Any]) -> Array:
    kind = rope.get("rope_type", rope.get("type", "default"))
    require("rope_type", kind, "default", "linear", "llama3")
    slowed: Array = frequencies / rope.get("factor", 1)
    if kind != "llama3":
        return slowed
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    blended: Array = kept * frequencies + (1 - kept) * slowed
    return blended


def open_folder(folder: Path) -> Source:
    config = json.loads((folder / "config.json").read_text())
    require("model_type", config.get("model_type"), *ARCHITECTURES)
    require("hidden_act", config.get("hidden_act", "silu"), "silu")
    require("use_sliding_window", config.get("use_sliding_window", False), False)
    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    settings = Settings(
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_width=width,
        eps=config["rms_norm_eps"],
        frequencies=scaled_frequencies(frequencies_of(rope.get("rope_theta", 1e4), width), rope),
        interleaved=False,
        stop_tokens=np.ravel(config.get("eos_token_id", [])).tolist(),
        window=config.get("sliding_window") if config["model_type"] == "mistral" else None,
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.layers)
    stored = {name: value for name, value in qk.load_checkpoint(folder).items() if not name.endswith("inv_freq")}
    return Source(
        settings, {names.get_name(name, (".weight", ".bias")) or name: value for name, value in stored.items()}
    )


def open_model(path: Path) -> Source:
    return open_folder(path) if path.is_dir() else open_gguf(path)
