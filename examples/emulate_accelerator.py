"""TFLite's int8 Mul and Add, bit for bit, as an accelerator without floats computes them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import qkernels as qk

type Array = NDArray[Any]
HEADROOM = 20  # bits that Add shifts its inputs left by, so that rescaling them loses little


class Params(NamedTuple):
    scale: float
    zero_point: int

    @property
    def exact_scale(self) -> float:
        """A model stores float32 scales, and the multipliers come from their float64 ratios."""
        return float(np.float32(self.scale))


def rescale(factor: float) -> tuple[Any, ...]:
    return ("rescale", *qk.quantize_multiplier(factor), "double")


def mul(a: Array, b: Array, a_params: Params, b_params: Params, result: Params) -> Array:
    factor = a_params.exact_scale * b_params.exact_scale / result.exact_scale
    return qk.binary(
        "mul",
        a,
        b,
        a_zero_point=a_params.zero_point,
        b_zero_point=b_params.zero_point,
        post_ops=[rescale(factor)],
        out_zero_point=result.zero_point,
        out_dtype=np.int8,
    )


def add(a: Array, b: Array, a_params: Params, b_params: Params, result: Params) -> Array:
    common = 2 * max(a_params.exact_scale, b_params.exact_scale)
    shift = ("shl", HEADROOM)
    second = qk.unary(
        shift,
        b,
        x_zero_point=b_params.zero_point,
        post_ops=[rescale(b_params.exact_scale / common)],
        out_dtype=np.int32,
    )
    steps = [
        rescale(a_params.exact_scale / common),
        ("add", second),
        rescale(common / (result.exact_scale * 2**HEADROOM)),
    ]
    return qk.unary(
        shift, a, x_zero_point=a_params.zero_point, post_ops=steps, out_zero_point=result.zero_point, out_dtype=np.int8
    )


if __name__ == "__main__":
    a, b = np.array([-128, -20, 7, 127], np.int8), np.array([5, 90, -33, 127], np.int8)
    params = Params(0.02, -3), Params(0.05, 10), Params(0.1, 4)
    print("a      ", a, "\nb      ", b)
    print("a * b  ", mul(a, b, *params))
    print("a + b  ", add(a, b, *params))
