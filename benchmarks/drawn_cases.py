"""The kinds of work in `cases.py`, in shapes and types that a seed draws, so that no tuning can aim at them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from cases import (
    bf16,
    convert,
    f16,
    f32,
    integer_matmul,
    matmul,
    normalize,
    pair,
    qbinary,
    rescale,
    residual_relu,
    s8,
    s32,
    u8,
    view,
)
from jobs import Job

type Case = tuple[str, partial[Job]]


class Drawer:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def about(self, count: float, unit: int = 1) -> int:
        """A multiple of `unit`, within a factor of two."""
        return unit * max(1, round(count * 2 ** self.rng.uniform(-1, 1) / unit))

    def image(self, elements: float, channels_first: bool = False) -> tuple[int, ...]:
        channels = self.pick(24, 32, 40, 72, 96, 128, 144, 192, 320, 512)
        side = round((self.about(elements) / channels) ** 0.5) + 1
        return (1, channels, side, side) if channels_first else (1, side, side, channels)

    def qmul(self) -> Iterator[Case]:
        for elements in (1e3, 1.3e5, 4e6, 5e7):
            yield "flat", partial(qbinary, "mul", self.about(elements), self.pick(s8, s8, u8))
        yield "zero-points", partial(qbinary, "mul", self.image(2e5), u8)
        shape = self.image(2e5)
        yield "gate", partial(qbinary, "mul", shape, self.pick(s8, u8), (1, 1, 1, shape[-1]))
        shape = self.image(2e5)
        yield "per-channel", partial(qbinary, "mul", shape, channels=shape[-1])
        yield "add", partial(qbinary, "add", self.image(2e5), self.pick(s8, u8))

    def binary(self) -> Iterator[Case]:
        yield "rescale", partial(rescale, (1, self.about(6), self.about(6), self.about(16, 4)), s32, s32)
        yield "rescale", partial(rescale, self.image(3e6), self.pick(s8, u8), s32)
        yield "rescale", partial(rescale, self.image(3e6), s32, self.pick(s32, s8, u8))
        yield "residual", partial(rescale, self.image(3e6), self.pick(s8, u8), self.pick(s8, u8), True)
        yield "shift", partial(rescale, self.image(3e6), self.pick(s8, u8), s32, shift=True)
        shape, code = self.image(2e5, True), self.pick(s8, u8)
        yield "broadcast-src0", partial(pair, "mul", (1, shape[1], 1, 1), shape, (f32, code, code))
        _, channels, *plane = self.image(4e4, True)
        yield "broadcast-both", partial(pair, self.pick("add", "mul", "sub"), (4, 1, *plane), (1, channels, 1, 1))
        yield "normalize", partial(normalize, (1, self.about(240), self.about(240), self.pick(3, 3, 4)))
        yield "residual-relu", partial(residual_relu, (self.about(100), self.about(900, 64)), self.pick(bf16, f16, f32))
        yield "row", partial(view, (3, self.about(40)), lambda x: x[1], self.pick(f32, s8))
        yield "crop", partial(view, self.image(2e5, True), lambda x: x[..., 1:-1, 1:-1], self.pick(s8, u8, f32))
        yield "transposed", partial(view, (self.about(500), self.about(500)), np.transpose, self.pick(f32, f32, s8))
        for elements, dtype in ((self.about(1.3e5), self.pick(s8, u8)), (self.about(4e6), self.pick(f32, bf16))):
            yield "flat", partial(pair, self.pick("add", "sub", "mul", "max"), elements, elements, (dtype,) * 3)

    def convert(self) -> Iterator[Case]:
        for elements in (1e3, 1.3e5):
            yield "quantize", partial(convert, self.about(elements), f32, self.pick(s8, u8))
        yield "quantize-rows", partial(convert, (self.about(1500), self.about(2000, 32)), f32, self.pick(s8, u8), 0)
        yield "quantize-channel-last", partial(convert, self.image(2e5), f32, self.pick(s8, u8), 3)
        yield "quantize-nchw-nhwc", partial(convert, self.image(2e5, True), f32, self.pick(s8, u8), None, (0, 2, 3, 1))
        yield "dequantize", partial(convert, self.about(1.3e5), self.pick(s8, u8), f32)
        yield "dequantize-channel-last", partial(convert, self.image(3e6), self.pick(s8, u8), f32, 3)

    def matmul(self) -> Iterator[Case]:
        # Rows, the side of the weights, their bits, and whether they have groups and zero points.
        kinds = {
            "f32": [(800, 1100, 8, 0, 0), (800, 1100, 8, 1, 1), (16, 1100, 8, 0, 1), (1, 1100, 8, 0, 0),
                    (1, 6000, 8, 0, 0), (1, 6000, 4, 1, 0), (6, 3500, 4, 1, 1)],
            "bf16": [(800, 1100, 8, 0, 0), (16, 1100, 8, 0, 1), (1, 3500, 4, 1, 1)],
            "int8": [(800, 1100, 8, 0, 0), (1, 2000, 8, 1, 0), (1, 6000, 4, 1, 0), (200, 2000, 4, 1, 0),
                     (6, 3500, 4, 1, 1)],
        }  # fmt: skip
        for compute, members in kinds.items():
            for rows, side, bits, grouped, zero in members:
                shape = (self.about(rows) if rows > 1 else 1,), self.about(side, 128), self.about(side, 64)
                yield compute, partial(matmul, *shape, bits, grouped * self.pick(32, 64, 128), bool(zero), compute)
        for rows in (800, 16):
            shape = self.about(rows), self.about(1100, 32), self.about(1100, 32)
            yield "exact", partial(integer_matmul, *shape, self.pick(s8, u8))


def spell(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(spell, value))
    return np.dtype(value).name if isinstance(value, type) else "" if callable(value) else str(value)


def draw_cases(seed: int) -> dict[str, Callable[[], Job]]:
    drawer = Drawer(seed)
    return {
        " ".join([f"{family.__name__}/{kind}", *filter(None, map(spell, build.args))]): build
        for family in (drawer.qmul, drawer.binary, drawer.convert, drawer.matmul)
        for kind, build in family()
    }
