"""ONNX Runtime: one node, channels last, with constant parameters and pre-bound buffers."""

from collections.abc import Iterator

import numpy as np
from contenders import Runner
from contenders.onnxruntime_ import node
from layer_jobs import Attention, Conv, Rows


def conv(job: Conv, threads: int) -> Iterator[Runner]:
    (x_scale, w_scale, out_scale), (x_zero, out_zero) = job.scales, map(np.uint8, job.zero_points)
    w, zeros = job.codes.transpose(0, 3, 1, 2).copy(), np.zeros(len(w_scale), np.int8)
    constants = {
        "xs": x_scale,
        "xz": x_zero,
        "w": w,
        "ws": w_scale,
        "wz": zeros,
        "ys": out_scale,
        "yz": out_zero,
        "b": job.bias,
    }
    shape = {"strides": [job.stride] * 2, "pads": [job.padding] * 4, "group": job.groups, "channels_last": 1}
    yield node(
        "QLinearConv", {"x": job.x}, constants, np.empty(job.shape, np.uint8), threads, domain="com.microsoft", **shape
    )


def rows(job: Rows, threads: int) -> Iterator[Runner]:
    if job.out_scale is not None:
        return
    x, out = {"x": job.x}, np.empty_like(job.x)
    if job.op == "softmax":
        yield node("Softmax", x, {}, out, threads)
    elif job.op == "layer_norm":
        yield node("LayerNormalization", x, {"g": job.gain, "b": job.bias}, out, threads, epsilon=job.eps)
    else:
        yield node("SimplifiedLayerNormalization", x, {"g": job.gain}, out, threads, epsilon=job.eps)


def attention(job: Attention, threads: int) -> Iterator[Runner]:
    """Its inputs are (1, tokens, heads * D). Heads that share their keys become rows, or get copies."""
    k, v = job.real()
    q = job.q if job.causal else job.q.reshape(len(k), -1, k.shape[-1])
    k, v = (np.repeat(x, len(q) // len(x), 0) for x in (k, v))
    flat = {
        name: np.ascontiguousarray(x.swapaxes(0, 1)).reshape(1, x.shape[1], -1)
        for name, x in zip("qkv", (q, k, v), strict=False)
    }
    out = np.empty_like(flat["q"])
    for feeds in (flat, flat | {"k": k[None], "v": v[None]}):
        made = node(
            "MultiHeadAttention",
            feeds,
            {},
            out,
            threads,
            domain="com.microsoft",
            num_heads=len(q),
            unidirectional=int(job.causal),
        )
        yield Runner(made.run, lambda: out.reshape(q.shape[1], len(q), -1).swapaxes(0, 1))
