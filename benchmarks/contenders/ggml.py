"""ggml as llama.cpp runs it: Q8_0 and Q4_0 weights, repacked where it has a repacked kernel."""

import ctypes as c
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jobs import Array, Job, Matmul

from . import Runner

lib = c.CDLL(str(Path(sysconfig.get_path("platlib"), "llama_cpp/lib/libggml-cpu.so")))
F32, Q4_0, Q8_0 = 0, 2, 8


class Params(c.Structure):
    _fields_ = [("size", c.c_size_t), ("buffer", c.c_void_p), ("no_alloc", c.c_bool)]


def new(name: str, *args: Any) -> c.c_void_p:
    function = getattr(lib, f"ggml_{name}")
    function.restype = c.c_void_p
    return c.c_void_p(function(*args))


def blocks(job: Matmul) -> Array:
    """Per 32 weights: a float16 scale, then the codes."""
    k, n = job.codes.shape
    codes = job.codes.T.reshape(n, k // 32, 32)
    if job.bits == 4:
        codes = (codes + 8).astype(np.uint8)
        codes = codes[..., :16] | codes[..., 16:] << 4
    scale = np.repeat(job.scale, k // 32 // len(job.scale), 0).T.astype(np.float16, order="C")
    return np.ascontiguousarray(np.concatenate([scale[..., None].view(np.uint8), codes.view(np.uint8)], -1))


def transfer(direction: str, tensor: c.c_void_p, x: Array) -> Array:
    getattr(lib, f"ggml_backend_tensor_{direction}")(
        tensor, c.c_void_p(x.ctypes.data), c.c_size_t(0), c.c_size_t(x.nbytes)
    )
    return x


def repack_buffer_type(backend: c.c_void_p) -> c.c_void_p:
    address = new("backend_reg_get_proc_address", new("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    types = c.CFUNCTYPE(c.POINTER(c.c_void_p), c.c_void_p)(address.value)(new("backend_get_device", backend))
    return c.c_void_p(types[0])


def prepare(job: Job, threads: int) -> Iterator[Runner]:
    if not isinstance(job, Matmul) or job.compute != "int8" or job.zero_point is not None or len(job.codes) % 32:
        return
    (k, n), backend = job.codes.shape, new("backend_cpu_init")
    lib.ggml_backend_cpu_set_n_threads(backend, threads)
    x = job.x.reshape(-1, k)
    stored, live = (new("init", Params(1 << 20, None, True)) for _ in range(2))
    w = new("new_tensor_2d", stored, Q4_0 if job.bits == 4 else Q8_0, c.c_int64(k), c.c_int64(n))
    source = new("new_tensor_2d", live, F32, c.c_int64(k), c.c_int64(len(x)))
    y, graph = new("mul_mat", live, w, source), new("new_graph", live)
    repacked = job.bits == 4 and n % 8 == 0
    new(
        "backend_alloc_ctx_tensors_from_buft",
        stored,
        repack_buffer_type(backend) if repacked else new("backend_cpu_buffer_type"),
    )
    new("backend_alloc_ctx_tensors", live, backend)
    transfer("set", w, blocks(job))
    transfer("set", source, x)
    lib.ggml_build_forward_expand(graph, y)
    result = partial(transfer, "get", y, np.empty((len(x), n), np.float32))
    output = np.ctypeslib.as_array(c.cast(new("get_data", y), c.POINTER(c.c_float)), (len(x), n))
    run = partial(lib.ggml_backend_graph_compute, backend, graph)
    yield Runner(run, result, "repacked" * repacked, view=lambda _: output)
