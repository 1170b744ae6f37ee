"""Features that the peers' cases leave out. Each is timed beside the calls that it should be compared with."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from cases import data, scales
from numpy import float32 as f32
from numpy import int8 as s8

import qkernels as qk

type Group = tuple[str, dict[str, Callable[[], Any]]]  # the first call is the yardstick


def small_calls() -> Iterator[Group]:
    a, b, out, q = data(16, f32), data(16, f32), data(16, f32), data(16, s8)
    yield "16 elements", {
        "np.add": lambda: np.add(a, b, out=out),
        "binary": lambda: qk.binary("add", a, b, out=out),
        "binary with a scalar": lambda: qk.binary("add", a, 2.0, out=out),
        "ele_qmul": lambda: qk.ele_qmul(q, q, 0.1, 0.2, 0.3, out=q),
        "quantize": lambda: qk.quantize(a, 0.1, out=q),
    }  # fmt: skip


def broadcasts() -> Iterator[Group]:
    for dtype in (f32, s8):
        for shape in ((8, 48, 48, 3), (4, 64, 14, 14)):
            full = data(shape, dtype)
            add = partial(qk.binary, "add", out=np.empty_like(full))
            calls = {"dense": partial(add, full, full.copy())}
            for kept in ("0001", "1110", "0100", "1001", "0110", "1101", "1010"):
                part = data(
                    tuple(length if keep == "1" else 1 for length, keep in zip(shape, kept, strict=True)), dtype
                )
                calls[str(part.shape)] = partial(add, part, full)
            yield f"broadcast to {dtype.__name__}{list(shape)}", calls


def groups() -> Iterator[Group]:
    for shape in ((256, 512), (4096, 4096)):
        x, q = data(shape, f32), data(shape, s8)
        for function, source, out in ((qk.quantize, x, q), (qk.dequantize, q.copy(), x.copy())):
            calls = {"per tensor": partial(function, source, 0.02, out=out)}
            for size in (16, 32, 128):
                calls[f"groups of {size}"] = partial(
                    function, source, scales((shape[0], shape[1] // size)), group_size=size, out=out
                )
            yield f"{function.__name__} {list(shape)}", calls


def number_formats() -> Iterator[Group]:
    for shape in ((128, 1024), (1024, 1024)):
        x, out = data(shape, f32), data(shape, s8)
        quantize = partial(qk.quantize, x, out=out)
        calls = {name: partial(quantize, 0.02, rounding=name) for name in ("half_even", "half_away", "floor")}
        calls["6 bits"] = partial(quantize, 0.02, code_range=(-32, 31))
        calls["blocks of 128 x 128"] = partial(quantize, scales((shape[0] // 128, 8)), group_size=(128, 128))
        calls["FP8"] = partial(qk.quantize, x, 0.02, out=out.view(ml_dtypes.float8_e4m3fn))
        calls["fake_quantize"] = partial(qk.fake_quantize, x, 0.02, out=x.copy())
        yield f"number formats {list(shape)}", calls


def extremes() -> Iterator[Group]:
    for shape, axis in (((100_000,), None), ((4096, 4096), None), ((1024, 1024), 0), ((100_000, 3), 1)):
        x, others = data(shape, f32), None if axis is None else 1 - axis
        yield f"choose_qparams {list(shape)}, axis {axis}", {
            "min and max": lambda x=x, others=others: (x.min(others), x.max(others)),
            "choose_qparams": partial(qk.choose_qparams, x, axis=axis),
        }  # fmt: skip


def activations() -> Iterator[Group]:
    x = data(100_000, f32)
    for name in ("gelu", "silu", "tanh", "sigmoid", "exp"):
        calls = {}
        with suppress(ImportError):
            import torch

            torch.set_num_threads(1)
            function = getattr(torch, name, None) or getattr(torch._C._nn, name)
            calls["torch"] = partial(function, torch.from_numpy(x), out=torch.empty(len(x)))
        yield f"{name} of 100,000", calls | {"unary": partial(qk.unary, name, x, out=np.empty_like(x))}


def products() -> Iterator[Group]:
    x, w, out = data((1600, 640), f32), data((640, 1920), f32), data((1600, 1920), f32)
    plain, zero = (qk.quantize_weights(w, symmetric=symmetric) for symmetric in (True, False))
    grouped = qk.quantize_weights(w, group_size=32, symmetric=True)
    yield (
        "1600x640x1920",
        {"BLAS": partial(np.matmul, x, w, out=out), "int16": partial(qk.matmul, x, plain, compute="int16", out=out)},
    )
    for rows in (1, 16, 1600):
        multiply = partial(qk.matmul, x[:rows], out=out[:rows])
        yield (
            f"{rows}x640x1920, f32",
            {
                name: partial(multiply, w)
                for name, w in (("plain", plain), ("zero points", zero), ("groups of 32", grouped))
            },
        )


def packing() -> Iterator[Group]:
    w, codes = data((4096, 4096), f32), data((4096, 4096), s8) >> 4
    for bits in (8, 4):
        yield (
            f"16.8 MB of codes to {bits} bits",
            {
                "(K, N)": partial(qk.pack_weights, codes, bits=bits),
                "transposed": partial(qk.pack_weights, codes.T, bits=bits),
            },
        )
        quantize = partial(qk.quantize_weights, bits=bits)
        yield f"67 MB of floats to {bits} bits", {
            "(K, N)": partial(quantize, w),
            "transposed": partial(quantize, w.T),
            "symmetric (K, N)": partial(quantize, w, symmetric=True),
            "symmetric transposed": partial(quantize, w.T, symmetric=True),
        }  # fmt: skip


def other_conversions() -> Iterator[Group]:
    acc, out = data((56, 56, 64), np.int32), data((56, 56, 64), s8)
    per_channel = qk.quantize_multiplier(scales(64))
    yield "requantize [56, 56, 64]", {
        "cast only": partial(qk.reorder, acc, out=out),
        "per tensor": partial(qk.requantize, acc, *qk.quantize_multiplier(0.02), out=out),
        "per channel, double": partial(qk.requantize, acc, *per_channel, rounding="double", out=out),
    }  # fmt: skip
    for shape, dtype in (((3, 224, 224), np.uint8), ((64, 56, 56), f32)):
        planar = data(shape, dtype)
        pixels = planar.transpose(1, 2, 0).copy()
        yield f"reorder {dtype.__name__}{list(shape)}", {
            "NumPy to NHWC": partial(np.copyto, pixels, planar.transpose(1, 2, 0)),
            "to NHWC": partial(qk.reorder, planar.transpose(1, 2, 0), out=pixels),
            "to NCHW": partial(qk.reorder, pixels.transpose(2, 0, 1), out=planar),
        }  # fmt: skip


FEATURES = [
    small_calls,
    broadcasts,
    groups,
    number_formats,
    extremes,
    activations,
    other_conversions,
    products,
    packing,
]
