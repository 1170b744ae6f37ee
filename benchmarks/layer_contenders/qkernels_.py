"""qkernels through its public functions. Its time includes all argument handling."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from contenders import Runner
from layer_jobs import Attention, Blocks, Cast, Conv, Expression, Rows

import qkernels as qk

set_threads = qk.set_num_threads


def conv(job: Conv, threads: int) -> Iterator[Runner]:
    w = qk.pack_filters(job.codes, job.scales[1], groups=job.groups)
    x = {"x_scale": float(job.scales[0]), "x_zero_point": job.zero_points[0]}
    out = {
        "out_scale": float(job.scales[2]),
        "out_zero_point": job.zero_points[1],
        "out": np.empty(job.shape, np.uint8),
    }
    yield Runner(partial(qk.conv, job.x, w, stride=job.stride, padding=job.padding, bias=job.bias, **x, **out))


def rows(job: Rows, threads: int) -> Iterator[Runner]:
    operands = {"softmax": (), "rms_norm": (job.gain,), "layer_norm": (job.gain, job.bias)}[job.op]
    options = {} if job.op == "softmax" else {"eps": job.eps}
    out = np.empty(job.x.shape, np.float32 if job.out_scale is None else np.int8)
    yield Runner(partial(getattr(qk, job.op), job.x, *operands, **options, out_scale=job.out_scale, out=out))


def attention(job: Attention, threads: int) -> Iterator[Runner]:
    scales = dict(zip(("k_scale", "v_scale"), job.scales or (), strict=False))
    yield Runner(
        partial(
            qk.attention,
            job.q,
            job.k,
            job.v,
            causal=job.causal,
            compute=job.compute,
            **scales,
            out=np.empty_like(job.q),
        )
    )


def expression(job: Expression, threads: int) -> Iterator[Runner]:
    out = np.empty(np.broadcast_shapes(*map(np.shape, job.values.values())), np.float32)
    yield Runner(partial(qk.fuse(job.function()), *job.values.values(), out=out))


def blocks(job: Blocks, threads: int) -> Iterator[Runner]:
    w, name = qk.from_gguf(job.tensor), job.tensor.name
    group = 256 if name.endswith(("_K", "_XS")) else 32  # as ggml's
    yield Runner(
        partial(
            qk.matmul, job.x, w, compute="int8", x_group_size=group, out=np.empty((len(job.x), w.shape[1]), np.float32)
        )
    )


def cast(job: Cast, threads: int) -> Iterator[Runner]:
    function = qk.dequantize if job.dtype is np.float32 else qk.quantize
    yield Runner(partial(function, job.x, job.scale, out=np.empty(job.x.shape, job.dtype)))
