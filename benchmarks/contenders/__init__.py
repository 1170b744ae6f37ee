"""One module per library. `prepare(job, threads)` yields each way in which it can do the job.

A way is a `Runner`. All that a user could do once (packing, compiling, allocating
the result) is done before it is yielded, so only the call itself is timed.
"""

import importlib
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jobs import agrees

MODULES = ["qkernels_", "numpy_", "onednn", "onnxruntime_", "torch_", "openvino_", "xnnpack", "ggml"]


class Runner(NamedTuple):
    run: Callable[[], Any]
    result: Callable[[], np.ndarray] | None = None  # None: `run` returns it
    note: str = ""
    # From what `run` returned to the result's own memory. Only needed if `result` copies or computes.
    view: Callable[[Any], np.ndarray] | None = None

    def run_for_output(self) -> np.ndarray:
        """Makes the call, and returns the memory that it wrote."""
        returned = self.run()
        if self.view:
            return self.view(returned)
        return self.result() if self.result else returned


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Two 4-bit codes per byte along the last axis, the first in the low half."""
    nibbles = codes.astype(np.uint8) & 15
    if nibbles.shape[-1] % 2:
        nibbles = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, 1)])
    return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4)


def installed(package: str) -> dict[str, ModuleType]:
    """Of this package or one like it: qkernels, and whichever peers can be imported."""
    found = {}
    for module in importlib.import_module(package).MODULES:
        with suppress(ImportError, OSError):
            found[module.rstrip("_")] = importlib.import_module(f"{package}.{module}")
    return found


def correct_runners(module: ModuleType, job: Any, want: np.ndarray, threads: int) -> list[Runner]:
    """A way that fails, or gives a wrong result, is not timed. A layer or a model names its own function and check."""
    prepare = getattr(module, getattr(job, "kind", "prepare"), None)
    is_right = getattr(type(job), "agrees", agrees)
    if hasattr(module, "set_threads"):
        module.set_threads(threads)
    runners = []
    with suppress(*[] if module.__name__.endswith("qkernels_") else [Exception]):
        for runner in prepare(job, threads) if prepare else ():
            returned = runner.run()
            if is_right(job, runner.result() if runner.result else returned, want):
                runners.append(runner)
    return runners
