"""Shapes and sizes that each take a way of their own through the planner. Each test asserts that it gets there."""

import itertools
import sys

import numpy as np
import pytest
import reference as ref
from support import EFFORT, assert_same, guarded, taking, values

import qkernels as qk
from qkernels.core._runtime import set_tuning

f32, f16, i8, u8, i32 = np.float32, np.float16, np.int8, np.uint8, np.int32


@pytest.fixture(autouse=True)
def _one_thread_and_known_caches():
    qk.set_num_threads(1)
    set_tuning(l1_bytes=32 << 10, l2_bytes=1 << 20, l3_bytes=3 << 19)


@pytest.mark.parametrize("steps", [[], [("mul", 3.0)], ["abs", ("min", 5)]])
def test_results_too_large_for_the_caches(backend, steps):
    x = values(np.random.default_rng(0), (133, 5100), f32)
    for operand in (x[::-1], x[0], x[:, :1]):
        out = guarded(np.zeros(x.size + 1, f32))[1:].reshape(x.shape)
        with taking("streamed", "prefetched"):
            qk.binary("add", x, operand, post_ops=steps, out=out)
        assert np.array_equal(out, ref.chain(x, [("add", operand), *steps]), equal_nan=True)


@pytest.mark.parametrize("shape", [(350_003,), (401, 1024), (7001, 48), (2, 200, 768), (3, 130_000)])
def test_streamed_results_at_every_alignment(backend, shape):
    q = np.resize(np.arange(-128, 123, dtype=i8), shape)
    with taking("streamed"):
        for offset, axis in ((4, -1), (1, -1), (4, 0)):
            scale = np.resize(f32([0.5, 3, 7]), shape[axis] if shape[axis] < 100_000 else 1)
            out = guarded(np.zeros(q.size + offset, f32))[offset:].reshape(shape)
            want = q * (scale if axis else scale.reshape(-1, *[1] * (q.ndim - 1)))
            assert np.array_equal(qk.dequantize(q, scale, axis=axis, out=out), want)
            assert np.array_equal(qk.quantize(want, scale, axis=axis, out=guarded(np.zeros_like(q))), q)


def test_groups_too_large_for_the_caches(backend):
    q = np.resize(np.arange(-128, 123, dtype=i8), (130, 4096))
    scale = np.resize(f32([0.5, 3, 7]), (130, 128))
    want = q * scale.repeat(32, 1)
    with taking("groups", "streamed"):
        assert np.array_equal(qk.dequantize(q, scale, group_size=32), want)
    with taking("groups", "streamed"):
        assert np.array_equal(qk.quantize(want, scale, group_size=32), q)


@pytest.mark.parametrize("shape", [(16, 16), (17, 130), (70, 33), (3, 40, 50), (19, 18, 17), (300, 700)])
def test_inputs_whose_order_outweighs_the_results(backend, shape):
    rng = np.random.default_rng(0)
    for dtype, result in ((f32, i8), (f32, np.int16), (i8, i8), (f32, f32)):
        a, b = (guarded(values(rng, shape, dtype)).T for _ in range(2))
        want = ref.store(ref.chain(ref.lanes(a), [("sub", b)]), result)
        for out in (guarded(np.zeros(a.shape, result)), np.zeros(a.shape, np.dtype(result).newbyteorder())[::-1]):
            with taking("staged", "transposed"):
                assert np.array_equal(qk.binary("sub", a, b, out=out), want, equal_nan=True)


@pytest.mark.parametrize("shape", [(70, 20, 3, 3), (2, 33, 65, 3), (4, 3, 12, 70), (9, 10, 7, 7)])
def test_every_order_of_axes(backend, shape):
    rng = np.random.default_rng(0)
    with taking("transposed"):
        for dtype, order in itertools.product([i8, np.int16, i32], itertools.permutations(range(4))):
            x = guarded(values(rng, shape, dtype))
            moved = qk.reorder(x.transpose(order), out=guarded(np.zeros(x.transpose(order).shape, dtype)))
            assert np.array_equal(moved, x.transpose(order))
            back = guarded(np.zeros(shape, f32))
            qk.reorder(moved, out=back.transpose(order))
            assert np.array_equal(back, x.astype(f32))


@pytest.mark.parametrize("shape", [(3, 37, 500), (2, 3, 5, 300), (9, 2, 2000)])
def test_tables_that_a_batch_shares(backend, shape):
    rng = np.random.default_rng(0)
    x, scale = values(rng, shape, i8), rng.uniform(0.1, 2, (shape[-2], 1)).astype(f32)
    steps = [("add", 0.25), "abs", "sqrt"]
    want = ref.store(ref.chain(ref.lanes(x), [("mul", scale), *steps]), i8)
    for out in (guarded(np.zeros_like(x)), np.zeros_like(x)[::-1], x):
        with taking("lookup", "planes"):
            assert_same(qk.binary("mul", x, scale, post_ops=steps, out=out), want)


@pytest.mark.parametrize("op", ["mul", "sub"])
@pytest.mark.parametrize("cols", [47, 48, 64, 72, 100, 300, 1000, 4096, 4100])
@pytest.mark.parametrize("zero", [0, 3])
def test_quantized_arithmetic_with_scales_along_each_axis(backend, op, cols, zero):
    rng = np.random.default_rng(cols)
    shape = (70 if cols < 2000 else 9, cols)
    for part in [(shape[0], 1), (1, cols), shape]:
        a, b = (guarded(rng.integers(-128, 128, shape, i8)) for _ in range(2))
        scales = [guarded(rng.uniform(0.005, 0.5, part).astype(f32)), 0.3, 0.7]
        want = ref.ele_q(op, a, b, scales, (zero, 0, 0), i8)
        for out in (guarded(np.zeros_like(a)), a):
            too_many_multipliers = scales[0].size > 65536
            with taking("chain" if too_many_multipliers else "qmul" if op == "mul" else "qadd"):
                assert_same(getattr(qk, f"ele_q{op}")(a, b, *scales, lhs_zero_point=zero, out=out), want, part)


@pytest.mark.parametrize("dtype", [i8, np.int16])
@pytest.mark.parametrize("cols", [21, 31, 42, 49, 63])
def test_cropped_rows_of_under_a_vector(backend, dtype, cols):
    rng = np.random.default_rng(cols)
    whole, other = guarded(values(rng, (3, 20, cols + 2), dtype)), guarded(values(rng, (3, 20, 1), dtype))
    crop, want = whole[..., 2:], whole.copy()
    want[..., 2:] = ref.store(ref.chain(ref.lanes(crop), [("add", other)]), dtype)
    lanes = 64 // crop.itemsize
    can_mask = backend.startswith("avx512") and 2 * lanes // 3 <= cols < lanes
    with taking("chain_narrow" if backend == "scalar" else "fused_narrow", *["rows_as_they_are"] * can_mask):
        assert_same(qk.binary("add", crop, other, out=guarded(np.zeros_like(crop))), want[..., 2:])
    qk.binary("add", crop, other, out=crop)
    assert_same(whole, want)


def test_quantized_arithmetic_too_large_for_the_caches(backend):
    a = np.resize(np.arange(-128, 123, dtype=i8), 5_000_001)
    want = ref.ele_q("mul", a[:251], a[:251], (0.1, 0.1, 1), (0, 0, 0), i8)
    with taking("qmul", "streamed"):
        assert np.array_equal(qk.ele_qmul(a, a, 0.1, 0.1, 1), np.resize(want, a.size))


@pytest.mark.skipif(EFFORT < 1 or sys.maxsize < 2**32, reason="takes 2 GB")
def test_more_than_2_to_the_31_elements():
    out = np.empty(2**31 + 77, i8)
    qk.binary("add", np.broadcast_to(i8(3), out.shape), 1, out=out)
    out[-1] = 100
    qk.ele_qadd(out, out, 1, 1, 1, out=out)
    assert (out[:-1].min(), out[:-1].max(), out[-1]) == (8, 8, 127)


def test_a_lookup_without_a_table_restarts_at_each_plane(backend):
    rng = np.random.default_rng(0)
    x = rng.integers(-100, 100, (200, 5, 2051), np.int8)
    columns = rng.uniform(0.5, 1, 2051).astype(np.float32)
    rows = rng.uniform(0.5, 1, (5, 1)).astype(np.float32)
    qk.set_num_threads(1)
    got = qk.binary("mul", x, columns, post_ops=[("mul", rows)], out_dtype=np.int8)
    assert_same(got, np.rint(x * columns * rows).astype(np.int8))
