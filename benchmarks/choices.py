"""What each choice of bits, groups and `compute` costs in accuracy and gains in speed, for docs/choosing.md."""

import argparse
import copy
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch_models import best_times, error, load, outputs, set_up

import qkernels as qk
import qkernels.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = [(8, 128), (6, 32), (5, 32), (4, 32), (4, 128), (3, 32)]  # bits and group size
COMPUTES = ["f32", "bf16", "int16", "int8"]
MOST_CALIBRATED_BITS = 5
K = N = 4096
ROWS = [1, 128]
BYTES_IN_TURN = 256 << 20  # of different weights, so that a product reads its own from memory, as in a large model


@cache
def float_weights() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((K, N), np.float32)


def in_turn(multiply: Callable[..., Any], w: Any, duplicate: Callable[[], Any]) -> dict[int, Callable[[], Any]]:
    """By the number of rows, a call that multiplies by the next copy of `w`."""
    copies = itertools.cycle([duplicate() for _ in range(BYTES_IN_TURN // w.nbytes)])
    return {rows: partial(lambda x: multiply(x, next(copies)), float_weights()[:rows]) for rows in ROWS}


def packed(bits: int, group_size: int) -> qk.PackedWeights:
    return qk.quantize_weights(float_weights(), bits=bits, group_size=group_size, symmetric=bits == 8)


def products(bits: int, group_size: int, compute: str = "int8") -> dict[int, Callable[[], Any]]:
    w = packed(bits, group_size)
    return in_turn(partial(qk.matmul, compute=compute), w, lambda: w[..., :])


def numpy_products() -> dict[int, Callable[[], Any]]:
    return in_turn(np.matmul, float_weights(), float_weights().copy)


def speed_columns(choices: list[dict[int, Callable[[], Any]]]) -> list[str]:
    with threadpool_limits(1):
        times = [best_times([calls[rows] for calls in choices], rounds=15, number=4) for rows in ROWS]
    return [" | ".join(f"{1000 * seconds:.2f}" for seconds in row) for row in zip(*times, strict=True)]


def own_text(model: Any) -> tuple[torch.Tensor, ...]:
    """The model writes its own calibration text, so that has nothing in common with the test's."""
    torch.manual_seed(0)
    openings = torch.randint(1000, 10000, (44, 1))
    return model.generate(openings, do_sample=True, top_k=0, min_new_tokens=127, max_new_tokens=127).split(4)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    set_up(threads=1)
    choices = [numpy_products(), *(products(*form) for form in FORMATS), *(products(8, 128, how) for how in COMPUTES)]
    speeds = iter(speed_columns(choices))
    model, tokenizer = load(MODEL)
    want, samples = outputs(model, tokenizer), own_text(model)

    def divergence(**options: Any) -> str:
        return error(qkernels.torch.quantize(copy.deepcopy(model), **options), want, tokenizer).removeprefix("KL ")

    print(
        "| bits | group size | bits stored | KL | KL, calibrated | 1 row, ms | 128 rows, ms |",
        "|--:" * 7 + "|",
        sep="\n",
    )
    print(f"| float32, in NumPy | | 32 | 0 | | {next(speeds)} |")
    for bits, group_size in FORMATS:
        stored = 8 * packed(bits, group_size).nbytes / (K * N)
        plain = divergence(bits=bits, group_size=group_size)
        calibrated = (
            divergence(bits=bits, group_size=group_size, calibration=samples) if bits <= MOST_CALIBRATED_BITS else ""
        )
        print(f"| {bits} | {group_size} | {stored:.2f} | {plain} | {calibrated} | {next(speeds)} |", flush=True)
    print("\n| `compute` | KL | 1 row, ms | 128 rows, ms |", "|---|--:|--:|--:|", sep="\n")
    for compute in COMPUTES:
        print(f'| `"{compute}"` | {divergence(compute=compute)} | {next(speeds)} |')


if __name__ == "__main__":
    main()
