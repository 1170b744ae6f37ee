"""Attention, against NumPy in float64."""

import numpy as np
import pytest
from support import FLOATS, assert_same, cases, draw_machine, guarded, pick, scattered

import qkernels as qk

ERRORS = {"f32": 1e-5, "int8": 2e-2}


def seen_keys(queries, keys, causal=False, window=None, mask=None, **others):
    distance = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    seen = (distance >= 0) & (distance < (window or np.inf)) if causal or window else np.ones_like(distance, bool)
    return seen & mask if mask is not None and mask.dtype == bool else seen


def expected(q, k, v, k_scale=1, v_scale=1, scale=None, **hiding):
    group = q.shape[-3] // k.shape[-3]
    k, v = ((x.astype(np.float64) * np.float64(s)).repeat(group, -3) for x, s in ((k, k_scale), (v, v_scale)))
    scores = np.einsum("...qd,...kd->...qk", q.astype(np.float64), k) * (scale or q.shape[-1] ** -0.5)
    if hiding.get("mask") is not None and hiding["mask"].dtype != bool:
        scores = scores + hiding["mask"]
    scores = np.where(seen_keys(*scores.shape[-2:], **hiding), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return np.einsum("...qk,...kd->...qd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v)


def random_problem(rng):
    while True:
        batch, key_heads, group = pick(rng, [(), (), (2,), (2, 1)]), pick(rng, [1, 2, 3]), pick(rng, [1, 1, 3, 4, 9])
        queries, keys = pick(rng, [1, 1, 2, 5, 17, 64, 150]), pick(rng, [0, 1, 7, 64, 65, 150, 300, 1100])
        width, value_width = pick(rng, [(1, 3), (8, 8), (32, 32), (40, 24), (64, 64), (128, 80)])
        if np.prod(batch) * key_heads * group * queries * keys * width < 6e6:
            break
    arrays = [rng.standard_normal((*batch, key_heads * group, queries, width)).astype(pick(rng, [np.float32, *FLOATS]))]
    options = {
        "causal": rng.random() < 0.5,
        "window": pick(rng, [None, None, 1, 20, 100]),
        "scale": pick(rng, [None, 0.1]),
    }
    for name, its_width in (("k_scale", width), ("v_scale", value_width)):
        shape = (*pick(rng, [batch, ()]), key_heads, keys, its_width)
        dtype = pick(rng, [np.float32, np.float16, np.int8, *FLOATS])
        arrays.append((rng.standard_normal(shape) * (30 if dtype == np.int8 else 1)).clip(-127, 127).astype(dtype))
        if dtype == np.int8:
            options[name] = pick(rng, [0.03, rng.uniform(0.01, 0.05, (key_heads, keys, 1)).astype(np.float32)])
    mask_shape = pick(rng, [(keys,), (queries, keys), (*batch, key_heads * group, queries, keys), (queries, 1)])
    options["mask"] = pick(rng, [None, None, rng.random(mask_shape) < 0.7, rng.standard_normal(mask_shape, np.float32)])
    return arrays, options


def test_random_problems_meet_their_bound(matmul_backend):
    for index, rng in cases(200, "attention"):
        arrays, options = random_problem(rng)
        compute = pick(rng, list(ERRORS))
        want = expected(*arrays, **options)
        draw_machine(rng)
        views = [pick(rng, [guarded(x), scattered(rng, x)]) for x in arrays]
        out = pick(rng, [None, scattered(rng, np.zeros(want.shape, np.float32))])
        got = qk.attention(*views, **options, compute=compute, out=out, out_dtype=np.float32)
        assert np.linalg.norm(got - want) <= ERRORS[compute] * np.linalg.norm(want), f"case {index}"
        qk.set_num_threads(1)
        assert_same(qk.attention(*views, **options, compute=compute, out_dtype=np.float32), got, f"case {index}")


@pytest.mark.parametrize("compute", ERRORS)
@pytest.mark.parametrize("queries", [3, 100])
@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e30])
def test_a_hidden_key_has_no_effect(matmul_backend, compute, queries, junk):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, count, 32), np.float32) for count in (queries, 130, 130))
    for hiding, key in (
        ({"causal": True}, 129),
        ({"window": 9}, 122 - queries),
        ({"mask": rng.random((queries, 130)) < 0.5}, 70),
    ):
        spoiled = k.copy(), v.copy()
        for array in spoiled:
            array[:, key] = junk
        is_hidden = ~seen_keys(queries, 130, **hiding)[:, key]
        got = qk.attention(q, *spoiled, **hiding, compute=compute)
        assert_same(got[:, is_hidden], qk.attention(q, k, v, **hiding, compute=compute)[:, is_hidden])
        assert np.isfinite(got[:, ~is_hidden]).all() == np.isfinite(junk)


def test_one_query_shares_a_long_cache_among_threads():
    q, cache = np.ones((1, 1, 64), np.float16), np.ones((1, 50_000, 64), np.float16)
    qk.set_num_threads(2)
    with qk.trace() as calls:
        assert_same(qk.attention(q, cache, cache), q)
    assert calls[0].threads == 2


def test_the_lowest_float_in_a_mask_is_only_added():
    x = np.float32([[[1], [3]]])
    assert qk.attention(0 * x, x, x, mask=np.finfo(np.float32).min).ravel().tolist() == [2, 2]


def test_the_result_may_replace_an_input():
    x = np.random.default_rng(0).standard_normal((2, 300, 16), np.float32)
    assert_same(qk.attention(x, x, x), qk.fuse(lambda a: qk.attention(a, a, a))(x))
    assert_same(qk.attention(x, x, x), qk.attention(x, x, x, out=x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones((5, 8))}, ValueError, "heads, positions, width"),
        ({"q": np.ones((3, 5, 8))}, ValueError, "multiple of the 2 heads"),
        ({"k": np.ones((2, 6, 4))}, ValueError, "last axis"),
        ({"v": np.ones((2, 7, 8))}, ValueError, "the keys of k"),
        ({"k": np.ones((2, 6, 8), np.int8)}, TypeError, "k_scale is None"),
        ({"v_scale": np.ones(6)}, ValueError, r"\(2, 6, 1\)"),
        ({"mask": np.ones((5, 6), np.int64)}, TypeError, "mask has dtype"),
        ({"mask": np.ones((6, 5), bool)}, ValueError, "mask has shape"),
        ({"window": 0}, ValueError, "window is 0"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        qk.attention(**{"q": np.ones((4, 5, 8)), "k": np.ones((2, 6, 8)), "v": np.ones((2, 6, 8))} | changes)
