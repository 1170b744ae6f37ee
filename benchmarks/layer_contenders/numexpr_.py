"""numexpr, with the expression compiled ahead of time."""

from collections.abc import Iterator
from functools import partial

import numexpr
import numpy as np
from contenders import Runner
from layer_jobs import Expression

set_threads = numexpr.set_num_threads


def expression(job: Expression, threads: int) -> Iterator[Runner]:
    values = [np.asarray(x) for x in job.values.values()]
    program = numexpr.NumExpr(
        job.text, [(name, numexpr.necompiler.getType(x)) for name, x in zip(job.values, values, strict=False)]
    )
    out = np.empty(np.broadcast_shapes(*map(np.shape, values)), np.float32)
    yield Runner(partial(program, *values, out=out, casting="unsafe", ex_uses_vml=False))
