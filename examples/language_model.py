"""Quantize a Llama-style language model, generate text with it, and compare it with its float32 self.

python examples/language_model.py [--model NAME_OR_FOLDER] [--bits 4] [--prompt TEXT]
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors return bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import qkernels as qk

type Array = NDArray[Any]
type Matrix = Array | qk.PackedWeights


def linear(x: Array, w: Matrix, *, gate: Array | None = None, residual: Array | None = None) -> Array:
    """x @ w; or SwiGLU's silu(x @ w) * gate; or x @ w + residual. Quantized, each is one fused call."""
    if isinstance(w, qk.PackedWeights):
        steps: list[Any] = (
            ["silu", ("mul", gate)] if gate is not None else [("add", residual)] if residual is not None else []
        )
        return qk.matmul(x, w, compute="int16", post_ops=steps)
    y: Array = x @ w
    return y / (1 + np.exp(-y)) * gate if gate is not None else y + residual if residual is not None else y


class Model:
    def __init__(
        self, config: dict[str, Any], tensors: dict[str, Array], prepare: Callable[[Array], Matrix], context: int
    ) -> None:
        def matrix(*names: str) -> Matrix:
            return prepare(np.concatenate([tensors[f"{name}.weight"] for name in names]).T)

        def layer(at: str) -> dict[str, Any]:
            norms = {
                name: tensors[f"{at}.{name}_layernorm.weight"].astype(np.float32)
                for name in ("input", "post_attention")
            }
            mlp = {name: matrix(f"{at}.mlp.{name}_proj") for name in ("gate", "up", "down")}
            qkv = matrix(*(f"{at}.self_attn.{name}_proj" for name in "qkv"))
            return norms | mlp | {"qkv": qkv, "out": matrix(f"{at}.self_attn.o_proj")}

        self.layers = [layer(f"model.layers.{i}") for i in tqdm(range(config["num_hidden_layers"]), "preparing layers")]
        self.embedding, self.final_norm = matrix("model.embed_tokens"), tensors["model.norm.weight"].astype(np.float32)
        self.nbytes = self.embedding.nbytes + sum(part.nbytes for parts in self.layers for part in parts.values())
        self.heads, self.kv_heads, self.epsilon = (
            config["num_attention_heads"],
            config["num_key_value_heads"],
            config["rms_norm_eps"],
        )
        width = config["hidden_size"] // self.heads
        angles = np.arange(context)[:, None, None, None] * config["rope_theta"] ** (-np.arange(0, width, 2) / width)
        self.cos, self.sin = np.cos(angles).astype(np.float32), (np.sin(angles) * [[-1], [1]]).astype(np.float32)
        self.cache = np.zeros((len(self.layers), 2, self.kv_heads, context, width), np.float32)

    def normalize(self, x: Array, gain: Array) -> Array:
        return qk.binary(
            "div", x, np.sqrt(np.vecdot(x, x)[:, None] / x.shape[1] + self.epsilon), post_ops=[("mul", gain)]
        )

    def attend(self, qkv: Array, cache: Array, start: int) -> Array:
        count, end, width = len(qkv), start + len(qkv), cache.shape[-1]
        heads = qkv.reshape(count, -1, 2, width // 2)
        turning = heads[:, : -self.kv_heads]
        turned = (
            (turning * self.cos[start:end] + turning[:, :, ::-1] * self.sin[start:end])
            .reshape(count, -1, width)
            .swapaxes(0, 1)
        )
        cache[0, :, start:end] = turned[self.heads :]
        cache[1, :, start:end] = heads[:, -self.kv_heads :].reshape(count, -1, width).swapaxes(0, 1)
        scores = turned[: self.heads].reshape(self.kv_heads, -1, width) @ cache[0, :, :end].swapaxes(1, 2)
        scores = scores.reshape(self.heads, count, end)
        if count > 1:
            scores += np.triu(np.full((count, end), -np.inf, np.float32), start + 1)
        weights = qk.binary("sub", scores, scores.max(-1, keepdims=True), post_ops=[("mul", width**-0.5), "exp"])
        weights /= weights.sum(-1, keepdims=True)
        mixed: Array = weights.reshape(self.kv_heads, -1, end) @ cache[1, :, :end]
        return mixed.reshape(self.heads, count, width).swapaxes(0, 1).reshape(count, -1)

    def logits(self, tokens: list[int], start: int = 0, last: int = 1) -> Array:
        """Feeds tokens from position `start`, and returns the logits after the `last` of them."""
        x = self.embedding.take(tokens) if isinstance(self.embedding, qk.PackedWeights) else self.embedding.T[tokens]
        for layer, cache in zip(self.layers, self.cache, strict=True):
            attended = self.attend(linear(self.normalize(x, layer["input"]), layer["qkv"]), cache, start)
            x = linear(attended, layer["out"], residual=x)
            h = self.normalize(x, layer["post_attention"])
            x = linear(linear(h, layer["gate"], gate=linear(h, layer["up"])), layer["down"], residual=x)
        return linear(self.normalize(x[-last:], self.final_norm), self.embedding)


def generate(model: Model, prompt: list[int], most: int, stop: int) -> tuple[list[int], str]:
    """The greedy continuation, and a line about memory and speed."""
    model.logits(prompt)  # warms the caches and the thread pools
    started = time.perf_counter()
    tokens = [int(model.logits(prompt).argmax())]
    prompted = time.perf_counter()
    while len(tokens) < most and tokens[-1] != stop:
        tokens.append(int(model.logits(tokens[-1:], len(prompt) + len(tokens) - 1).argmax()))
    rates = len(prompt) / (prompted - started), (len(tokens) - 1) / (time.perf_counter() - prompted)
    return (
        tokens,
        f"{model.nbytes / 1e6:6.0f} MB of weights, prompt {rates[0]:5.0f} tokens/s, decode {rates[1]:5.1f} tokens/s",
    )


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    normalized: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return normalized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, default=8, choices=(4, 8))
    parser.add_argument("--prompt", default="Explain why the sky is blue, and why sunsets are red.")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files))
    config = json.loads((folder / files[0]).read_text())
    if config["model_type"] != "llama" or not config.get("tie_word_embeddings") or config.get("rope_scaling"):
        parser.error("the model must be a Llama with tied embeddings and no RoPE scaling")
    tokenizer, tensors = Tokenizer.from_file(str(folder / files[1])).compile(), load_file(folder / files[2])
    prompt = [
        int(token)
        for token in tokenizer.encode(f"<|im_start|>user\n{args.prompt}<|im_end|>\n<|im_start|>assistant\n").ids
    ]
    context, stop = len(prompt) + args.tokens, config["eos_token_id"]

    quantized = Model(config, tensors, lambda w: qk.quantize_weights(w, bits=args.bits), context)
    answer, report = generate(quantized, prompt, args.tokens, stop)
    print(f"\n{tokenizer.decode(answer)}\n")
    exact = Model(config, tensors, lambda w: w.astype(np.float32), context)
    text, exact_report = generate(exact, prompt, args.tokens, stop)
    want, got = (log_softmax(model.logits(prompt + text[:-1], last=len(text))) for model in (exact, quantized))
    print(f"float32 {exact_report}\n{args.bits}-bit   {report}")
    print(
        f"KL divergence from float32 on its own {len(text)} tokens: {(np.exp(want) * (want - got)).sum(-1).mean():.4f}"
    )


if __name__ == "__main__":
    main()
