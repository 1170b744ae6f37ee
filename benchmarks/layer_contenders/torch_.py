"""PyTorch eager: quantized convolution, norms and fused attention."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as functional
from contenders import Runner
from contenders.torch_ import runner, tensor
from layer_jobs import Attention, Cast, Conv, Rows

set_threads = torch.set_num_threads


def conv(job: Conv, threads: int) -> Iterator[Runner]:
    x_scale, w_scale, out_scale = job.scales
    x = torch._make_per_tensor_quantized_tensor(tensor(job.x), float(x_scale), job.zero_points[0]).permute(0, 3, 1, 2)
    zeros = torch.zeros(len(w_scale), dtype=torch.long)
    w = torch._make_per_channel_quantized_tensor(
        tensor(job.codes).permute(0, 3, 1, 2).contiguous(), tensor(w_scale).double(), zeros, 0
    )
    bias = tensor((job.bias * x_scale * w_scale).astype(np.float32))
    packed = torch.ops.quantized.conv2d_prepack(w, bias, [job.stride] * 2, [job.padding] * 2, [1, 1], job.groups)
    run = partial(torch.ops.quantized.conv2d, x, packed, float(out_scale), job.zero_points[1])
    yield Runner(run, lambda: run().int_repr().permute(0, 2, 3, 1).numpy())


def rows(job: Rows, threads: int) -> Iterator[Runner]:
    x, gain, bias = map(tensor, (job.x, job.gain, job.bias))
    run = {
        "softmax": partial(torch.softmax, x, -1),
        "layer_norm": partial(functional.layer_norm, x, gain.shape, gain, bias, job.eps),
        "rms_norm": partial(functional.rms_norm, x, gain.shape, gain, job.eps),
    }[job.op]
    yield runner(
        run if job.out_scale is None else lambda: torch.quantize_per_tensor(run(), job.out_scale, 0, torch.qint8)
    )


def attention(job: Attention, threads: int) -> Iterator[Runner]:
    for dtype in (torch.float32, torch.bfloat16)[: 1 + (job.compute != "f32")]:
        q, k, v = (tensor(x)[None].to(dtype) for x in (job.q, *job.real()))
        yield runner(partial(functional.scaled_dot_product_attention, q, k, v, is_causal=job.causal, enable_gqa=True))
        if not job.causal:  # heads that share their keys, as rows of one product
            yield runner(
                partial(functional.scaled_dot_product_attention, q.reshape(1, k.shape[1], -1, k.shape[3]), k, v)
            )


def cast(job: Cast, threads: int) -> Iterator[Runner]:
    if job.dtype is np.float32:
        codes = tensor(job.x.view(np.uint8)).view(torch.float8_e4m3fn)
        yield runner(lambda: codes.float().mul_(job.scale))
    else:
        x = tensor(job.x)
        yield runner(lambda: (x / job.scale).clamp_(-448, 448).to(torch.float8_e4m3fn))
