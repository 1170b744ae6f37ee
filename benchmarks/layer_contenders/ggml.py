"""ggml as llama.cpp runs it: weights repacked where it has a kernel for that, and flash attention."""

import ctypes as c
from collections.abc import Iterator
from functools import partial
from typing import Any

import gguf
import numpy as np
from contenders import Runner
from contenders.ggml import F32, Q8_0, Params, lib, new, repack_buffer_type, transfer
from jobs import Array
from layer_jobs import Attention, Blocks

F16 = 1


def tensor(context: Any, kind: int, shape: tuple[int, ...]) -> Any:
    return new(f"new_tensor_{len(shape)}d", context, kind, *map(c.c_int64, reversed(shape)))


def start(threads: int) -> tuple[Any, Any]:
    backend = new("backend_cpu_init")
    lib.ggml_backend_cpu_set_n_threads(backend, threads)
    return backend, new("init", Params(1 << 20, None, True))


def finish(backend: Any, context: Any, y: Any, inputs: list[tuple[Any, Array]], shape: tuple[int, ...]) -> Runner:
    graph = new("new_graph", context)
    new("backend_alloc_ctx_tensors", context, backend)
    for target, values in inputs:
        transfer("set", target, np.ascontiguousarray(values))
    lib.ggml_build_forward_expand(graph, y)
    return Runner(
        partial(lib.ggml_backend_graph_compute, backend, graph),
        partial(transfer, "get", y, np.empty(shape, np.float32)),
    )


def blocks(job: Blocks, threads: int) -> Iterator[Runner]:
    shape = len(job.tensor.data), job.x.shape[1]
    for repacked in (False, True):
        (backend, live), stored = start(threads), new("init", Params(1 << 20, None, True))
        w, x = tensor(stored, int(job.tensor.tensor_type), shape), tensor(live, F32, job.x.shape)
        new(
            "backend_alloc_ctx_tensors_from_buft",
            stored,
            repack_buffer_type(backend) if repacked else new("backend_cpu_buffer_type"),
        )
        y = new("mul_mat", live, w, x)
        if not repacked or has_repacked_kernel(w):
            yield finish(backend, live, y, [(w, job.tensor.data), (x, job.x)], (len(job.x), shape[0]))


def has_repacked_kernel(w: Any) -> bool:
    """Allocation sets the tensor's `extra`, the last field before 8 bytes of padding."""
    lib.ggml_tensor_overhead.restype = c.c_size_t
    return bool(c.c_void_p.from_address(w.value + lib.ggml_tensor_overhead() - 32 - 16).value)


def attention(job: Attention, threads: int) -> Iterator[Runner]:
    heads, queries, width = job.q.shape
    for kind in (F32,) if job.compute == "f32" else (F16, Q8_0)[: 1 + bool(job.scales)]:
        backend, live = start(threads)
        encode = partial(gguf.quantize, qtype=gguf.GGMLQuantizationType(kind))
        inputs = [
            (tensor(live, F32, job.q.shape), job.q),
            *((tensor(live, kind, x.shape), encode(x)) for x in job.real()),
        ]
        mask = np.triu(np.full((queries, job.k.shape[1]), -np.inf, np.float16), 1)
        masks = [(tensor(live, F16, mask.shape), mask)] if job.causal else []
        operands = [t for t, _ in inputs + masks] + [None] * (not masks)
        y = new("flash_attn_ext", live, *operands, c.c_float(width**-0.5), c.c_float(0), c.c_float(0))
        made = finish(backend, live, y, inputs + masks, (queries, heads, width))
        yield Runner(made.run, lambda made=made: made.result().swapaxes(0, 1))
