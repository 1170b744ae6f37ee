"""Seeded random matmuls against the reference: exact where that is promised, and else within the bounds."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import reference as ref
from random_weights import random_problem, random_sizes, random_weights
from support import FLOATS, INTEGERS, assert_same, broadcast_part, cases, draw_machine, guarded, pick, scattered, values

import qkernels as qk

COMPUTE = ["f32", "int16", "bf16", "int8"]
INTEGER_ACTIVATIONS = [np.int8, np.int8, np.uint8, np.uint8, np.int16, ml_dtypes.int4, ml_dtypes.uint4]


def product_of(x, w):
    """As np.matmul, but sparing emulated CPUs the BLAS."""
    return np.einsum("k,...kn->...n" if x.ndim == 1 else "...mk,...kn->...mn", x, w)


def test_float_products_meet_their_bounds(matmul_backend):
    for index, rng in cases(400, "float"):
        shape, parts, packed = random_problem(rng)
        x = rng.standard_normal(shape) * np.where(rng.random(shape) < pick(rng, [0, 0.01]), 3000, 1)
        x = x.astype(pick(rng, [np.float32, np.float32, *FLOATS]))
        compute, x_group_size = pick(rng, COMPUTE), pick(rng, [32, 32, 8, 20, 48, 128, 10**6])
        got = qk.matmul(scattered(rng, x), packed, compute=compute, x_group_size=x_group_size, out_dtype=np.float32)
        w, magnitudes = ref.weights(**parts)
        error = np.abs(got - product_of(x.astype(np.float64), w))
        assert (error <= product_of(ref.slack(x, compute, x_group_size), magnitudes)).all(), f"case {index}"


def test_integer_products_are_exact(matmul_backend):
    for index, rng in cases(300, "exact"):
        shape, parts, packed = random_problem(rng, single_sum=True)
        dtype, per_row = pick(rng, INTEGER_ACTIVATIONS), (*shape[:-1], 1)
        x, zero_point = values(rng, shape, dtype), pick(rng, [0, values(rng, pick(rng, [(), per_row]), dtype)])
        x_scale = pick(rng, [None, np.float32(0.03), rng.random(per_row, np.float32)])
        centred = ref.weights(**parts | {"scale": None})[0].astype(np.int64)
        exact = product_of(ref.lanes(x) - ref.lanes(zero_point), centred)
        bias = pick(rng, [None, values(rng, broadcast_part(rng, exact.shape), np.int32)])
        exact = exact + ref.lanes(0 if bias is None else bias)
        if x_scale is None and parts["scale"] is None:
            want = ref.saturate(exact).astype(np.int32)
        else:
            scale = ref.lanes(1.0 if parts["scale"] is None else parts["scale"])
            scale = scale[..., 0, :] if x.ndim == 1 and scale.ndim > 1 else scale
            want = exact.astype(np.float32) * (scale if x_scale is None else x_scale * scale)
        got = qk.matmul(scattered(rng, x), packed, bias=bias, x_scale=x_scale, x_zero_point=zero_point)
        assert_same(got, want, f"case {index}")


def test_integers_with_grouped_scales_meet_the_float_bound(matmul_backend):
    for index, rng in cases(100, "grouped"):
        shape, parts, packed = random_problem(rng)
        x = values(rng, shape, pick(rng, INTEGER_ACTIVATIONS))
        zero_point = pick(rng, [0, x[..., :1]])
        k = shape[-1]
        size = pick(rng, [k, k, 5, 8, 32, 48, 256])
        x_scale = rng.uniform(0.1, 2, (*shape[:-1], -(-k // size))).astype(np.float32)
        real = (ref.lanes(x) - ref.lanes(zero_point)) * ref.ungroup(x_scale, k, -1, size).astype(np.float64)
        w, magnitudes = ref.weights(**parts)
        got = qk.matmul(x, packed, x_scale=scattered(rng, x_scale), x_group_size=size, x_zero_point=zero_point)
        error = np.abs(got - product_of(real, w))
        assert (error <= product_of(ref.slack(real), magnitudes)).all(), f"case {index}"


def test_plain_arrays_multiply_as_in_numpy(matmul_backend):
    for index, rng in cases(200, "plain"):
        m, k, n = random_sizes(rng)
        batch = pick(rng, [(), (), (3,), (2, 1), (70,)]) if m * k * n < 3e4 else ()
        w = values(rng, pick(rng, [(*batch, k, n)] * 5 + [(k,)]), pick(rng, [np.int8, np.uint8]))
        w = pick(rng, [w, scattered(rng, w), np.ascontiguousarray(w.mT).mT if w.ndim > 1 else w])
        x = values(rng, (*pick(rng, [(), batch]), m, k), pick(rng, INTEGER_ACTIVATIONS))
        zero_point = pick(rng, [0, x.flat[0], x[..., :1]])
        draw_machine(rng)
        want = ref.saturate((ref.lanes(x) - ref.lanes(zero_point)) @ ref.lanes(w)).astype(np.int32)
        assert_same(qk.matmul(x, w, x_zero_point=zero_point), want, f"case {index}")
        floats = rng.standard_normal(x.shape, np.float32)
        error = np.abs(qk.matmul(floats, w) - floats.astype(np.float64) @ w)
        assert (error <= ref.slack(floats) @ np.abs(w.astype(np.float64))).all(), f"case {index}"


def test_parts_of_weights_hold_the_same_values(backend):
    for index, rng in cases(100, "parts"):
        _, _, packed = random_problem(rng)
        whole = packed.dequantize()
        start, stop = sorted(rng.integers(0, packed.shape[-1] + 1, 2))
        parts = [packed[..., :start], packed[..., start:stop], packed[..., stop:]]
        assert_same(parts[1].dequantize(), whole[..., start:stop], f"case {index}")
        assert qk.concatenate(parts) == packed, f"case {index}"
        assert pickle.loads(pickle.dumps(parts[1])) == parts[1], f"case {index}"
        if len(packed.shape) > 2:
            assert_same(packed[-1].dequantize(), whole[-1], f"case {index}")
            assert qk.pack_weights(**packed[-1].unpack()) == packed[-1], f"case {index}"


def test_a_row_does_not_depend_on_the_others(matmul_backend):
    for index, rng in cases(150, "rows"):
        m, k, n = random_sizes(rng)
        packed, compute = qk.pack_weights(**random_weights(rng, k, n)), pick(rng, COMPUTE)
        x = (rng.standard_normal((m, k)) * 10.0 ** rng.integers(-3, 4, (m, 1))).astype(np.float32)
        spoiled = rng.random(m) < 0.1
        x[spoiled, rng.integers(k)] = pick(rng, [np.nan, np.inf, -np.inf])
        qk.set_num_threads(3)
        together = qk.matmul(x, packed, compute=compute)
        assert (np.isfinite(together) == ~spoiled[:, None]).all(), f"case {index}"
        qk.set_num_threads(1)
        start = rng.integers(m)
        for rows in (start, slice(start, start + pick(rng, [2, 3, 5, 8, 12]))):
            assert_same(qk.matmul(x[rows], packed, compute=compute), together[rows], f"case {index}")


def test_fused_steps_equal_separate_ones(matmul_backend):
    for index, rng in cases(120, "fused"):
        shape, _, packed = random_problem(rng)
        x = rng.standard_normal(shape).astype(np.float32)
        product = qk.matmul(x, packed)
        enlarged = (
            *pick(rng, [(), (), (2,)]),
            *(3 if length == 1 and rng.random() < 0.3 else length for length in product.shape),
        )
        bias = values(rng, broadcast_part(rng, product.shape), pick(rng, FLOATS))
        operands = [
            scattered(rng, values(rng, broadcast_part(rng, enlarged), pick(rng, [*FLOATS, *INTEGERS])))
            for _ in range(2)
        ]
        steps = [("mul", operands[0]), "abs", ("add", operands[1])][: rng.integers(4)]
        dtype = pick(rng, [*FLOATS, np.int8, np.uint8, np.int32])
        scale, zero_point = (None, 0) if dtype in FLOATS else (rng.uniform(0.1, 2, product.shape[-1]), 3)
        want = ref.store(ref.chain(product, [("add", bias), *steps]), dtype, scale, zero_point)
        out = scattered(rng, np.zeros_like(want))
        qk.matmul(x, packed, bias=bias, post_ops=steps, out_scale=scale, out_zero_point=zero_point, out=out)
        assert_same(out, want, f"case {index}")
        out = scattered(rng, np.zeros_like(product))
        assert_same(qk.matmul(x, packed, out=out), product, f"case {index}")


def test_weights_come_back_out(backend):
    for index, rng in cases(150, "unpack"):
        _, parts, packed = random_problem(rng)
        k, n = packed.shape[-2:]

        def spread(p, k=k, parts=parts):
            return ref.ungroup(p, k, -2, parts["group_size"]) if np.ndim(p) > 1 and p.shape[-2] > 1 else p

        codes = ref.f32(parts["codebook"])[parts["codes"]] if "codebook" in parts else parts["codes"]
        want = ref.load(codes, spread(1 if parts["scale"] is None else parts["scale"]), spread(parts["zero_point"]))
        want = want if parts["offset"] is None else want + spread(parts["offset"])
        assert_same(packed.dequantize(), want, f"case {index}")
        columns = rng.integers(-n, n, rng.integers(5))
        assert_same(packed.take(columns), want[..., columns].swapaxes(-1, -2), f"case {index}")
        assert_same(packed.unpack()["codes"], parts["codes"], f"case {index}")
        assert qk.pack_weights(**packed.unpack()) == packed, f"case {index}"


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
@pytest.mark.parametrize("group_size", [8, 32, None])
def test_no_tile_reaches_past_the_last_column(matmul_backend, bits, group_size):
    """Odd groups and a narrow last sheet go another way, whose tiles may be wider."""
    rng = np.random.default_rng(0)
    for n, rows, compute in itertools.product([32, 40, 64, 96, 104, 160, 232], [1, 2, 5], COMPUTE):
        codes = rng.integers(0, 1 << bits, (64, n), np.uint8)
        scale = None if group_size is None else np.ones((64 // group_size, n), np.float32)
        packed = qk.pack_weights(codes, scale, 1, bits=bits, group_size=group_size)
        for x in (np.full((rows, 64), 127, np.float32), np.full((rows, 64), 127, np.uint8)):
            out = guarded(np.zeros((rows, n), np.float32))
            qk.matmul(x, packed, compute=compute if x.dtype == np.float32 else "f32", out=out)
            np.testing.assert_allclose(out, x.astype(float) @ (codes - 1.0), rtol=1e-4, atol=1)
