"""Inputs modelled on other libraries' bug reports. Each is tiled to every length, to meet the body and the tail."""

import numpy as np
import pytest
from support import assert_same, guarded

import qkernels as qk

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32
TOP, BOTTOM = 2**31 - 1, -(2**31)

ELEMENTWISE = {
    "ties": (
        lambda x: qk.quantize(x, 0.5, 1, out_dtype=i8),
        [np.float16([0.25, 0.75, 1.25, -0.25, -0.75, -1.25])],
        i8([1, 3, 3, 1, -1, -1]),
    ),
    "body and tail agree": (lambda a, b: qk.ele_qmul(a, b, 0.5, 1, 1), [i8([5]), i8([1])], i8([2])),
    "nothing is fused": (lambda a, b: qk.ele_qadd(a, b, 0.1, 0.3, 1), [i8([11]), i8([-12])], i8([-2])),
    "true division": (lambda x: qk.quantize(x, 7), [f32([45.5, 87.5, 101.5])], i8([6, 12, 14])),
    "int32 stays exact": (lambda x: qk.binary("add", x, 0), [i32([16777217, TOP])], i32([16777217, TOP])),
    "overflow saturates": (lambda x: qk.reorder(x, out_dtype=i32), [f32([3e9, 2**31, -3e9])], i32([TOP, TOP, BOTTOM])),
    "NaN and inf": (
        lambda x: qk.quantize(x, 0.5, 3, out_dtype=i8),
        [f32([np.inf, -np.inf, np.nan, 1])],
        i8([127, -128, 3, 5]),
    ),
    "subnormal scale": (lambda x: qk.quantize(x, 1e-39), [f32([0, 1e-39, 2e-39])], i8([0, 1, 2])),
    "shift counts": (
        lambda x, n: qk.binary("shr", x, n),
        [i32([-5, -5, 5, 5]), i32([1, 32, 32, 33])],
        i32([-3, -1, 0, 0]),
    ),
    "half up": (lambda x: qk.binary("shr_half_up", x, 1), [i8([-5, 5, 3])], i8([-2, 3, 2])),
    "half away": (lambda x: qk.binary("shr_half_away", x, 1), [i8([-5, 5, 3])], i8([-3, 3, 2])),
    "half even": (lambda x: qk.binary("shr_half_even", x, 1), [i8([-5, 5, 3])], i8([-2, 2, 2])),
    "half of the lowest": (lambda x: qk.binary("shr_half_away", x, 32), [i32([BOTTOM, TOP])], i32([-1, 0])),
    "zero point past int32": (lambda x: qk.quantize(x, 1, -5, out_dtype=i32), [f32([2**31, 3e9])], i32([TOP - 4, TOP])),
    "difference past int32": (lambda q: qk.dequantize(q, 1, BOTTOM), [i32([TOP])], f32([2**32])),
    "any byte is true": (
        lambda a, b: qk.binary("and", a.view(bool), b.view(bool)),
        [u8([2, 0, 7]), u8([4, 1, 0])],
        np.array([True, False, False]),
    ),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(backend, name):
    function, inputs, want = ELEMENTWISE[name]
    for length in [*range(1, 131), 255, 256, 257, 1000, 9001]:
        assert_same(function(*(guarded(np.resize(x, length)) for x in inputs)), np.resize(want, length), length)


def test_stepped_and_reversed_view(backend):
    assert_same(qk.quantize(np.arange(24.0).reshape(4, 6)[::-1, ::-2][:2], 0.5), i8([[46, 42, 38], [34, 30, 26]]))


def test_overlap_reads_the_old_values(backend):
    for length in range(2, 131):
        x = np.ones(length, f32)
        qk.binary("add", x[:-1], x[1:], out=x[1:])
        assert x.tolist() == [1] + [2] * (length - 1)


def test_read_only_memory(backend):
    x = np.frombuffer(bytes(range(100)), u8)
    with qk.trace() as calls:
        assert_same(qk.binary("add", x, 1), x + 1)
    assert calls[0].copied_bytes == 0
    with pytest.raises(ValueError, match="read-only"):
        qk.binary("add", x, x, out=x)


def test_few_channels_take_the_same_kernel_as_many(backend):
    with qk.trace() as calls:
        for channels in (3, 64):
            x, factors = np.resize(np.arange(256, dtype=u8), (3000, channels)), np.arange(channels, dtype=f32)
            assert_same(qk.binary("mul", x, factors), x * factors)
    kernel = "chain" if backend == "scalar" else "fused"
    assert [(call.kernel, call.reason, call.copied_bytes) for call in calls] == [(kernel, "", 0)] * 2


DOTS = {
    "no 16-bit saturation": (u8(255), i8(127), 64, 2072640),
    "-128 squared": (i8(-128), i8(-128), 16, 262144),
    "-128 by -1": (i8(-128), i8(-1), 32, 4096),
    "the sum saturates": (i8(-128), i8(-128), 131072, TOP),
    "the longest short sum": (u8(255), u8(255), 32768, 255 * 255 * 32768),
}


@pytest.mark.parametrize("name", DOTS)
@pytest.mark.parametrize("rows", [1, 7])
def test_dot_products(matmul_backend, name, rows):
    a, b, k, want = DOTS[name]
    assert_same(qk.matmul(np.full((rows, k), a), np.full((k, 3), b)), np.full((rows, 3), want, i32))
    assert qk.matmul(np.full(k, a), np.full(k, b)) == want


def test_long_sums_stay_exact_past_int32(matmul_backend):
    k = 70_001
    x, codes, bias = np.full((2, k), 255, u8), np.full((k, 2), 255, u8), i32([[BOTTOM, 5]])
    x[1, k // 2 :] = 0
    exact = (x.astype(np.int64) - 3) @ codes + bias
    assert_same(qk.matmul(x, codes, x_zero_point=3, bias=bias), exact.clip(BOTTOM, TOP).astype(i32))
    assert_same(qk.matmul(x, qk.pack_weights(codes, 0.5), x_zero_point=3, bias=bias), exact.astype(f32) / 2)


@pytest.mark.parametrize("compute", ["f32", "int16", "bf16", "int8"])
def test_unusual_weights(matmul_backend, compute):
    codes = i8([[3]] * 32 + [[1]] * 3)
    assert qk.matmul(
        np.ones(35), qk.pack_weights(codes, [[0.5], [2]], group_size=32), compute=compute
    ) == pytest.approx(54)
    zero_column = qk.quantize_weights(f32([[0, 1], [0, 2]]))
    assert np.isfinite(zero_column.unpack()["scale"]).all()
    assert qk.matmul(f32([3, 4]), zero_column, compute=compute)[0] == 0


def test_odd_int4_sizes(matmul_backend):
    w = qk.pack_weights([[1, -2, 3], [-8, 7, 0], [5, -1, 2]], bits=4)
    assert_same([1, 2, 3] @ w, i32([0, 9, 9]))
    assert_same(f32([1, 2, 3]) @ w, f32([0, 9, 9]))


def test_grouped_zero_points(matmul_backend):
    w = qk.pack_weights(np.full((64, 3), 5, i8), None, [[1, 2, 3], [4, -5, 6]], group_size=32)
    assert_same(qk.matmul(np.full(64, 3, u8), w, x_zero_point=1), i32([320, 832, 64]))


def test_a_row_ignores_its_batch(matmul_backend):
    x, w = f32([[1, 0.3], [1000, 0]]), qk.quantize_weights(f32([[1, 2], [3, 4]]))
    assert_same(qk.matmul(x, w, compute="int8")[0], qk.matmul(x[0], w, compute="int8"))
