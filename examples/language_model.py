"""Run a Llama-family language model from a GGUF file or a Hugging Face folder, and stream what it writes.

python examples/language_model.py [--model FILE_FOLDER_OR_NAME] [--prompt TEXT]
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from hub import find_model, find_tokenizer
from llama_files import Array, Source, open_model
from tqdm import tqdm

import qkernels as qk


class Projection:
    """One or more matrices that take the same input, side by side."""

    def __init__(self, source: Source, *names: str) -> None:
        self.parts = [source.matrix(name) for name in names]
        self.width = sum(part.shape[1] for part in self.parts)
        self.x_group_size = source.x_group_size
        if len(names) > 1:
            with suppress(ValueError):  # a GGUF file may give them different types
                self.parts = [qk.concatenate(self.parts)]
        biases = [source.vector(f"{name}.bias") for name in names if source.has(f"{name}.bias")]
        self.bias = np.concatenate(biases) if biases else None

    def __call__(self, x: Array, *post_ops: Any) -> Array:
        if len(self.parts) == 1:
            return qk.matmul(
                x, self.parts[0], bias=self.bias, post_ops=post_ops, compute="int8", x_group_size=self.x_group_size
            )
        y = np.empty((len(x), self.width), np.float32)
        start = 0
        for part in self.parts:
            qk.matmul(x, part, compute="int8", x_group_size=self.x_group_size, out=y[:, start : start + part.shape[1]])
            start += part.shape[1]
        return y if self.bias is None else y + self.bias


@dataclass
class Layer:
    attention_norm: Array
    qkv: Projection
    attention_output: Projection
    mlp_norm: Array
    gate: Projection
    up: Projection
    down: Projection
    keys: Array  # (key heads, context, head width)
    values: Array


def read_layer(source: Source, number: int, context: int) -> Layer:
    at = f"blk.{number}"
    cache_shape = (source.settings.key_heads, context, source.settings.head_width)
    return Layer(
        attention_norm=source.vector(f"{at}.attn_norm.weight"),
        qkv=Projection(source, f"{at}.attn_q", f"{at}.attn_k", f"{at}.attn_v"),
        attention_output=Projection(source, f"{at}.attn_output"),
        mlp_norm=source.vector(f"{at}.ffn_norm.weight"),
        gate=Projection(source, f"{at}.ffn_gate"),
        up=Projection(source, f"{at}.ffn_up"),
        down=Projection(source, f"{at}.ffn_down"),
        keys=np.zeros(cache_shape, np.float16),
        values=np.zeros(cache_shape, np.float16),
    )


class Model:
    """It remembers the keys and values of up to `context` tokens."""

    def __init__(self, path: str | Path, context: int = 2048, *, shows_progress: bool = False) -> None:
        source = open_model(Path(path))
        self.settings = source.settings
        numbers = tqdm(range(self.settings.layers), "loading", disable=not shows_progress)
        self.layers = [read_layer(source, number, context) for number in numbers]
        self.final_norm = source.vector("output_norm.weight")
        self.head = Projection(source, "output" if source.has("output.weight") else "token_embd")
        self.embedding = source.matrix("token_embd") if source.has("output.weight") else self.head.parts[0]
        source.check_all_was_read()
        angles = np.arange(context)[:, None] * self.settings.frequencies
        self.cos = np.cos(angles).astype(np.float32)
        self.sin = np.sin(angles).astype(np.float32)

    def attend(self, layer: Layer, qkv: Array, start: int, wanted: int) -> Array:
        """Adds the tokens to the layer's cache. Returns what the last `wanted` of them gather from it."""
        settings = self.settings
        end = start + len(qkv)
        heads = qkv.reshape(len(qkv), -1, settings.head_width).swapaxes(0, 1)
        turning = heads[: -settings.key_heads]
        qk.rope(turning, self.cos[start:end], self.sin[start:end], interleaved=settings.interleaved, out=turning)
        qk.reorder(turning[settings.heads :], out=layer.keys[:, start:end])
        qk.reorder(heads[-settings.key_heads :], out=layer.values[:, start:end])
        gathered = np.empty((wanted, settings.heads, settings.head_width), np.float32)
        qk.attention(
            heads[: settings.heads, -wanted:],
            layer.keys[:, :end],
            layer.values[:, :end],
            causal=True,
            window=settings.window,
            compute="int8",
            out=gathered.swapaxes(0, 1),
        )
        return gathered.reshape(wanted, -1)

    def logits(self, tokens: list[int], start: int = 0, last: int = 1) -> Array:
        """Feeds the tokens from position `start` on. Returns the logits after each of the `last` ones."""
        if not 0 <= start < start + len(tokens) <= len(self.cos):
            raise ValueError(f"{len(tokens)} tokens from position {start} do not fit a context of {len(self.cos)}")
        eps = self.settings.eps
        x = self.embedding.take(tokens)
        for layer in self.layers:
            wanted = last if layer is self.layers[-1] else len(x)  # no later layer needs the others
            gathered = self.attend(layer, layer.qkv(qk.rms_norm(x, layer.attention_norm, eps=eps)), start, wanted)
            x = layer.attention_output(gathered, ("add", x[-wanted:]))
            normed = qk.rms_norm(x, layer.mlp_norm, eps=eps)
            x = layer.down(layer.gate(normed, "silu", ("mul", layer.up(normed))), ("add", x))
        return self.head(qk.rms_norm(x, self.final_norm, eps=eps))


def generate(model: Model, prompt: list[int], most: int) -> Iterator[int]:
    """The most likely next token, again and again."""
    tokens = prompt
    for end in range(len(prompt), len(prompt) + most):
        tokens = [int(model.logits(tokens, end - len(tokens)).argmax())]
        yield tokens[0]
        if tokens[0] in model.settings.stop_tokens:
            return


def tokenize(tokenizer: Any, text: str, *, is_raw: bool) -> list[int]:
    if is_raw or not tokenizer.chat_template:
        return list(tokenizer.encode(text))
    chat = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", help="a folder or a name, if the model has none of its own")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    try:
        path = find_model(options.model)
        tokenizer = find_tokenizer(options.tokenizer or str(path))
        prompt = tokenize(tokenizer, options.prompt, is_raw=options.raw)
        model = Model(path, len(prompt) + options.tokens, shows_progress=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    answer: list[int] = []
    shown = ""
    times = [time.perf_counter()]
    for token in generate(model, prompt, options.tokens):
        times.append(time.perf_counter())
        answer.append(token)
        text = tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")  # a character may need more tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(f"\n\nprompt: {len(prompt) / (times[1] - times[0]):.0f} tokens/s")
    if len(answer) > 1:
        print(f"answer: {(len(answer) - 1) / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    main()
