"""Runs each kind of job at a usual size and at ten times that, and shows how its time and its extra memory grow.

Each measurement has a process of its own, because a process's peak memory never falls. It needs Linux.
"""

import functools
import multiprocessing
import re
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import qkernels as qk

type Call = Callable[[], Any]


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def weights(k: int, n: int) -> qk.PackedWeights:
    return qk.quantize_weights(floats(k, n), bits=4)


def saving(size: int) -> Call:
    entries = {str(name): weights(512, 512) for name in range(10 * size)}

    def save_and_load() -> None:
        with tempfile.TemporaryDirectory() as folder:
            qk.save(Path(folder, "w"), entries)
            qk.load_checkpoint(Path(folder, "w"))

    return save_and_load


def tracing(size: int) -> Call:
    def steps(x: Any) -> Any:
        return functools.reduce(lambda value, step: value * x + step, range(45 * size), x)

    return lambda: qk.fuse(steps)(floats(100))


def call(function: Any, *arguments: Any, **keywords: Any) -> Call:
    return functools.partial(function, *arguments, **keywords)


# Each takes the size, 1 or 10. The work grows in proportion to it.
JOBS: dict[str, Callable[[int], Call]] = {
    "quantize in blocks": lambda n: call(
        qk.quantize, floats(1024 * n, 4096), floats(8 * n, 32) + 1, group_size=(128, 128)
    ),
    "choose_qparams": lambda n: call(qk.choose_qparams, floats(1024 * n, 4096), group_size=32),
    "softmax of one row": lambda n: call(qk.softmax, floats(4_000_000 * n)),
    "reduce": lambda n: call(qk.reduce, "sum", floats(1024 * n, 4096), 0),
    "matmul, by rows": lambda n: call(qk.matmul, floats(512 * n, 1024), weights(1024, 1024), compute="int8"),
    "matmul, by K": lambda n: call(qk.matmul, floats(64, 8192 * n), weights(8192 * n, 512), compute="int8"),
    "matmul_top_k, by N": lambda n: call(qk.matmul_top_k, floats(64, 128), weights(128, 50_000 * n), 10),
    "attention, by keys": lambda n: call(qk.attention, floats(4, 256, 64), *floats(2, 4, 4096 * n, 64)),
    "conv": lambda n: call(qk.conv, floats(1, 256 * n, 256, 16), qk.quantize_filters(floats(16, 3, 3, 16))),
    "pool": lambda n: call(qk.pool, "max", floats(1, 256 * n, 256, 64), 2),
    "quantize_weights": lambda n: call(qk.quantize_weights, floats(2048, 2048 * n), bits=4),
    "save and load, by entries": saving,
    "fuse, by operations": tracing,
}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str, size: int) -> tuple[float, float]:
    """Seconds, and the megabytes that the call adds at its peak, with its result."""
    qk.set_num_threads(1)
    run = JOBS[name](size)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    return min(timeit.repeat(run, number=1, repeat=3)), megabytes("VmHWM") - before


def main() -> None:
    print("| job | ms | at ten times the size | extra MB | at ten times the size |\n|---|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in JOBS:
            (seconds, memory), (more_seconds, more_memory) = pool.map(measure, [name] * 2, [1, 10])
            print(f"| {name} | {1000 * seconds:.1f} | {1000 * more_seconds:.1f} | {memory:.0f} | {more_memory:.0f} |")


if __name__ == "__main__":
    main()
