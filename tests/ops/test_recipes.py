"""The lines of docs/recipes.md give the bits of the runtimes that they name."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import reference as ref
from runtimes import litert_operator, onnx_operator
from support import assert_same

import qkernels as qk

f32, i8, u8 = np.float32, np.int8, np.uint8
PAGE = Path(__file__).parents[2] / "docs/recipes.md"
recipes = SimpleNamespace(np=np, qk=qk)
exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)), vars(recipes))


def draw_layer(dtype, x_shape, w_shape, round_scales):
    """Round scales make many ties. Weights of 7 bits keep ONNX Runtime from saturating on CPUs without VNNI."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, x_shape, u8).view(dtype)
    codes, bias = rng.integers(-63, 64, w_shape, i8), rng.integers(-9000, 9000, w_shape[0], np.int32)
    scale = f32(2.0 ** rng.integers(-7, -4, len(codes)) if round_scales else rng.uniform(0.005, 0.03, len(codes)))
    x_scale, y_scale = f32([2**-5, 0.5] if round_scales else [0.031, 0.57])
    return (
        x,
        codes,
        scale,
        bias,
        (x_scale, dtype(3 if dtype is i8 else 131)),
        (y_scale, dtype(9 if dtype is i8 else 120)),
    )


either_scales = pytest.mark.parametrize("round_scales", [False, True])


@either_scales
def test_onnx_runtime(round_scales):
    layer = x, codes, scale, bias, x_params, y_params = draw_layer(u8, (2, 60, 60, 8), (32, 3, 3, 8), round_scales)
    inputs = [np.moveaxis(x, -1, 1), *x_params, np.moveaxis(codes, -1, 1), scale, np.zeros(32, i8), *y_params, bias]
    (want,) = onnx_operator("QLinearConv", inputs, [u8], pads=[1, 1, 1, 1])
    assert_same(recipes.onnx_conv(*layer, padding=1), np.moveaxis(want, 1, -1))

    y_params = (x_params[0] * f32(1 if round_scales else 0.9), y_params[1])
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    (want,) = onnx_operator("QLinearAveragePool", [inputs[0], *x_params, *y_params], [u8], "com.microsoft", **window)
    got = recipes.onnx_average_pool(x, (3, 2), x_params, y_params, stride=2, padding=(1, 0))
    assert_same(got, np.moveaxis(want, 1, -1))

    layer = x, codes, scale, bias, x_params, y_params = draw_layer(u8, (2000, 70), (32, 70), round_scales)
    inputs = [x, *x_params, codes, scale, np.zeros(32, i8), bias, *y_params]
    (want,) = onnx_operator("QGemm", inputs, [u8], "com.microsoft", transB=1)
    assert_same(recipes.onnx_fully_connected(*layer), want)


def litert_layer(name, layer, got, options, **settings):
    x, codes, scale, bias, x_params, y_params = layer
    parameters = [x_params, (scale, 0), (x_params[0] * scale, 0), y_params]
    return litert_operator(name, [x, codes, bias, got], parameters, options, **settings)


@either_scales
def test_litert(round_scales):
    layer = draw_layer(i8, (2, 60, 60, 8), (32, 3, 3, 8), round_scales)
    got = recipes.litert_conv(*layer, stride=2, padding="same")
    assert_same(got, litert_layer("CONV_2D", layer, got, "Conv2DOptions", strideW=2, strideH=2))

    got = recipes.litert_average_pool(layer[0], 4, stride=1, padding="same")
    window = {"strideW": 1, "strideH": 1, "filterWidth": 4, "filterHeight": 4}
    assert_same(got, litert_operator("AVERAGE_POOL_2D", [layer[0], got], [layer[4]] * 2, "Pool2DOptions", **window))

    layer = draw_layer(i8, (2000, 70), (32, 70), round_scales)
    got = recipes.litert_fully_connected(*layer)
    assert_same(got, litert_layer("FULLY_CONNECTED", layer, got, "FullyConnectedOptions"))


@pytest.mark.parametrize("name", ["mul", "add"])
def test_litert_elementwise(backend, name):
    rng = np.random.default_rng(0)
    a, b = (x.astype(i8) for x in np.mgrid[-128:128, -128:128])
    for _ in range(30):
        parameters = [(f32(rng.uniform(0.005, top)), int(rng.integers(-128, 128))) for top in (0.1, 0.1, 0.3)]
        got = getattr(recipes, f"litert_{name}")(a, b, *parameters)
        assert_same(got, litert_operator(name.upper(), [a, b, a], parameters))


def test_tosa():
    x, codes, _, bias, (_, x_zero), (_, y_zero) = draw_layer(i8, (1, 7, 7, 8), (32, 1, 1, 8), False)
    centred = ref.lanes(x) - x_zero
    for rounding in ("single", "double"):
        want = ref.fixed_point(centred @ codes[:, 0, 0].T + bias, 1234567890, 38, rounding)
        got = recipes.tosa_conv(x, codes, bias, x_zero, y_zero, 1234567890, 38, rounding)
        assert_same(got, ref.store(want, i8, None, y_zero))
    got = recipes.tosa_average_pool(x, 3, x_zero, y_zero, stride=1, padding=1)
    for row, column in np.ndindex(7, 7):
        cells = centred[0, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].reshape(-1, 8)
        bits = (len(cells) - 1).bit_length()
        want = ref.fixed_point(cells.sum(0), (((1 << 30) + 1) << bits) // len(cells), 30 + bits)
        assert_same(got[0, row, column], ref.store(want, i8, None, y_zero))
