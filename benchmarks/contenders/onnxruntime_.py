"""ONNX Runtime: an optimized graph with constant parameters and pre-bound buffers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort
from jobs import Array, Convert, Job, Matmul, QBinary
from onnx import helper, numpy_helper

from . import Runner, pack_nibbles


def node(
    op: str, feeds: dict[str, Array], constants: dict[str, Any], out: Array, threads: int, order: str = "", **attrs: Any
) -> Runner:
    def info(name: str, x: Array) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)

    graph = helper.make_graph(
        [helper.make_node(op, order.split() or [*feeds, *constants], ["y"], **attrs)],
        op,
        [info(*item) for item in feeds.items()],
        [info("y", out)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), options
    )
    binding = session.io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return Runner(partial(session.run_with_iobinding, binding), lambda: out, op)


def matmuls(job: Matmul, threads: int) -> Iterator[Runner]:
    k, n = job.codes.shape
    x = {"x": job.x.reshape(-1, k)}
    out = np.empty((len(x["x"]), n), job.dtype)
    if job.scale is None:
        yield node("MatMulInteger", x, {"w": job.codes}, out, threads)
        return
    if job.compute == "int8" and job.bits == 8 and not job.group_size and job.zero_point is None:
        yield node(
            "DynamicQuantizeMatMul", x, {"w": job.codes, "s": job.scale[0]}, out, threads, domain="com.microsoft"
        )
    block = job.group_size or next(b for b in (128, 64, 32, 16) if k % b == 0)
    pack = pack_nibbles if job.bits == 4 else np.ascontiguousarray
    spread = partial(np.broadcast_to, shape=(k // block, n))
    codes = (
        job.codes if job.zero_point is not None else (job.codes.astype(np.int16) + (1 << job.bits - 1)).astype(np.uint8)
    )
    constants = {"w": pack(codes.T).reshape(n, k // block, -1), "s": spread(job.scale).T.copy()}
    if job.zero_point is not None:
        constants["z"] = pack(spread(job.zero_point).T)
    level = 4 if job.compute == "int8" else 1
    yield node(
        "MatMulNBits",
        x,
        constants,
        out,
        threads,
        domain="com.microsoft",
        K=k,
        N=n,
        bits=job.bits,
        block_size=block,
        accuracy_level=level,
    )


def prepare(job: Job, threads: int) -> Iterator[Runner]:
    if isinstance(job, QBinary) and not job.scales[0].ndim:
        constants = dict(zip(("sa", "sb", "so"), job.scales, strict=False))
        constants |= dict(zip(("za", "zb", "zo"), map(job.a.dtype.type, job.zero_points), strict=False))
        feeds, order = {"a": job.a, "b": job.b}, "a sa za b sb zb so zo"
        yield node(
            f"QLinear{job.op.title()}", feeds, constants, np.empty_like(job.a), threads, order, domain="com.microsoft"
        )
    elif (
        isinstance(job, Convert)
        and job.x.flags.c_contiguous
        and {job.x.dtype.name, np.dtype(job.dtype).name} & {"float32"}
    ):
        op, out = "QuantizeLinear" if job.quantizes else "DequantizeLinear", np.empty(job.x.shape, job.dtype)
        yield node(op, {"x": job.x}, {"s": job.scale, "z": job.zero_point}, out, threads, axis=job.axis or 0)
    elif isinstance(job, Matmul) and job.compute != "bf16":
        yield from matmuls(job, threads)
