"""Edges of the planners and kernels that random cases seldom meet."""

import itertools

import numpy as np
import pytest
import reference as ref
from numpy.lib.stride_tricks import as_strided
from support import assert_same

import qkernels as qk

f32, i8, i32 = np.float32, np.int8, np.int32
WITH_OPERAND = ["add", "sub", "rsub", "mul", "min", "max", "prelu", "and", "or", "xor", "wrap", *ref.SHIFTS]


@pytest.mark.parametrize("name", [*WITH_OPERAND, "relu", "abs", "neg", "square"])
def test_the_range_of_a_step_holds_its_extremes(name):
    """A sum that passes int32 by just one must saturate. It would wrap if the step's range were too narrow."""
    for dtype, operand in itertools.product([i8, np.uint8, np.int16], [1, 3, 8]):
        x = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
        step = (name, operand) if name in WITH_OPERAND else name
        value = ref.step(x, step)
        for addend in (ref.HIGH + 1 - int(value.max()), ref.LOW - 1 - int(value.min())):
            if ref.LOW <= addend <= ref.HIGH:
                got = qk.unary(step, x, post_ops=[("add", addend)], out_dtype=i32)
                assert_same(got, ref.store(value + addend, i32))


def test_a_later_result_may_lie_on_an_input(backend):
    both = qk.fuse(lambda x: (x * 2, x + 1))
    for length in (70, 333, 5001):
        x, doubled = np.arange(length, dtype=f32), np.empty(length, f32)
        both(x, out=(doubled, x))
        assert_same(doubled, np.arange(length, dtype=f32) * 2)
        assert_same(x, np.arange(length, dtype=f32) + 1)


def test_a_short_tile_does_not_stand_in_for_a_tall_one(backend):
    """The planes overlap, so one of them starts where the last tile of the one before did."""
    memory = np.arange(100_000, dtype=f32)
    for rows_between_planes in range(1, 20):
        x = as_strided(memory, (2, 20, 600), (rows_between_planes * 6000, 6000, 8))
        assert_same(qk.reorder(x), x)


def test_a_negative_scale_turns_a_convolutions_bounds_round(matmul_backend):
    x, w = np.arange(-64, 64, dtype=i8).reshape(1, -1, 1), qk.pack_filters(np.ones((16, 1, 1), i8), 1.0)
    want = np.broadcast_to(ref.store(np.maximum(f32(x), 0), i8, -0.7), (1, 128, 16))
    assert_same(qk.conv(x, w, post_ops=["relu"], out_scale=-0.7), want)


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("compute", ["f32", "bf16"])
def test_zero_points_far_from_narrow_codes(matmul_backend, compute, rows):
    codes = np.random.default_rng(0).integers(0, 16, (64, 64), np.uint8)
    zero_points = np.arange(3, 256, 4, dtype=np.uint8)
    got = qk.matmul(np.ones((rows, 64), f32), qk.pack_weights(codes, 1.0, zero_points, bits=4), compute=compute)
    assert_same(got[-1], f32((ref.lanes(codes) - zero_points).sum(0)), signed_zeros=False)


def test_a_window_may_start_at_any_key_of_a_block(matmul_backend):
    """All scores are equal, so each result is the mean position of the keys that the query sees."""
    positions = np.arange(200, dtype=f32)[None, :, None]
    for window in range(100, 170):
        got = qk.attention(np.zeros((1, 12, 1), f32), positions, positions, window=window)
        np.testing.assert_allclose(got, positions[:, -12:] - (window - 1) / 2, 1e-5)


@pytest.mark.parametrize("length", [2, 15, 16, 17, 70])
def test_softmax_finds_the_largest_value_anywhere(backend, length):
    assert_same(qk.softmax(np.eye(length, dtype=f32) * 1e4), np.eye(length, dtype=f32))
