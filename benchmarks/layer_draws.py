"""Random calls of the functions that make up the layers of a network, for the cliff finder."""

import math
from functools import partial
from typing import Any

import limits
import numpy as np
from draws import BYTES, FLOATS, Draw, Drawer

import qkernels as qk

SMALL_CODES = ["int8", "int2", "float8_e4m3fn", "float8_e5m2", "float6_e3m2fn", "float4_e2m1fn"]
# Channels and filters of a group, and groups: first layers, dense ones, depthwise ones and narrow groups.
CHANNELS = [(3, 16, 1), (3, 64, 1), (1, 32, 1), (24, 40, 1), (64, 64, 1), (100, 50, 1), (512, 512, 1), (64, 3, 1)]
CHANNELS += [(1, 1, 3), (1, 1, 96), (1, 1, 500), (1, 2, 32), (4, 4, 32), (16, 16, 4), (6, 10, 3)]
# Each with what it costs at the least, in multiply-adds.
EXPRESSIONS = {
    "a * b + a": 2,
    "np.where(a > b, a - b, 0.5 * a * a)": 5,
    "a / (1 + np.exp(-a)) * b": 16,
    "np.clip(np.rint(a * b), -8, 7).astype(np.int8)": 5,
    "(a * b).sum(-1)": 2,
    "a / np.abs(a).max(-1, keepdims=True) + b": 9,
    "np.sqrt(((a - b) ** 2).mean(0))": 3,
}


class LayerDrawer(Drawer):
    def product(self, call: Any, inputs: list[Any], products: float, compute: str, takes_out: bool = True) -> Draw:
        text = f"{getattr(call.func, '__name__', 'Linear')} {', '.join(self.notes)}, {compute}"
        return Draw(call, text, inputs, products / limits.peak(compute), takes_out)

    def matrix_sizes(self) -> tuple[int, int, int]:
        k = 32 * self.about(1, 128)
        n = self.about(8, min(self.most / k, 50_000))
        self.notes.append(f"w[{k}, {n}]")
        return self.about(1, min(30 * self.most / (k * n), 2048)), k, n

    def number_format(self) -> Draw:
        shape, code = self.shape(), self.pick(SMALL_CODES)
        x = self.array(shape, self.pick(FLOATS))
        blocks = {"group_size": self.pick([None, 32, (16, 32)[: len(shape)], (128, 128)[: len(shape)]])}
        choose = {"dtype": code, "scale_dtype": self.pick(["float32", "float8_e8m0fnu"]), **blocks}
        scale, _ = qk.choose_qparams(x, **choose)
        rounding = self.pick(["half_even", "floor", "half_away"]) if code.startswith("int") else "half_even"
        self.notes.append(f"{choose} {rounding}")
        function = self.pick([qk.choose_qparams, qk.quantize, qk.dequantize, qk.fake_quantize])
        if function is qk.choose_qparams:
            return self.draw(function, x, takes_out=False, **choose)
        if function is qk.dequantize:
            return self.draw(function, qk.quantize(x, scale, out_dtype=code, **blocks), scale, cost=4, **blocks)
        keyword = "out_dtype" if function is qk.quantize else "dtype"
        return self.draw(function, x, scale, cost=10, rounding=rounding, **{keyword: code}, **blocks)

    def float_weights(self) -> Draw:
        rows, k, n = self.matrix_sizes()
        dtype = self.pick(["float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
        w = qk.pack_weights(qk.reorder(np.resize(np.float32([1, 2, 3]), (k, n)), out_dtype=dtype))
        x = self.array((rows, k), np.float32)
        self.notes.append(dtype)
        return self.product(partial(qk.matmul, x, w), [x, w], rows * k * n, "f32")

    def search(self) -> Draw:
        rows, k, n = self.matrix_sizes()
        x, w = self.array((rows, k), np.int8), qk.pack_weights(self.rng.integers(-99, 99, (k, n), np.int8))
        return self.product(partial(qk.matmul_top_k, x, w, min(n, 10)), [x, w], rows * k * n, "int8", takes_out=False)

    def pytorch(self) -> Draw:
        import torch

        import qkernels.torch

        torch.set_num_threads(1)
        rows, k, n = self.matrix_sizes()
        layer = qkernels.torch.Linear.from_float(torch.nn.Linear(k, n), bits=self.pick([4, 8]))
        x = torch.ones(rows, k, dtype=self.pick([torch.float32, torch.bfloat16]))
        self.notes.append(f"{rows} rows of {x.dtype}")
        return self.product(partial(layer, x), [x, layer._matrix.packed], rows * k * n, "int8", takes_out=False)

    def rows(self) -> Draw:
        shape = self.shape()
        x = self.array(shape, self.pick([*FLOATS, np.float32, np.int8]))
        function = self.pick([qk.reduce, qk.reduce, qk.softmax, qk.rms_norm, qk.layer_norm, qk.rope])
        if function is qk.reduce:
            op, axis = self.pick(["sum", "mean", "max", "absmax"]), self.pick([None, *range(len(shape))])
            self.notes.append(f"{op} over {axis}")
            return self.draw(function, op, x, axis, takes_out=axis is not None and len(shape) > 1)
        if function is qk.softmax:
            return self.draw(function, x, cost=12)
        row = np.ones(shape[-1], np.float32)
        if function is qk.rope:
            return self.draw(function, x, row[1::2], row[1::2], interleaved=self.pick([False, True]), cost=3)
        return self.draw(function, x, row, cost=4)

    def attention(self) -> Draw:
        width, group, key_heads = self.pick([16, 32, 64, 80, 128, 256]), self.pick([1, 1, 3, 8]), self.pick([1, 4, 12])
        keys = self.about(8, min(self.most / (width * key_heads), 8192))
        queries = self.pick([1, self.about(2, min(keys, 30 * self.most / (keys * width * group * key_heads)))])
        q = self.array((group * key_heads, queries, width), np.float32)
        dtype = self.pick([*FLOATS, np.int8, "float8_e4m3fn"])
        k, v = (self.array((key_heads, keys, width), dtype) for _ in "kv")
        call = partial(qk.attention, q, k, v, k_scale=0.1, v_scale=0.1, compute=self.pick(["f32", "int8"]))
        return self.product(call, [q, k, v], 2 * q.size * keys, "f32")

    def image(self, channels: int, most_pixels: float, axes: int, dtype: Any) -> Any:
        side = max(4, round(self.about(16, most_pixels) ** (1 / axes)))
        return self.array((1, *[side] * axes, channels), dtype)

    def conv(self) -> Draw:
        (channels, filters, groups), axes = self.pick(CHANNELS), self.pick([1, 2, 2, 2, 3])
        taps, stride = self.pick([1, 3, 3, 5, 7][: 3 if axes == 3 else 5]), self.pick([1, 1, 2])
        codes = self.rng.integers(-99, 99, (filters * groups, *[taps] * axes, channels), np.int8)
        most_pixels = min(30 * self.most / codes.size, self.most / (groups * max(channels, filters)))
        x = self.image(channels * groups, most_pixels, axes, self.pick([*BYTES, np.uint8, np.float32]))
        self.notes.append(f"filters {codes.shape}, stride {stride}")
        store = {"out_scale": 0.7} if x.itemsize == 1 else {}
        call = partial(qk.conv, x, qk.pack_filters(codes, 0.01, groups=groups), stride=stride, padding="same", **store)
        products = math.prod(call().shape[:-1]) * codes.size
        return self.product(call, [x, codes], products, "int8" if store else "f32")

    def pool(self) -> Draw:
        channels, axes = self.pick([1, 3, 16, 64, 500]), self.pick([1, 2, 2, 3])
        x = self.image(channels, self.most / channels, axes, self.pick([*BYTES, np.float32]))
        op, size, stride = self.pick(["max", "mean"]), self.pick([2, 3]), self.pick([1, 2, 2])
        self.notes.append(f"{op} of {size}, stride {stride}")
        cost = (size / stride) ** axes
        return self.draw(qk.pool, op, x, size, stride=stride, padding=size // 3, cost=cost)

    def expression(self) -> Draw:
        shape, text = (1, *self.shape()), self.pick(list(EXPRESSIONS))
        a, b = self.array(shape, self.pick([*FLOATS, np.uint8])), self.array(shape, np.float32, broadcasts=True)
        self.notes.append(text)
        return self.draw(qk.fuse(eval(f"lambda a, b: {text}", {"np": np})), a, b, cost=EXPRESSIONS[text])
