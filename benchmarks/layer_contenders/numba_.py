"""Numba: the formula as a loop compiled by LLVM for this CPU."""

from collections.abc import Iterator
from functools import partial

import numba
import numpy as np
from contenders import Runner
from layer_jobs import FUNCTIONS, Expression

set_threads = numba.set_num_threads


def expression(job: Expression, threads: int) -> Iterator[Runner]:
    """The loop runs over the flattened result; an operand with a last axis of 1 gets an outer loop."""
    out = np.empty(np.broadcast_shapes(*map(np.shape, job.values.values())), np.float32)
    inner = out.shape[-1] if any(np.shape(x) not in ((), out.shape) for x in job.values.values()) else 1
    index = {
        name: "" if not np.ndim(x) else f"[i * {inner} + j]" if x.shape == out.shape else "[i]"
        for name, x in job.values.items()
    }
    formula = numba.njit(
        eval(
            f"lambda {', '.join(index)}: {job.text}", FUNCTIONS | {"where": numba.njit(lambda c, a, b: a if c else b)}
        ),
        error_model="numpy",
    )
    scope = {"formula": formula, "prange": numba.prange, "f32": np.float32}
    arguments = ", ".join(f"f32({name}{at})" for name, at in index.items())
    loops = f"for i in prange(len(out) // {inner}):\n  for j in range({inner}):\n"
    loops += f"   out[i * {inner} + j] = formula({arguments})"
    exec(f"def run(out, {', '.join(index)}):\n {loops}", scope)
    flat = [x.reshape(-1) if np.ndim(x) else x for x in job.values.values()]
    for parallel in {False, threads > 1}:
        yield Runner(
            partial(numba.njit(scope["run"], parallel=parallel, error_model="numpy"), out.reshape(-1), *flat),
            lambda: out,
        )
