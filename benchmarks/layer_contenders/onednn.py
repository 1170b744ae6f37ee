"""oneDNN through its C API, channels last, with weights reordered ahead of time."""

import ctypes as c
from collections.abc import Iterator

import numpy as np
from contenders import Runner
from contenders.onednn import (
    ANY_FORMAT,
    DST,
    QUERY_WEIGHTS,
    SCALES,
    SRC,
    TYPES,
    WEIGHTS,
    ZERO_POINTS,
    aligned_memory,
    call,
    create,
    describe,
    dims,
    engine,
    lib,
    primitive,
)
from layer_jobs import Conv, Rows

BIAS, SCALE, SHIFT, INFERENCE, DIRECT, ACCURATE = 41, 51, 52, 96, 1, 0x30000
USE_SCALE, USE_SHIFT, RMS_NORM = 2, 4, 32
set_threads = lib.omp_set_num_threads


def conv(job: Conv, threads: int) -> Iterator[Runner]:
    out, attr = np.empty(job.shape, np.uint8), create("primitive_attr_create")
    w = job.codes.transpose(0, 3, 1, 2).copy()
    w = w.reshape(job.groups, -1, *w.shape[1:]) if job.groups > 1 else w
    bias = (job.bias * job.scales[0] * job.scales[1]).astype(np.float32)
    args = {SRC: job.x.transpose(0, 3, 1, 2), DST: out.transpose(0, 3, 1, 2), BIAS: bias}
    for arg, scale, mask in zip((SRC, WEIGHTS, DST), job.scales, (0, 3 if job.groups > 1 else 1, 0), strict=False):
        call("primitive_attr_set_scales_mask", attr, arg, mask)
        args[SCALES | arg] = np.atleast_1d(scale)
    for arg, zero in zip((SRC, DST), job.zero_points, strict=False):
        if zero:
            call("primitive_attr_set_zero_points_mask", attr, arg, 0)
            args[ZERO_POINTS | arg] = np.int32([zero])
    free = create("memory_desc_create_with_tag", w.ndim, dims(w.shape), TYPES["int8"], ANY_FORMAT)
    geometry = (dims([value] * 2) for value in (job.stride, 0, job.padding, job.padding))
    operands = describe(args[SRC]), free, describe(bias), describe(args[DST])
    desc = create("convolution_forward_primitive_desc_create", engine, INFERENCE, DIRECT, *operands, *geometry, attr)
    best = c.c_void_p(lib.dnnl_primitive_desc_query_md(desc, QUERY_WEIGHTS, 0))
    args[WEIGHTS] = aligned_memory(best)
    primitive(
        create("reorder_primitive_desc_create", describe(w), engine, best, engine, None), {SRC: w, DST: args[WEIGHTS]}
    )[0]()
    run, name = primitive(desc, args)
    yield Runner(run, lambda: out, name)


def rows(job: Rows, threads: int) -> Iterator[Runner]:
    x, attr = job.x.reshape(-1, job.x.shape[-1]), create("primitive_attr_create")
    out = np.empty(x.shape, np.float32 if job.out_scale is None else np.int8)
    args = {SRC: x, DST: out}
    if job.out_scale is not None:
        call("primitive_attr_set_scales_mask", attr, DST, 0)
        args[SCALES | DST] = np.float32([job.out_scale])
    if job.op == "softmax":
        desc = create(
            "softmax_forward_primitive_desc_create", engine, INFERENCE, ACCURATE, describe(x), describe(out), 1, attr
        )
    else:
        args |= {SCALE: job.gain} | ({SHIFT: job.bias} if job.op == "layer_norm" else {})
        flags = USE_SCALE | (USE_SHIFT if job.op == "layer_norm" else RMS_NORM)
        desc = create(
            "layer_normalization_forward_primitive_desc_create",
            engine,
            INFERENCE,
            describe(x),
            describe(out),
            None,
            c.c_float(job.eps),
            flags,
            attr,
        )
    run, name = primitive(desc, args)
    yield Runner(run, lambda: out, name)
