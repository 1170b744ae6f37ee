"""Reductions, softmax, the norms and rope, against NumPy in float64."""

import numpy as np
import pytest
import reference as ref
from support import FLOATS, INTEGERS, assert_same, cases, draw_machine, pick, scattered, values

import qkernels as qk

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
REDUCTIONS["absmax"] = lambda x, **how: np.abs(x).max(**how)


def random_shape(rng):
    while True:
        shape = tuple(pick(rng, [1, 2, 3, 7, 16, 33, 70, 300, 2500, 9000, 140_000]) for _ in range(rng.integers(1, 5)))
        if np.prod(shape, dtype=float) <= 300_000:
            return shape


def random_axes(rng, ndim):
    return pick(rng, [None, -1, -1, int(rng.integers(ndim)), tuple(np.flatnonzero(rng.random(ndim) < 0.5).tolist())])


def test_reductions_match_the_reference(backend):
    for index, rng in cases(300, "reduce"):
        shape, op, dtype = random_shape(rng), pick(rng, list(REDUCTIONS)), pick(rng, [np.float32, *FLOATS, *INTEGERS])
        how = {"axis": random_axes(rng, len(shape)), "keepdims": rng.random() < 0.5}
        x = values(rng, shape, dtype)
        lanes = ref.lanes(x)
        is_float = lanes.dtype.kind == "f"
        if is_float and op in ("sum", "mean"):
            x = rng.standard_normal(shape).astype(dtype)
            lanes = ref.lanes(x)
        draw_machine(rng)
        wanted_type = np.float32 if is_float or op == "mean" else np.int32
        got = qk.reduce(op, pick(rng, [x, scattered(rng, x)]), **how, out_dtype=wanted_type)
        want = REDUCTIONS[op](lanes.astype(np.float64) if is_float else lanes, **how)
        if wanted_type == np.float32 and op in ("sum", "mean"):
            bound = 4e-6 * REDUCTIONS[op](np.abs(lanes.astype(np.float64)), **how)
            assert (np.abs(got - want) <= bound).all(), f"case {index}"
        else:
            assert_same(got, (want if is_float else ref.saturate(want)).astype(wanted_type), f"case {index}", False)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_long_sum_keeps_its_bound(backend, axis):
    x = np.broadcast_to(np.float32(0.1), (1_000_000, 17) if axis == 0 else (17, 1_000_000))
    assert qk.reduce("sum", x, axis) == pytest.approx(
        (17 if axis is None else 1) * 1e6 * float(np.float32(0.1)), rel=4e-6
    )


def test_a_reduction_loads_and_stores_like_a_chain(backend):
    q = np.uint8([[10, 12, 14], [20, 22, 30]])
    out = np.zeros((2, 2), np.int8)
    loading = {"x_scale": [[0.5], [2]], "x_zero_point": 10}
    qk.reduce("sum", q, 1, keepdims=True, **loading, post_ops=[("add", [0, 100])], out_scale=2, out=out)
    assert out.tolist() == [[2, 52], [42, 92]]
    assert [qk.reduce(op, q).dtype for op in REDUCTIONS] == [np.int32, np.float32, np.uint8, np.uint8, np.int32]
    assert qk.reduce("absmax", np.int8([-128, 5])) == 128
    assert qk.reduce("sum", np.zeros((0, 2), np.int8), 0).tolist() == [0, 0]
    assert qk.reduce("max", 2.5) == 2.5


def expected_rows(name, x, gain, bias):
    if name == "softmax":
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    x = x - x.mean(-1, keepdims=True) if name == "layer_norm" else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gain + (bias if name == "layer_norm" else 0)


def test_softmax_and_the_norms_meet_their_bound(backend):
    for index, rng in cases(200, "rows"):
        shape, name = random_shape(rng), pick(rng, ["softmax", "rms_norm", "layer_norm"])
        x = rng.standard_normal(shape).astype(pick(rng, [np.float32, np.float32, *FLOATS]))
        gain, bias = (
            rng.uniform(1, 2, shape[-1]).astype(pick(rng, [np.float32, np.float32, np.float16])) for _ in "gb"
        )
        arguments = {"softmax": (), "rms_norm": (gain,), "layer_norm": (gain, bias)}[name]
        options = {} if name == "softmax" else {"eps": 0.1}
        draw_machine(rng)
        out = np.zeros(shape, np.float32)
        got = getattr(qk, name)(
            pick(rng, [x, scattered(rng, x)]), *arguments, **options, out=pick(rng, [out, scattered(rng, out)])
        )
        want = expected_rows(name, ref.lanes(x).astype(np.float64), gain, bias)
        assert (
            np.abs(got - want) <= 4e-6 * np.maximum(np.abs(want).max(-1, keepdims=True), 2 * bool(arguments))
        ).all(), f"case {index}"
        codes = getattr(qk, name)(x, *arguments, **options, post_ops=["abs"], out_scale=0.03, out_dtype=np.uint8)
        assert_same(codes, ref.store(np.abs(got).astype(np.float32), np.uint8, 0.03, 0), f"case {index}")


@pytest.mark.parametrize("length", [5, 100, 200_000])
def test_a_row_depends_on_neither_threads_nor_other_rows(backend, length):
    x = np.random.default_rng(0).standard_normal((7, length), np.float32)
    x[3, 2] = np.nan
    for function in (qk.softmax, qk.layer_norm, lambda rows: qk.reduce("sum", rows, -1)):
        qk.set_num_threads(5)
        together, transposed = function(x), function(np.asfortranarray(x))
        qk.set_num_threads(1)
        assert_same(transposed, together)
        assert_same(function(x[5]), together[5])
        assert np.isnan(together[3]).all()


@pytest.mark.parametrize("length", [16, 100, 3000, 70_000])
def test_layer_norm_of_rows_that_are_far_from_zero(backend, length):
    """Their plain squares would cancel, or overflow."""
    means = np.float32([0, 0.9, 1.1, -30, 0, 1000, 2**64])[:, None]
    spreads = np.float32([1, 1, 1, 1, 1, 1, 2**52])[:, None]
    x = means + spreads * np.random.default_rng(0).standard_normal((len(means), length), np.float32)
    centred = x - x.mean(1, np.float64, keepdims=True)
    got = qk.layer_norm(x, eps=0)
    error_of_mean = np.abs(means) / spreads * 2**-22
    assert (np.abs(got - centred / centred.std(1, keepdims=True)) <= 1e-5 + error_of_mean).all()
    for row in range(len(x)):
        assert_same(qk.layer_norm(x[row], eps=0), got[row])


def test_results_may_overlap_inputs(backend):
    x = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    for call in (
        lambda a, **out: qk.softmax(a, **out),
        lambda a, **out: qk.layer_norm(a.T, **out),
        lambda a, **out: qk.rms_norm(a, a[0], **out),
        lambda a, **out: qk.rope(a, a[0, :20], a[1, :20], **out),
    ):
        out = x.copy()
        assert_same(call(out, out=out), call(x))
    out = x.copy()
    assert_same(qk.reduce("sum", out, 1, out=out[0]), qk.reduce("sum", x, 1))


def test_rope_matches_its_formula(backend):
    for index, rng in cases(100, "rope"):
        shape = (*rng.integers(1, 20, rng.integers(3)), pick(rng, [2, 7, 32, 64, 80, 128]))
        pairs = pick(rng, [shape[-1] // 2, int(rng.integers(shape[-1] // 2 + 1))])
        table_shape = (*(pick(rng, [1, length]) for length in shape[rng.integers(len(shape)) : -1]), pairs)
        x = rng.standard_normal(shape).astype(pick(rng, [np.float32, np.float16]))
        cos, sin = rng.standard_normal((2, *table_shape), np.float32)
        interleaved = rng.random() < 0.5
        first, second = np.s_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2] if interleaved else np.s_[:pairs, pairs : 2 * pairs]
        want = x.astype(np.float32)
        a, b = want[..., first].copy(), want[..., second].copy()
        want[..., first], want[..., second] = a * cos - b * sin, a * sin + b * cos
        got = qk.rope(scattered(rng, x), scattered(rng, cos), sin, interleaved=interleaved)
        assert_same(got, want.astype(x.dtype), f"case {index}")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: qk.reduce("product", x), "op is 'product'"),
        (lambda x: qk.reduce("sum", x, 2), "axis 2 is out of bounds"),
        (lambda x: qk.reduce("max", x[:0], 0), "axis 0 of x is empty"),
        (lambda x: qk.softmax(1.0), "x has no axes"),
        (lambda x: qk.rms_norm(x, np.ones(3)), "gain has shape"),
        (lambda x: qk.layer_norm(x, eps=-1), "eps is -1"),
        (lambda x: qk.rope(x, np.ones(3), np.ones(3)), "cos has shape"),
        (lambda x: qk.rope(x, np.ones(2), np.ones(1)), "sin has 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 4), np.float32))
