"""Shows the CPU and the back end, then checks and times four typical jobs beside NumPy."""

import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import qkernels as qk

Job = tuple[str, Callable[[], Any], Callable[[], Any]]


def jobs() -> Iterator[Job]:
    rng, f32 = np.random.default_rng(0), np.float32
    a, b = rng.integers(-128, 128, (2, 1, 128, 128, 256), np.int8)
    yield (
        "int8 x int8 -> int8 with scales",
        lambda: qk.ele_qmul(a, b, 0.02, 0.03, 0.06),
        lambda: np.clip(np.rint(a.astype(f32) * b * (f32(0.02) * f32(0.03) / f32(0.06))), -128, 127).astype(np.int8),
    )
    scale, power = rng.random(256, f32), 1 << rng.integers(0, 4, 256, np.int8)
    residual = rng.integers(-999, 999, a.shape, np.int32)
    yield (
        "int8 x scale x 2^n + int32 -> int32",
        lambda: qk.binary("mul", a, scale, post_ops=[("mul", power), ("add", residual)], out_dtype=np.int32),
        lambda: np.rint(a * scale * power + residual.astype(f32)).astype(np.int32),
    )
    left, right = rng.standard_normal((8, 1, 28, 28), f32), rng.standard_normal((1, 32, 1, 1), f32)
    yield (
        "both operands broadcast, then relu",
        lambda: qk.binary("add", left, right, post_ops=["relu"]),
        lambda: np.maximum(left + right, 0),
    )
    row, vector = rng.standard_normal((2, 16), f32)[1], rng.standard_normal(16, f32)
    yield "row 1 of a 2x16 matrix + vector", lambda: qk.binary("add", row, vector), lambda: np.add(row, vector)


def microseconds(function: Callable[[], Any]) -> float:
    number = max(1, int(0.02 / timeit.timeit(function, number=1)))
    return min(timeit.repeat(function, number=number, repeat=5)) / number * 1e6


def main() -> int:
    cpu = qk.cpuinfo()
    print(f"qkernels {qk.__version__} on {cpu.architecture}, {cpu.cores} cores: {' '.join(cpu.features)}")
    print(f"back end {qk.get_backend()} (of {', '.join(qk.backends())}), {qk.get_num_threads()} threads\n")
    print(f"{'':38}{'qkernels':>12}{'NumPy':>13}  result")
    wrong = 0
    for name, ours, numpys in jobs():
        same = np.array_equal(ours(), numpys())
        wrong += not same
        print(
            f"{name:38}{microseconds(ours):9.2f} us{microseconds(numpys):10.2f} us  {'equal' if same else 'DIFFERENT'}"
        )
    return wrong


if __name__ == "__main__":
    sys.exit(main())
