"""Convolution and pooling against NumPy's sliding windows, on seeded random geometries."""

import math
import pickle
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import reference as ref
from numpy.lib.stride_tricks import sliding_window_view
from support import (
    EFFORT,
    FLOATS,
    INTEGERS,
    assert_same,
    broadcast_part,
    cases,
    draw_machine,
    guarded,
    pick,
    scattered,
    values,
)

import qkernels as qk
from qkernels.core._runtime import set_tuning

CODES = [np.uint8, np.uint8, np.int8, np.int8, np.int16, ml_dtypes.int4, ml_dtypes.uint4]
# Channels and filters of a group, and the groups.
SHAPES = [(3, 32, 1), (3, 20, 1), (16, 24, 1), (40, 100, 1), (33, 7, 1), (1, 1, 1), (1, 3, 1), (1, 40, 1), (8, 300, 1)]
SHAPES += [(1, 1, 3), (1, 1, 16), (1, 1, 72), (1, 1, 130), (1, 2, 5), (2, 2, 9), (8, 8, 6), (4, 4, 11), (3, 5, 7)]
SHAPES += [(2, 1, 10), (20, 24, 3), (16, 32, 2), (70, 3, 2), (32, 1, 1), (64, 2, 1), (37, 1, 1), (6, 3, 9), (5, 1, 4)]


def windows(x, taps, stride, padding, dilation, fill=0):
    """`(batch, *results, C, *taps)`"""
    spatial = tuple(range(1, x.ndim - 1))
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    spans = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    steps = [slice(None, None, step) for step in (1, *stride, 1, *dilation)]
    return sliding_window_view(padded, spans, spatial)[*steps]


def convolved(x, weights, groups, stride, padding, dilation):
    cut = windows(x, weights.shape[1:-1], stride, padding, dilation)
    pixels = cut.shape[: x.ndim - 1]
    patches = cut.reshape(math.prod(pixels), groups, -1)
    filters = np.moveaxis(weights, -1, 1).reshape(groups, len(weights) // groups, -1)
    return np.einsum("pgk,gok->pgo", patches, filters).reshape(*pixels, len(weights))


def random_geometry(rng, pixels):
    count = pick(rng, [1, 2, 2, 2, 3])
    taps = [pick(rng, [1, 2, 3, 3, 5] if count > 1 else [1, 3, 4, 9]) for _ in range(count)]
    stride, dilation = ([pick(rng, [1, 1, 1, 2, 3, 9]) for _ in taps] for _ in range(2))
    padding = [(0, 0) if rng.random() < 0.4 else tuple(rng.integers(0, 4, 2)) for _ in taps]
    if rng.random() < 0.25:
        taps, stride, dilation, padding = [3, 3], [1, 1], [1, 1], [(pick(rng, [0, 1]), 1)] * 2
    lengths = [
        max(1, (t - 1) * d + 1 - sum(p)) + int(rng.integers(1 + int(pixels ** (1 / len(taps))) * min(s, 2)))
        for t, s, d, p in zip(taps, stride, dilation, padding, strict=True)
    ]
    return (pick(rng, [1, 1, 2, 3]), *lengths), taps, {"stride": stride, "padding": padding, "dilation": dilation}


def random_layer(rng):
    channels, group_filters, groups = pick(rng, SHAPES)
    pixels, taps, geometry = random_geometry(rng, 20 + 100_000 // (channels * group_filters * groups + 200))
    dtype = pick(rng, [np.int8, np.int8, np.uint8])
    codes = values(rng, (group_filters * groups, *taps, channels), dtype)
    middle = 0 if dtype == np.int8 else 128
    zero_point = pick(rng, [middle] * 3 + [values(rng, len(codes), dtype)])
    scale = pick(rng, [None, rng.uniform(0.01, 0.1, len(codes)).astype(np.float32)])
    packed = qk.pack_filters(scattered(rng, codes), scale, zero_point, groups=groups)
    draw_machine(rng)
    return (*pixels, channels * groups), (ref.lanes(codes).T - ref.lanes(zero_point)).T, scale, packed, geometry


def test_integer_convolutions_are_exact(matmul_backend):
    kernels = set()
    for index, rng in cases(300, "conv"):
        shape, weights, scale, packed, geometry = random_layer(rng)
        dtype, per_image = pick(rng, CODES), (shape[0], *[1] * (len(shape) - 1))
        x, zero_point = values(rng, shape, dtype), pick(rng, [0, values(rng, pick(rng, [(), (), per_image]), dtype)])
        x_scale = pick(rng, [None, None, np.float32(0.03), rng.random(per_image, np.float32)])
        exact = convolved(ref.lanes(x) - ref.lanes(zero_point), weights, packed.groups, **geometry)
        bias_shape = pick(rng, [exact.shape[-1:]] * 3 + [broadcast_part(rng, exact.shape)])
        bias = pick(rng, [None, values(rng, bias_shape, pick(rng, [np.int16, np.int32]))])
        exact = exact + ref.lanes(0 if bias is None else bias)
        factors = [factor for factor in (x_scale, scale) if factor is not None]
        want = exact.astype(np.float32) * math.prod(factors) if factors else ref.saturate(exact).astype(np.int32)
        with qk.trace() as calls:
            got = qk.conv(scattered(rng, x), packed, bias=bias, x_scale=x_scale, x_zero_point=zero_point, **geometry)
        assert_same(got, want, f"case {index}")
        kernels.add(calls[0].kernel.partition("_")[2])
    assert {"dense", "narrow_groups", "depthwise", "few_filters"} <= kernels or EFFORT < 1


def test_float_convolutions_meet_their_bounds(matmul_backend):
    for index, rng in cases(100, "float conv"):
        shape, weights, scale, packed, geometry = random_layer(rng)
        x = rng.standard_normal(shape).astype(pick(rng, [np.float32, *FLOATS]))
        compute = pick(rng, ["f32", "int8"])
        got = qk.conv(scattered(rng, x), packed, compute=compute, out_dtype=np.float32, **geometry)
        x, real = x.astype(np.float64), (weights.T * (1.0 if scale is None else scale)).T
        slack = (weights[0].size + 8) * 2.0**-24 * np.abs(x)
        if compute == "int8":
            slack += np.abs(x).max(tuple(range(1, x.ndim)), keepdims=True) / 250
        error = np.abs(got - convolved(x, real, packed.groups, **geometry))
        assert (error <= convolved(slack, np.abs(real), packed.groups, **geometry)).all(), f"case {index}"


def test_fused_steps_equal_separate_ones(backend):
    for index, rng in cases(150, "conv steps"):
        shape, _, _, packed, geometry = random_layer(rng)
        x = values(rng, shape, np.uint8)
        product = qk.conv(x, packed, x_scale=0.01, **geometry)
        enlarged = (*pick(rng, [(), (), (2,)]), *(2 if n == 1 and rng.random() < 0.3 else n for n in product.shape))
        residual = values(rng, broadcast_part(rng, enlarged), pick(rng, [*FLOATS, *INTEGERS]))
        steps = pick(
            rng, [[], [], ["relu"], [("clip", -0.7, 6), ("min", 5.0)], [("add", scattered(rng, residual)), "relu"]]
        )
        bias = pick(rng, [None, None, values(rng, product.shape[-1], np.float32)])
        dtype = pick(rng, [np.float16, np.int8, np.uint8, np.uint8])
        scale, zero_point = (None, 0) if dtype in FLOATS else (pick(rng, [None, 0.37, 0.25, -0.3, 1e-9]), 3)
        want = ref.store(
            ref.chain(product, steps if bias is None else [("add", bias), *steps]), dtype, scale, zero_point
        )
        out = pick(rng, [guarded, partial(scattered, rng)])(np.zeros_like(want))
        store = {"out_scale": scale, "out_zero_point": zero_point, "out": out}
        qk.conv(x, packed, x_scale=0.01, bias=bias, post_ops=steps, **store, **geometry)
        assert_same(out, want, f"case {index}")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("excess", [-1, 0])
def test_winograd_is_used_only_below_its_bound(matmul_backend, dtype, excess):
    """A filter whose magnitudes add up to 2^18 would give 2^25 on these inputs."""
    set_tuning(weight_bytes_per_nanosecond=1e6)
    rng = np.random.default_rng(0)
    codes = np.zeros((32, 3, 3, 256), np.int8)
    codes.reshape(32, -1)[:, :2048] = -128
    codes[1:] = rng.permuted(codes[1:].reshape(31, -1), axis=1).reshape(31, 3, 3, 256)
    codes[16:] = np.where(rng.random((16, 3, 3, 256)) < 0.5, codes[16:], np.where(codes[16:], 127, 0))
    codes[:, 0, 0, 0] -= excess * (codes[:, 0, 0, 0] < 0).astype(np.int8)
    codes[1:, 1] //= 2
    low, high = ref.limits(dtype)
    x = np.stack([np.full((8, 8, 256), low), np.full((8, 8, 256), high), rng.choice([low, high], (8, 8, 256))])
    with qk.trace() as calls:
        got = qk.conv(x.astype(dtype), qk.pack_filters(codes), padding=1, x_zero_point=high)
    assert_same(got, convolved(x - high, ref.lanes(codes), 1, [1, 1], [(1, 1)] * 2, [1, 1]).astype(np.int32))
    has_faster_bytes = matmul_backend.startswith("neon_")
    assert ("winograd" in calls[0].kernel) == (excess < 0 and not has_faster_bytes)


def test_quantizing_divides_exactly_beside_ties(matmul_backend):
    x = np.arange(-8, 8, dtype=np.int8).reshape(1, 16, 1)
    for index, rng in cases(200, "ties"):
        out_scale = np.float32(rng.uniform(0.01, 3))
        scales = np.float32((rng.integers(-30, 30, 256) + 0.5) * out_scale / rng.integers(1, 8, 256))
        got = qk.conv(x, qk.pack_filters(np.ones((256, 1, 1), np.int8), scales), out_scale=out_scale)
        assert_same(got, ref.store(x * scales, np.int8, out_scale), f"case {index}")


def test_sums_beyond_int32(matmul_backend):
    x = np.full((1, 5, 300), -32768, np.int16)
    codes = np.full((2, 3, 300), 127, np.int8)
    assert qk.conv(x, qk.pack_filters(codes)).tolist() == [[[ref.LOW] * 2] * 3]
    assert_same(qk.conv(x, qk.pack_filters(codes, 1.0)), np.full((1, 3, 2), -32768 * 127 * 900, np.float32))


def test_same_padding_is_tensorflows():
    x = np.arange(1, 7, dtype=np.int8).reshape(1, 6, 1)
    ones = qk.pack_filters(np.ones((1, 3, 1), np.int8))
    assert qk.conv(x, ones, stride=2, padding="same").ravel().tolist() == [6, 12, 11]
    assert qk.conv(x, ones, dilation=2, padding="same").ravel().tolist() == [4, 6, 9, 12, 8, 10]
    assert qk.conv(x, ones, stride=2, padding="valid").ravel().tolist() == [6, 12]


@pytest.mark.parametrize("compute", ["f32", "int8"])
def test_nan_spoils_only_its_own_windows(compute):
    x = np.ones((1, 9, 3), np.float32)
    x[0, 4, 1] = np.nan
    got = qk.conv(x, qk.quantize_filters(np.ones((20, 3, 3))), compute=compute)
    assert (np.isnan(got[0]) == np.isin(np.arange(7), [2, 3, 4])[:, None]).all()


def test_out_may_be_x():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 40, 40, 32), np.float32)
    w = qk.quantize_filters(rng.standard_normal((32, 3, 3, 32)))
    want = qk.conv(x, w, padding=1) + x
    assert_same(qk.conv(x, w, padding=1, post_ops=[("add", x)], out=x), want)
    assert qk.conv(x[:0], w).shape == (0, 38, 38, 32)


def test_a_fused_function_takes_filters():
    x = np.arange(50, dtype=np.float32).reshape(1, 5, 5, 2)
    block = qk.fuse(lambda x, w: np.maximum(qk.conv(x, w, padding=1) + x, 0))
    pooled = qk.fuse(lambda x: qk.pool("mean", x, 2) + 1)
    for sign in (1, -1):
        w = qk.quantize_filters(np.full((2, 3, 3, 2), sign / 20))
        with qk.trace() as calls:
            got = block(x, w)
        assert len(calls) == 1
        assert_same(got, np.maximum(qk.conv(x, w, padding=1) + x, 0))
        assert_same(pooled(x * sign), qk.pool("mean", x * sign, 2) + 1)


def test_filters_come_back_out(tmp_path):
    for index, rng in cases(20, "filters"):
        _, weights, scale, packed, _ = random_layer(rng)
        want = (weights.T.astype(np.float32) * (1 if scale is None else scale)).T
        assert_same(packed.dequantize(), want, f"case {index}")
        qk.save(tmp_path / "w", {"w": packed})
        assert qk.load(tmp_path / "w")["w"] == pickle.loads(pickle.dumps(packed)) == packed
        assert packed != qk.pack_filters(**packed.unpack() | {"scale": 7.0})


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("stride", {"stride": 0}),
        ("stride has 3 values", {"stride": (1, 1, 1)}),
        ("dilation of 9 needs 19", {"dilation": 9}),
        ("padding is -1", {"padding": -1}),
        ("padding is 'full'", {"padding": "full"}),
        ("pair", {"padding": [(1, 1, 1), 1]}),
        ("moveaxis", {"x": np.zeros((1, 4, 8, 8), np.int8)}),
        ("4 axes", {"x": np.zeros((8, 8, 4), np.int8)}),
        ("per image", {"x_scale": np.ones(4)}),
        ("bias has shape", {"bias": np.zeros(3, np.int32)}),
    ],
)
def test_impossible_geometry_is_refused(message, arguments):
    out = np.full((1, 6, 6, 2), 7, np.int32)
    usual = {"x": np.zeros((1, 8, 8, 4), np.int8), "w": qk.pack_filters(np.ones((2, 3, 3, 4), np.int8)), "out": out}
    with pytest.raises(ValueError, match=message):
        qk.conv(**usual | arguments)
    assert (out == 7).all()


def test_impossible_filters_are_refused():
    codes = np.ones((6, 3, 2), np.int8)
    for message, arguments in [
        ("groups", {"groups": 4}),
        ("scale", {"scale": [1, 2]}),
        ("zero_point", {"zero_point": 200}),
    ]:
        with pytest.raises(ValueError, match=message):
            qk.pack_filters(codes, **arguments)
    with pytest.raises(ValueError, match="taps"):
        qk.quantize_filters(np.ones((6, 3)))


def test_a_large_image_is_never_copied():
    x = np.zeros((1, 3, 1500, 1500), np.float32).transpose(0, 2, 3, 1)
    w = qk.quantize_filters(np.ones((1, 3, 3, 3)))
    out = np.empty((1, 750, 750, 1), np.uint8)
    tracemalloc.start()
    qk.conv(x, w, stride=2, padding=1, compute="int8", out=out)
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


def test_pools_equal_the_reference(backend):
    for index, rng in cases(200, "pool"):
        pixels, taps, geometry = random_geometry(rng, 100)
        op, dtype = pick(rng, ["max", "sum", "mean"]), pick(rng, [*INTEGERS, *CODES, *FLOATS])
        shape = (*pixels, pick(rng, [1, 3, 16, 70]))
        x = values(rng, shape, np.int8).astype(dtype) if dtype in FLOATS else values(rng, shape, dtype)
        has_zero_point = dtype not in (*FLOATS, np.int32) and rng.random() < 0.5
        zero_point = values(rng, pick(rng, [(), shape[-1:]]), dtype) if has_zero_point else 0
        scale, count_padding = pick(rng, [None, np.float32(0.3)]), rng.random() < 0.5
        arguments = geometry | {"count_padding": count_padding, "x_scale": scale, "x_zero_point": zero_point}
        cut = windows(x.astype(np.float64) - ref.lanes(zero_point), taps, **geometry, fill=np.nan)
        cut = cut.reshape(*cut.shape[: x.ndim], -1)
        counts = (np.isfinite(cut) | (count_padding and op == "mean")).sum(-1)
        if op != "sum" and not counts.all():
            with pytest.raises(ValueError, match="padding"):
                qk.pool(op, x, taps, **arguments)
            continue
        want = np.nanmax(cut, -1) if op == "max" else np.nansum(cut, -1)
        want = want.astype(np.float32) if dtype in FLOATS else ref.saturate(want)
        want = want.astype(np.float32) / counts.astype(np.float32) if op == "mean" else want
        want = want if scale is None else want.astype(np.float32) * scale
        got = qk.pool(op, scattered(rng, x), taps, **arguments)
        assert_same(got, ref.store(want, got.dtype), f"case {index}", signed_zeros=False)
        if op == "max" and scale is None and not has_zero_point:
            assert got.dtype == x.dtype
