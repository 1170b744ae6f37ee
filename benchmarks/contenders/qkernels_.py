"""qkernels through its public functions. Its time includes all argument handling."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from jobs import Binary, Convert, Job, QBinary

import qkernels as qk

from . import Runner


def prepare(job: Job, threads: int) -> Iterator[Runner]:
    qk.set_num_threads(threads)
    if isinstance(job, QBinary):
        names = ("lhs_zero_point", "rhs_zero_point", "res_zero_point")
        points = {name: point for name, point in zip(names, job.zero_points, strict=False) if point}
        scales = [scale if scale.ndim else float(scale) for scale in job.scales]
        points |= {"axis": -1} if job.scales[0].ndim else {}
        function = getattr(qk, f"ele_q{job.op}")
        yield Runner(partial(function, job.a, job.b, *scales, **points, out=np.empty_like(job.a)))
    elif isinstance(job, Binary):
        out = np.empty(np.broadcast_shapes(job.a.shape, job.b.shape), job.dtype)
        yield Runner(partial(qk.binary, job.op, job.a, job.b, post_ops=job.post_ops, out=out))
    elif isinstance(job, Convert):
        function = qk.quantize if job.quantizes else qk.dequantize
        params = [p if p.ndim else p.item() for p in (job.scale, job.zero_point)]
        yield Runner(partial(function, job.x, *params, axis=job.axis, out=np.empty(job.x.shape, job.dtype)))
    else:
        out = np.empty((*job.x.shape[:-1], job.codes.shape[1]), job.dtype)
        if job.scale is None:
            yield Runner(partial(qk.matmul, job.x, qk.pack_weights(job.codes), out=out))
            return
        zero = 0 if job.zero_point is None else job.zero_point
        w = qk.pack_weights(job.codes, job.scale, zero, bits=job.bits, group_size=job.group_size)
        yield Runner(
            partial(qk.matmul, job.x, w, compute=job.compute, x_group_size=job.group_size or len(job.codes), out=out)
        )
