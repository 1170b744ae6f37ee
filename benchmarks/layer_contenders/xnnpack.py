"""XNNPACK, as LiteRT's default CPU delegate running a one-operator model."""

from collections.abc import Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from contenders import Runner
from contenders.xnnpack import make, run_operator
from layer_jobs import Conv, Rows


def conv(job: Conv, threads: int) -> Iterator[Runner]:
    """It takes int8, and pads only as TensorFlow does, so a strided case is padded before the clock starts."""
    (x_scale, w_scale, out_scale), (x_zero, out_zero) = job.scales, (zero - 128 for zero in job.zero_points)
    x, padding = (job.x ^ 128).view(np.int8), schema.Padding.SAME
    if job.stride > 1:
        x, padding = (
            np.pad(x, [(0, 0), (job.padding,) * 2, (job.padding,) * 2, (0, 0)], constant_values=x_zero),
            schema.Padding.VALID,
        )
    depthwise, fields = job.codes.shape[-1] == 1, {"padding": padding, "strideW": job.stride, "strideH": job.stride}
    name, kind = ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions") if depthwise else ("CONV_2D", "Conv2DOptions")
    options = make(getattr(schema, f"{kind}T"), **fields, **({"depthMultiplier": 1} if depthwise else {}))
    w = job.codes.transpose(3, 1, 2, 0).copy() if depthwise else job.codes
    constants, out = (
        [(w, w_scale, 0), (job.bias, x_scale * w_scale, 0)],
        (np.empty(job.shape, np.int8), out_scale, out_zero),
    )
    made = run_operator(
        name,
        [(x, x_scale, x_zero)],
        constants,
        out,
        threads,
        builtinOptionsType=getattr(schema.BuiltinOptions, kind),
        builtinOptions=options,
    )
    yield Runner(made.run, lambda: made.result().view(np.uint8) ^ 128)


def rows(job: Rows, threads: int) -> Iterator[Runner]:
    if job.op == "softmax" and job.out_scale is None:
        options = {
            "builtinOptionsType": schema.BuiltinOptions.SoftmaxOptions,
            "builtinOptions": make(schema.SoftmaxOptionsT, beta=1.0),
        }
        yield run_operator("SOFTMAX", [(job.x, None, 0)], [], (job.x, None, 0), threads, **options)
