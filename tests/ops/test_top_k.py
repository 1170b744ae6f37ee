"""matmul_top_k against a stable sort of the whole product, and matmul's balance against float64."""

import tracemalloc

import numpy as np
import pytest
import reference as ref
from random_weights import random_problem, random_weights
from support import FLOATS, assert_same, cases, pick, scattered, values

import qkernels as qk


def test_the_best_equal_those_of_the_whole_product(backend):
    for index, rng in cases(60, "top k"):
        k, n = pick(rng, [3, 32, 70]), pick(rng, [1, 40, 513, 1030, 2051, 9000])
        w = pick(
            rng, [qk.pack_weights(**random_weights(rng, k, n)), values(rng, (*pick(rng, [(), (2,)]), k, n), np.int8)]
        )
        dtype = pick(rng, [np.float32, np.float16, np.int8, np.uint8])
        x = rng.integers(0, 3, (*pick(rng, [(), (1,), (7,), (2, 30)]), k)).astype(dtype)  # many products tie
        bias = pick(rng, [None, 1.5, np.where(rng.random(n) < 0.3, np.nan, np.arange(n) * pick(rng, [0, 1e4]))])
        options = {"bias": bias, "compute": pick(rng, ["f32", "int8"])}
        count = min(n, pick(rng, [1, 10, 700, n]))
        with np.errstate(all="ignore"):
            whole = qk.matmul(x, w, **options)
        want = np.argsort(-whole.astype(np.float64), kind="stable")[..., :count]
        scores, columns = qk.matmul_top_k(x, w, count, **options)
        assert_same(columns, want, f"case {index}")
        assert_same(scores, np.take_along_axis(whole, want, -1), f"case {index}")


def test_large_integers_are_ranked_exactly():
    bias = np.full(3000, 2**30, np.int32)
    bias[2500] += 1
    assert qk.matmul_top_k(np.int8([0]), np.ones((1, 3000), np.int8), 2, bias=bias)[1].tolist() == [2500, 0]


def test_memory_does_not_grow_with_the_columns():
    w = qk.pack_weights(np.random.default_rng(0).integers(-99, 99, (8, 1_000_000), np.int8))
    tracemalloc.start()
    qk.matmul_top_k(np.ones((50, 8), np.float32), w, 5)
    assert tracemalloc.get_traced_memory()[1] < 16 << 20
    tracemalloc.stop()


def test_wrong_arguments_are_refused():
    x, w = np.ones(4, np.float32), np.ones((4, 3), np.int8)
    with pytest.raises(ValueError, match="k is 4"):
        qk.matmul_top_k(x, w, 4)
    with pytest.raises(ValueError, match="bias has shape"):
        qk.matmul_top_k(x, w, 1, bias=np.ones(5))
    with pytest.raises(ValueError, match="balance has shape"):
        qk.matmul(x, w, balance=np.ones((2, 3)))
    with pytest.raises(TypeError, match="balance needs a float x"):
        qk.matmul(np.ones(4, np.int8), w, balance=np.ones((2, 4)))


def test_a_balance_scales_x_and_adds_its_product_with_the_means(matmul_backend):
    for index, rng in cases(100, "balance"):
        shape, parts, packed = random_problem(rng)
        x = rng.standard_normal(shape).astype(pick(rng, FLOATS))
        gains, means = balance = rng.uniform(0.1, 3, (2, shape[-1])).astype(np.float32)
        compute = pick(rng, ["f32", "int16", "bf16", "int8"])
        got = qk.matmul(x, packed, compute=compute, balance=scattered(rng, balance), out_dtype=np.float32)
        w, magnitudes = ref.weights(**parts)
        scaled = x.astype(np.float32) * gains
        want = scaled.astype(np.float64) @ w + (x.astype(np.float64) @ means)[..., None]
        bound = ref.slack(scaled, compute) @ magnitudes + (ref.slack(x) @ means)[..., None]
        assert (np.abs(got - want) <= bound).all(), f"case {index}"
