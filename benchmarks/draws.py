"""Random calls of the elementwise functions, the conversions and matmul, for the cliff finder."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import limits
import numpy as np
from ml_dtypes import bfloat16

import qkernels as qk

FLOATS = [np.float32, np.float32, np.float16, bfloat16]
BYTES = [np.int8, np.uint8]
TYPES = [*FLOATS, *BYTES, *BYTES, np.int16, np.uint16, np.int32, np.bool_]
# What a step costs at the least, in multiply-adds.
STEPS = {"add": 1, "sub": 1, "mul": 1, "max": 1, "gt": 1, "div": 6, "relu": 1, "abs": 1, "gelu": 12, "sigmoid": 12}


class Draw(NamedTuple):
    call: Callable[..., Any]
    text: str
    inputs: list[Any]
    arithmetic_seconds: float = 0
    takes_out: bool = True


class Drawer:
    def __init__(self, seed: int, index: int, most: float) -> None:
        self.rng, self.most, self.notes = np.random.default_rng([seed, index]), most, []

    def pick(self, options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def about(self, low: float, high: float) -> int:
        """Each power of two in between is as likely."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(max(low, high)))))

    def shape(self) -> tuple[int, ...]:
        size = self.about(16, self.most)
        inner = [self.pick([2, 3, 3, 7, 16, 28, 49, 64, 100, 256, 768, 1000]) for _ in range(self.rng.integers(4))]
        while math.prod(inner) > size:
            inner.pop()
        return (round(size / math.prod(inner)), *inner)

    def array(self, shape: tuple[int, ...], dtype: Any, broadcasts: bool = False) -> np.ndarray:
        if broadcasts and self.rng.random() < 0.5:
            shape = tuple(self.pick([1, length]) for length in shape)
        layout = self.pick(
            ["plain"] * 8 + ["transposed", "transposed", "cropped", "stepped", "reversed", "unaligned", "swapped"]
        )
        order = self.rng.permutation(len(shape)) if layout == "transposed" else np.arange(len(shape))
        stored = [shape[axis] for axis in order]
        stored[-1] = {"cropped": stored[-1] + 2, "stepped": stored[-1] * 2}.get(layout, stored[-1])
        dtype = np.dtype(dtype).newbyteorder("S" if layout == "swapped" and np.dtype(dtype).kind != "V" else "=")
        x = np.ndarray(
            stored, dtype, np.empty(math.prod(stored) * dtype.itemsize + 1, np.uint8), int(layout == "unaligned")
        )
        x[...] = np.resize(self.rng.uniform(1, 7, 4099).astype(dtype), stored)
        x = x[
            ...,
            {"cropped": slice(1, -1), "stepped": slice(0, None, 2), "reversed": slice(None, None, -1)}.get(
                layout, slice(None)
            ),
        ]
        shown = {"plain": "", "transposed": f" transposed{order}"}.get(layout, f" {layout}")
        self.notes.append(f"{dtype.name}{list(shape)}{shown}")
        return x.transpose(np.argsort(order))

    def parameters(self, shape: tuple[int, ...], may_group: bool = True) -> tuple[Any, Any, dict[str, Any]]:
        axis, group_size = int(self.rng.integers(len(shape))), self.pick([16, 32, 128])
        form = self.pick(["tensor", "axis", "group" if may_group and shape[axis] >= group_size else "axis"])
        sizes = {
            "tensor": (),
            "axis": shape[axis],
            "group": (*shape[:axis], -(-shape[axis] // group_size), *shape[axis + 1 :]),
        }[form]
        keywords = {"tensor": {}, "axis": {"axis": axis}, "group": {"axis": axis, "group_size": group_size}}[form]
        zero_point = self.pick([0, 3, self.rng.integers(0, 5, sizes, np.uint8)])
        self.notes.append(f"{keywords} zero point {np.shape(zero_point) or zero_point}")
        return self.rng.uniform(0.05, 0.1, sizes).astype(np.float32), zero_point, keywords

    def draw(
        self, function: Any, *arguments: Any, cost: float = 1, takes_out: bool = True, more: Any = (), **keywords: Any
    ) -> Draw:
        inputs = [x for x in (*arguments, *more) if isinstance(x, np.ndarray)]
        arithmetic = cost * max(x.size for x in inputs) / limits.peak("f32")
        text = f"{function.__name__} {', '.join(self.notes)}"
        return Draw(partial(function, *arguments, **keywords), text, inputs, arithmetic, takes_out)

    def chain(self) -> Draw:
        shape, types = self.shape(), self.pick([TYPES, [self.pick(TYPES)]])
        names = [self.pick(list(STEPS)) for _ in range(self.pick([1, 1, 1, 2, 3, 8]))]
        x = self.array(shape, self.pick(types))
        steps = [
            (name,) if name in ("relu", "abs", "gelu", "sigmoid") else (name, self.array(shape, self.pick(types), True))
            for name in names
        ]
        self.notes.append(" ".join(names))
        keywords = {
            "post_ops": steps[1:],
            "out_dtype": self.pick([None, self.pick(TYPES)]),
            "cost": sum(map(STEPS.get, names)),
        }
        keywords["more"] = [step[-1] for step in steps[1:]]
        if len(steps[0]) == 1:
            return self.draw(qk.unary, names[0], x, **keywords)
        pair = self.pick([(x, steps[0][1]), (steps[0][1], x)])
        if self.rng.random() < 0.1:
            return self.draw(qk.select, self.array(shape, np.bool_, True), *pair, **keywords)
        return self.draw(qk.binary, names[0], *pair, **keywords)

    def quantized(self) -> Draw:
        shape, function = self.shape(), self.pick([qk.ele_qmul, qk.ele_qadd, qk.ele_qsub])
        a, b = self.array(shape, self.pick(BYTES)), self.array(shape, self.pick(BYTES), True)
        scale, zero_point, keywords = self.parameters(shape, False)
        return self.draw(function, a, b, scale, 0.1, 0.2, lhs_zero_point=zero_point, cost=4, **keywords)

    def conversion(self) -> Draw:
        shape, code, real = self.shape(), self.pick([*BYTES, *BYTES, np.int16, "int4"]), self.pick(FLOATS)
        function = self.pick([qk.quantize, qk.dequantize, qk.requantize, qk.reorder, qk.choose_qparams])
        if function is qk.reorder:
            return self.draw(
                function, self.array(shape, self.pick(TYPES)), out_dtype=self.pick([None, self.pick(TYPES)])
            )
        scale, zero_point, keywords = self.parameters(shape, function is not qk.requantize)
        if function is qk.choose_qparams:
            return self.draw(function, self.array(shape, real), code, takes_out=False, **keywords)
        if function is qk.requantize:
            return self.draw(
                function,
                self.array(shape, np.int32),
                *qk.quantize_multiplier(scale),
                zero_point,
                out_dtype=code,
                cost=6,
                **keywords,
            )
        source, result = (real, code) if function is qk.quantize else (code, real)
        return self.draw(function, self.array(shape, source), scale, zero_point, out_dtype=result, cost=2, **keywords)

    def weights(self) -> Draw:
        while True:
            rows, k, n = (
                round(math.exp(self.rng.uniform(0, math.log(top)))) * unit
                for top, unit in ((2048, 1), (256, 32), (1000, 8))
            )
            if rows * k * n <= 100 * self.most and k * n <= self.most:
                break
        bits, group_size = self.pick([4, 8]), self.pick([None, 16, 32, 128])
        self.notes.append(f"w{bits}[{k}, {n}] group {group_size}")
        if self.rng.random() < 0.1:
            function, dtype = self.pick([(qk.pack_weights, np.int8), (qk.quantize_weights, self.pick(FLOATS))])
            return self.draw(
                function, self.array((k, n), dtype), bits=bits, group_size=group_size, cost=8, takes_out=False
            )
        scale, zero_point, _ = self.parameters((1,), False)
        shape = (-(-k // (group_size or k)), n)
        zero_point = np.resize(np.uint8([1, 2, 3]), shape) if np.any(zero_point) else 0
        w = qk.pack_weights(
            np.resize(np.arange(13, dtype=np.uint8), (k, n)),
            np.resize(scale, shape),
            zero_point,
            bits=bits,
            group_size=group_size,
        )
        compute, steps = (
            self.pick(["f32", "int16", "bf16", "int8"]),
            self.pick([[], [], ["relu"], [("add", 1.0), "gelu"]]),
        )
        x = self.array((rows, k), self.pick([*FLOATS, *BYTES]))
        call, text = (
            partial(qk.matmul, x, w, compute=compute, post_ops=steps),
            f"matmul {', '.join(self.notes)}, {compute}, {steps}",
        )
        return Draw(call, text, [x, w], rows * k * n / limits.peak("int8" if x.dtype in BYTES else compute))
