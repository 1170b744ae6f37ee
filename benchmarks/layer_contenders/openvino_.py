"""OpenVINO: fused attention."""

from collections.abc import Iterator

import numpy as np
import openvino.opset13 as op
from contenders import Runner
from contenders.openvino_ import runner
from layer_jobs import Attention


def attention(job: Attention, threads: int) -> Iterator[Runner]:
    k, v = job.real()
    q = job.q if job.causal else job.q.reshape(len(k), -1, k.shape[-1])
    for precision in ("f32", "bf16")[: 1 + (job.compute != "f32")]:
        feeds = {
            op.parameter((1, len(q), *x.shape[1:]), np.float32): np.repeat(x, len(q) // len(x), 0)[None]
            for x in (q, k, v)
        }
        yield runner(op.scaled_dot_product_attention(*feeds, causal=job.causal), feeds, threads, precision)
