"""Turn sentences into vectors with a BERT-family model, and show how similar they are.

python examples/sentence_encoder.py [--model FOLDER_OR_NAME] [SENTENCE ...]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from hub import find_model, find_tokenizer
from numpy.typing import NDArray

import qkernels as qk

type Array = NDArray[Any]

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
SUPPORTED: dict[str, list[Any]] = {
    "model_type": ["bert", "roberta", "xlm-roberta"],
    "hidden_act": list(ACTIVATIONS),
    "position_embedding_type": [None, "absolute"],
    "is_decoder": [None, False],
}
X_GROUP_SIZE = 128  # a few channels of these models are far larger than the rest, and spoil only their own group
TOKENS_AT_ONCE = 256  # for each thread; what one layer leaves for the next then stays in the cache


class Linear:
    """One or more layers that take the same input, side by side, in 8 bits."""

    def __init__(self, tensors: dict[str, Any], *names: str) -> None:
        self.weights = qk.quantize_weights(
            np.concatenate([tensors[f"{name}.weight"] for name in names]).T, symmetric=True
        )
        self.bias = np.concatenate([tensors[f"{name}.bias"] for name in names], dtype=np.float32)

    def __call__(self, x: Array, *post_ops: Any) -> Array:
        return qk.matmul(x, self.weights, bias=self.bias, post_ops=post_ops, compute="int8", x_group_size=X_GROUP_SIZE)


class Norm:
    def __init__(self, tensors: dict[str, Any], name: str, eps: float) -> None:
        # Older files call these gamma and beta.
        self.gain = np.array(tensors.get(f"{name}.weight", tensors.get(f"{name}.gamma")), np.float32)
        self.bias = np.array(tensors.get(f"{name}.bias", tensors.get(f"{name}.beta")), np.float32)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return qk.layer_norm(x, self.gain, self.bias, eps=self.eps, out=x)


class Layer:
    def __init__(self, tensors: dict[str, Any], at: str, config: dict[str, Any]) -> None:
        self.heads = config["num_attention_heads"]
        self.activation = ACTIVATIONS[config["hidden_act"]]
        self.qkv = Linear(tensors, *(f"{at}.attention.self.{name}" for name in ("query", "key", "value")))
        self.attention_output = Linear(tensors, f"{at}.attention.output.dense")
        self.attention_norm = Norm(tensors, f"{at}.attention.output.LayerNorm", config["layer_norm_eps"])
        self.up = Linear(tensors, f"{at}.intermediate.dense")
        self.down = Linear(tensors, f"{at}.output.dense")
        self.output_norm = Norm(tensors, f"{at}.output.LayerNorm", config["layer_norm_eps"])

    def __call__(self, x: Array, mask: Array | None) -> Array:
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        gathered = np.empty_like(x)
        qk.attention(q, k, v, mask=mask, out=gathered.reshape(batch, length, self.heads, -1).swapaxes(1, 2))
        x = self.attention_norm(self.attention_output(gathered, ("add", x)))
        return self.output_norm(self.down(self.up(x, self.activation), ("add", x)))


class Encoder:
    def __init__(self, folder: str | Path) -> None:
        config = json.loads(Path(folder, "config.json").read_text())
        for setting, supported in SUPPORTED.items():
            if config.get(setting) not in supported:
                raise ValueError(f"{setting} is {config.get(setting)!r}; this example implements only {supported}")
        stored = qk.load_checkpoint(folder)
        tensors: dict[str, Any] = {name.removeprefix("bert.").removeprefix("roberta."): stored[name] for name in stored}
        self.words = tensors["embeddings.word_embeddings.weight"]
        first_position = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
        positions = tensors["embeddings.position_embeddings.weight"][first_position:].astype(np.float32)
        self.positions = positions + tensors["embeddings.token_type_embeddings.weight"][0].astype(np.float32)
        self.norm = Norm(tensors, "embeddings.LayerNorm", config["layer_norm_eps"])
        self.layers = [Layer(tensors, f"encoder.layer.{i}", config) for i in range(config["num_hidden_layers"])]

    def hidden_states(self, ids: Array, is_real: Array | None = None) -> Array:
        """From tokens `(sentences, length)` to a vector for each. `is_real` is false for the padding at the ends."""
        length = np.shape(ids)[1]
        if length > len(self.positions):
            raise ValueError(f"a sentence has {length} tokens; the model takes at most {len(self.positions)}")
        x = self.norm(qk.binary("add", self.words[ids], self.positions[:length], out_dtype=np.float32))
        together = max(TOKENS_AT_ONCE * qk.get_num_threads() // length, 1)
        for start in range(0, len(x), together):
            some = slice(start, start + together)
            mask = None if is_real is None else is_real[some, None, None, :]
            states = x[some]
            for layer in self.layers:
                states = layer(states, mask)
            x[some] = states
        return x

    def embed(self, sentences: list[list[int]]) -> Array:
        """The mean over each sentence's tokens, scaled to a length of 1."""
        lengths = np.array([len(tokens) for tokens in sentences])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(is_real.shape, np.intp)
        ids[is_real] = np.concatenate(sentences)
        return unit_mean(self.hidden_states(ids, is_real), is_real)  # type: ignore[no-any-return]


@qk.fuse
def unit_mean(states: Array, is_real: Array) -> Any:
    total = (states * is_real[..., None]).sum(1)
    return total / np.sqrt((total * total).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--save", type=Path, help="a .npy file for the vectors")
    parser.add_argument(
        "sentences", nargs="*", default=["A dog runs.", "The puppy is sprinting.", "Prices rose in May."]
    )
    options = parser.parse_args()
    try:
        folder = find_model(options.model)
        vectors = Encoder(folder).embed(find_tokenizer(str(folder))(options.sentences)["input_ids"])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(vectors)} vectors of {vectors.shape[1]} values. Their cosines are:")
    for sentence, cosines in zip(options.sentences, vectors @ vectors.T, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in cosines), sentence)
    if options.save:
        np.save(options.save, vectors)


if __name__ == "__main__":
    main()
