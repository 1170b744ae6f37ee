"""How narrow can an accelerator be? This sweeps widths, roundings, accumulators and MX types over a real layer.

The layer is the first projection of a BERT-family model, and its inputs are that model's own embeddings.
"""

import argparse
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from hub import find_model
from matplotlib.figure import Figure
from numpy.typing import NDArray

import qkernels as qk

type Array = NDArray[Any]
type Rounding = Literal["half_even", "half_away", "floor", "trunc"]
type Curves = dict[str, dict[int, float]]  # by name, the error at each width

TOKENS = 512
MX_BLOCK = 32
ROUNDINGS: list[Rounding] = ["half_even", "half_away", "floor", "trunc"]
MX_TYPES = {
    "widest mantissa": {4: "float4_e2m1fn", 6: "float6_e2m3fn", 8: "float8_e4m3fn"},
    "widest exponent": {4: "float4_e2m1fn", 6: "float6_e3m2fn", 8: "float8_e5m2"},
}


@dataclass
class Layer:
    x: Array  # (tokens, in)
    weight: Array  # (out, in)

    @classmethod
    def of_model(cls, name: str) -> Self:
        stored = qk.load_checkpoint(find_model(name))
        tensors = {key.removeprefix("bert."): value for key, value in stored.items() if isinstance(value, np.ndarray)}
        words = np.random.default_rng(0).choice(tensors["embeddings.word_embeddings.weight"], TOKENS)
        x = qk.layer_norm(words, tensors["embeddings.LayerNorm.weight"], tensors["embeddings.LayerNorm.bias"])
        return cls(x.astype(np.float32), tensors["encoder.layer.0.attention.self.query.weight"].astype(np.float32))

    def error(self, result: Array) -> float:
        exact = self.x @ self.weight.T
        return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def integer_codes(values: Array, bits: int, rounding: Rounding) -> tuple[Array, Array]:
    """Symmetric, with a scale for each row."""
    largest = 2 ** (bits - 1) - 1
    scale, _ = qk.choose_qparams(values, symmetric=True, axis=0, code_range=(-largest, largest))
    return qk.quantize(values, scale, axis=0, code_range=(-largest, largest), rounding=rounding), scale


def integer_error(layer: Layer, bits: int, rounding: Rounding = "half_even", overflow: Any = ("wrap", 32)) -> float:
    """`overflow` is the step that the accumulator applies to the exact sum."""
    x, x_scale = integer_codes(layer.x, bits, rounding)
    weight, weight_scale = integer_codes(layer.weight, bits, rounding)
    return layer.error(qk.matmul(x, weight.T, post_ops=[overflow, ("mul", x_scale[:, None]), ("mul", weight_scale)]))


def through_mx(values: Array, dtype: str) -> Array:
    scale, _ = qk.choose_qparams(values, dtype, group_size=MX_BLOCK, scale_dtype="float8_e8m0fnu")
    return qk.fake_quantize(values, scale, dtype=dtype, group_size=MX_BLOCK)


def sweep_codes(layer: Layer) -> Curves:
    curves = {f"int, {name}": {bits: integer_error(layer, bits, name) for bits in range(2, 9)} for name in ROUNDINGS}
    for name, dtypes in MX_TYPES.items():
        curves[f"MX, {name}"] = {
            bits: layer.error(through_mx(layer.x, dtype) @ through_mx(layer.weight, dtype).T)
            for bits, dtype in dtypes.items()
        }
    return curves


def sweep_accumulators(layer: Layer) -> Curves:
    curves: Curves = {"wraps": {}, "saturates at the end": {}}
    for bits in range(14, 23):
        limit = 2 ** (bits - 1)
        curves["wraps"][bits] = integer_error(layer, 8, overflow=("wrap", bits))
        curves["saturates at the end"][bits] = integer_error(layer, 8, overflow=("clip", -limit, limit - 1))
    return curves


def plot(sweeps: dict[str, Curves], path: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(sweeps)), sweeps.items(), strict=True):
        for name, errors in curves.items():
            axes.semilogy(list(errors), list(errors.values()), "o-", label=name)
        axes.set(xlabel=title, ylabel="relative error of the layer's output")
        axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder, or a model's name")
    parser.add_argument("--plot", default="design_study.png", help="where to save the plot")
    options = parser.parse_args()
    layer = Layer.of_model(options.model)
    sweeps = {"bits of the codes": sweep_codes(layer), "bits of the accumulator, for int8": sweep_accumulators(layer)}
    for title, curves in sweeps.items():
        print(f"The error by {title}:")
        for name, errors in curves.items():
            print(f"  {name:22}", "  ".join(f"{bits}: {error:.4f}" for bits, error in errors.items()))
    plot(sweeps, options.plot)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
