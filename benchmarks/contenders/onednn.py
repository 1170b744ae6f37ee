"""oneDNN through its C API. Primitives are created, and weights reordered, ahead of time."""

import ctypes as c
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jobs import Array, Binary, Convert, Job, Matmul, QBinary

from . import Runner, pack_nibbles

lib = c.CDLL(os.environ.get("ONEDNN_LIBRARY", "libdnnl.so"))
TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6, "int4": 11, "uint4": 12}
OPS = {"add": 0x1FFF0, "mul": 0x1FFF1, "max": 0x1FFF2, "sub": 0x1FFF5, "gt": 0x1FFF7}
SRC, SRC1, DST, WEIGHTS, SCALES, ZERO_POINTS, POST_OP = 1, 2, 17, 33, 4096, 8192, 32768
RELU, ANY_FORMAT, QUERY_IMPL, QUERY_WEIGHTS = 32, 1, 8, 131
lib.dnnl_primitive_desc_query_md.restype = c.c_void_p


class Arg(c.Structure):
    _fields_ = [("index", c.c_int), ("memory", c.c_void_p)]


class Unsupported(Exception):
    pass


def call(name: str, *args: Any) -> None:
    if getattr(lib, f"dnnl_{name}")(*args):
        raise Unsupported(name)


def create(name: str, *args: Any) -> c.c_void_p:
    handle = c.c_void_p()
    call(name, c.byref(handle), *args)
    return handle


engine = create("engine_create", 1, c.c_size_t(0))
stream = create("stream_create", engine, 1)


def dims(values: Any) -> Any:
    return (c.c_int64 * 12)(*values)


def describe(x: Array) -> c.c_void_p:
    strides = dims(max(s // x.itemsize, 1) for s in x.strides)
    return create("memory_desc_create_with_strides", x.ndim, dims(x.shape), TYPES[x.dtype.name], strides)


def memory(x: Array, desc: c.c_void_p | None = None) -> c.c_void_p:
    handle = create("memory_create", desc or describe(x), engine, c.c_void_p(x.ctypes.data))
    handle.owner = x
    return handle


def primitive(desc: c.c_void_p, args: dict[int, Any]) -> tuple[Callable[[], Any], str]:
    held = {i: memory(x) if isinstance(x, np.ndarray) else x for i, x in args.items()}
    array = (Arg * len(held))(*(Arg(i, m) for i, m in held.items()))
    array.owner = held
    name = c.c_char_p()
    call("primitive_desc_query", desc, QUERY_IMPL, 0, c.byref(name))
    run = partial(lib.dnnl_primitive_execute, create("primitive_create", desc), stream, len(held), array)
    return run, name.value.decode()


def aligned(x: Array, ndim: int, channel_last: bool) -> Array:
    """oneDNN wants equal ranks, and calls axis 1 the channel."""
    x = x.reshape((1,) * (ndim - x.ndim) + x.shape) if x.ndim < ndim else x
    return np.moveaxis(x, -1, 1) if channel_last else x


def binary(job: Binary, channel_last: bool, scales: tuple[Any, ...] = (), out: Array | None = None) -> Runner:
    if out is None:
        out = np.empty(np.broadcast_shapes(job.a.shape, job.b.shape), job.dtype)
    fit = partial(aligned, ndim=out.ndim, channel_last=channel_last)
    args, attr, post_ops = (
        {SRC: fit(job.a), SRC1: fit(job.b), DST: fit(out)},
        create("primitive_attr_create"),
        create("post_ops_create"),
    )
    for i, (op, *operand) in enumerate(job.post_ops):
        if op == "relu":
            call("post_ops_append_eltwise", post_ops, RELU, c.c_float(0), c.c_float(0))
            continue
        if op == "shl":
            op, operand = "mul", [2 ** operand[0].astype(np.float32)]
        args[POST_OP * (i + 1) | SRC1] = fit(operand[0])
        call("post_ops_append_binary", post_ops, OPS[op], describe(fit(operand[0])))
    call("primitive_attr_set_post_ops", attr, post_ops)
    for arg, scale in zip((SRC, SRC1), scales, strict=False):
        call("primitive_attr_set_scales_mask", attr, arg, 0)
        args[SCALES | arg] = np.array([scale], np.float32)
    desc = create(
        "binary_primitive_desc_create", engine, OPS[job.op], *(describe(args[i]) for i in (SRC, SRC1, DST)), attr
    )
    run, name = primitive(desc, args)
    return Runner(run, lambda: out, name)


def swapped(job: Binary, channel_last: bool) -> Runner:
    """The usual way round a broadcast or sliced first operand."""
    if job.op not in ("add", "mul", "max"):
        raise Unsupported("not commutative")
    return binary(replace(job, a=job.b, b=job.a), channel_last)


def staged(job: Binary, channel_last: bool) -> Runner:
    """The maintainers' advice for mixed types and layouts: reorder into the result, then work in place."""
    out = np.empty(np.broadcast_shapes(job.a.shape, job.b.shape), job.dtype)
    if job.a.shape != out.shape or not np.can_cast(job.a.dtype, out.dtype):
        raise Unsupported("the reorder would broadcast or lose values")
    desc = create("reorder_primitive_desc_create", describe(job.a), engine, describe(out), engine, None)
    first, _ = primitive(desc, {SRC: job.a, DST: out})
    second = binary(replace(job, a=out), channel_last, out=out)
    return Runner(lambda: (first(), second.run()), second.result, second.note)


def qbinary(job: QBinary, channel_last: bool) -> Runner:
    if any(job.zero_points):
        raise Unsupported("binary has no zero points")
    sa, sb, so = job.scales
    if sa.ndim:
        return binary(Binary("mul", job.a, job.b, job.a.dtype, (("mul", sa * sb / so),)), channel_last)
    scales = (sa * sb / so,) if job.op == "mul" else (sa / so, sb / so)
    return binary(Binary(job.op, job.a, job.b, job.a.dtype), channel_last, scales)


def reorder(job: Convert) -> Runner:
    out, attr = np.empty(job.x.shape, job.dtype), create("primitive_attr_create")
    side = DST if job.quantizes else SRC
    args = {SRC: job.x, DST: out, SCALES | side: job.scale.reshape(-1)}
    call("primitive_attr_set_scales_mask", attr, side, 0 if job.axis is None else 1 << job.axis)
    if job.zero_point.any():
        call("primitive_attr_set_zero_points_mask", attr, side, 0 if job.axis is None else 1 << job.axis)
        args[ZERO_POINTS | side] = job.zero_point.reshape(-1).astype(np.int32)
    run, name = primitive(
        create("reorder_primitive_desc_create", describe(job.x), engine, describe(out), engine, attr), args
    )
    return Runner(run, lambda: out, name)


def matmul(job: Matmul) -> Runner:
    x, shape = job.x.reshape(-1, job.x.shape[-1]), dims(job.codes.shape)
    out, attr = np.empty((len(x), job.codes.shape[1]), job.dtype), create("primitive_attr_create")
    args = {SRC: x, DST: out}
    if job.scale is not None:
        call("primitive_attr_set_fpmath_mode_v2", attr, int(job.compute == "bf16"), 1)
        layout = (3, 2, dims((job.group_size, 1))) if job.group_size else (2, 0, None)
        for kind, flag, param in (("scales", SCALES, job.scale), ("zero_points", ZERO_POINTS, job.zero_point)):
            if param is not None:
                call(f"primitive_attr_set_{kind}", attr, WEIGHTS, *layout, TYPES[param.dtype.name])
                args[flag | WEIGHTS] = param
    kind = TYPES[job.codes.dtype.name.replace("8", str(job.bits))]
    free = create("memory_desc_create_with_tag", 2, shape, kind, ANY_FORMAT)
    desc = create("matmul_primitive_desc_create", engine, describe(x), free, None, describe(out), attr)
    plain = create("memory_desc_create_with_strides", 2, shape, kind, None)
    best = c.c_void_p(lib.dnnl_primitive_desc_query_md(desc, QUERY_WEIGHTS, 0))
    args[WEIGHTS] = aligned_memory(best)
    run, name = primitive(desc, args)
    if name.startswith("ref"):
        raise Unsupported("the reference matmul takes minutes")
    source = memory(job.codes if job.bits == 8 else pack_nibbles(job.codes), plain)
    primitive(
        create("reorder_primitive_desc_create", plain, engine, best, engine, None), {SRC: source, DST: args[WEIGHTS]}
    )[0]()
    return Runner(run, lambda: out, name)


def aligned_memory(desc: c.c_void_p) -> c.c_void_p:
    lib.dnnl_memory_desc_get_size.restype = c.c_size_t
    buffer = np.empty(lib.dnnl_memory_desc_get_size(desc) + 64, np.uint8)
    return memory(buffer[-buffer.ctypes.data % 64 :], desc)


def prepare(job: Job, threads: int) -> Iterator[Runner]:
    lib.omp_set_num_threads(threads)
    if isinstance(job, Matmul):
        ways = [partial(matmul, job)]
    elif isinstance(job, Convert):
        ways = [partial(reorder, job)]
    else:
        orders = (False, True) if max(job.a.ndim, job.b.ndim) > 2 else (False,)
        kinds = (qbinary,) if isinstance(job, QBinary) else (binary, swapped, staged)
        ways = [partial(kind, job, order) for kind in kinds for order in orders]
    for way in ways:
        try:
            yield way()
        except Unsupported:
            continue
