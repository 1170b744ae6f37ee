"""What fuses, what is refused, and that no result is ever stale."""

import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same

import qkernels as qk

FACTOR = 2


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def passes(function, *arguments):
    with qk.trace() as calls:
        result = qk.fuse(function)(*arguments)
    return result, len(calls)


def often(function, *arguments, **keywords):
    return [function(*arguments, **keywords) for _ in range(3)][-1]


def scratch_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def quantize_rows(x):
    scale = np.abs(x).max(-1, keepdims=True) / 127
    return np.rint(x / scale).astype(np.int8), scale


def quantize_groups(x):
    codes, scale = quantize_rows(x.reshape(-1, 32))
    return (codes * scale).reshape(x.shape) - x, codes.reshape(x.shape)


@pytest.mark.parametrize("function", [quantize_rows, quantize_groups])
@pytest.mark.parametrize("shape", [(3, 64), (1, 5, 7, 96), (4099, 512)])
def test_dynamic_quantization_is_one_pass(backend, function, shape):
    got, count = passes(function, gaussian(*shape))
    for one, want in zip(got, function(gaussian(*shape)), strict=True):
        assert_same(one, want, signed_zeros=False)
    assert count == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt((x**2).mean(axis=-1)[..., None] + 1e-5),
        lambda x: np.exp(x) / np.sum(np.exp(x), -1, keepdims=True),
        lambda x: (x * x).sum() + x.min(),
        lambda x: x - x.max(0) + x.mean((0, 1), keepdims=True),
        lambda x: x.sum(-1)[::-1, None] * x,
        lambda x: np.moveaxis(x[None], 0, 2).squeeze().swapaxes(0, 1).ravel()[3::2] ** 2,
        lambda x: np.multiply(*np.split(np.clip(x, -1, None), 2, axis=-1)),
    ],
)
@pytest.mark.parametrize("shape", [(6, 10), (3000, 400)])
def test_reductions_and_views_follow_numpy(function, shape):
    x = gaussian(*shape)
    np.testing.assert_allclose(qk.fuse(function)(x), function(x.astype(np.float64)), 1e-5, 1e-4)


def test_scratch_memory_does_not_grow():
    x = gaussian(2_000_000, 4)
    out = np.empty_like(x)
    centred = qk.fuse(lambda x: qk.softmax(x - x.mean(-1, keepdims=True)) / x.max(-1, keepdims=True))
    assert scratch_bytes(lambda: centred(x, out=out)) < 1 << 20
    dot = qk.fuse(lambda a, b: (a * b).sum())
    assert scratch_bytes(lambda: dot(x, out)) < 1 << 20


def test_work_on_a_product_joins_it(matmul_backend):
    x, w, residual = gaussian(5, 64), qk.quantize_weights(gaussian(64, 48)), gaussian(5, 48)

    def layer(x, w, residual):
        y = x @ w + residual
        return y, np.maximum(y, 0) * y

    got, count = passes(layer, x, w, residual)
    for one, want in zip(got, layer(x, w, residual), strict=True):
        assert_same(one, want, signed_zeros=False)
    assert count == 1
    got, count = passes(
        lambda x: qk.quantize(qk.matmul(qk.rms_norm(x * 2), w, compute="int8").reshape(5, 4, 12), 0.1), x
    )
    assert_same(got, qk.quantize(qk.matmul(qk.rms_norm(x * 2), w, compute="int8"), 0.1).reshape(5, 4, 12))
    assert count == 2


@pytest.mark.parametrize(
    ("scale_shape", "options"),
    [
        ((), {}),
        ((300,), {}),
        ((512,), {}),
        ((300,), {"zero_point": 3}),
        ((16, 300), {"axis": 0, "group_size": 32}),
        ((512, 3), {"group_size": 100}),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_dequantized_matrix_is_multiplied_by_its_codes(scale_shape, options, transposed):
    codes, scale = (gaussian(512, 300) * 30).astype(np.int8), gaussian(*scale_shape, 1)[..., 0]
    x = gaussian(2, 300 if transposed else 512)

    def product(x, codes, scale):
        w = qk.dequantize(codes, scale, **options)
        return x @ (w.T if transposed else w)

    for function, arguments in ((product, (x, codes, scale)), (lambda x: product(x, codes, scale), (x,))):
        with qk.trace() as calls:
            got = qk.fuse(function)(*arguments)
        np.testing.assert_allclose(got, product(x, codes, scale), 1e-4, 1e-2)
        assert [call.op for call in calls] == ["matmul"]


def test_our_own_functions_give_what_they_do_outside(backend):
    def mixed(x, q, ids, scale, w):
        parameters = qk.choose_qparams(x, axis=0)
        codes = qk.quantize(x, *parameters, axis=0)
        product = qk.ele_qmul(codes, q, 0.5, scale, 4.0)
        halves = qk.binary("add", product, ids, a_scale=scale, post_ops=["gelu"], out_dtype=np.float16)
        return halves, qk.rope(w.take(ids), x[0, :2], x[1, :2]), qk.reduce("max", q, 0), qk.requantize(ids, 1 << 30, 31)

    arguments = gaussian(4, 6), np.ones((4, 6), np.int8), np.arange(6), 0.25, qk.quantize_weights(gaussian(8, 9))
    for got, want in zip(often(qk.fuse(mixed), *arguments), mixed(*arguments), strict=True):
        assert_same(got, want)


def test_dtypes_are_those_of_chains():
    bytes_, halves = np.int8([100, -100]), np.float16([1, 2])
    assert_same(qk.fuse(lambda a: a * 3 - a * 2)(bytes_), bytes_)
    assert_same(qk.fuse(lambda a: (a * 3).astype(np.int8) - a)(bytes_), np.int8([27, -28]))
    assert_same(qk.fuse(lambda a, h, f: a * h * f)(bytes_, halves, 0.5), np.float16([50, -100]))
    assert_same(qk.fuse(lambda h: ~((h > 0) & (h < 2)))(halves), np.array([False, True]))
    assert_same(qk.fuse(lambda a: a.sum())(bytes_ // 2 + 60), np.int32(120))
    assert_same(
        qk.fuse(lambda d: d.astype(np.int32))(np.array([2**30 + 0.9, -1.9999999999, 1e30])),
        np.int32([2**30, -1, 2**31 - 1]),
    )


def test_python_floats_are_inputs_and_keep_their_precision():
    traces = []

    @qk.fuse
    def decay(x, beta):
        traces.append(None)
        return x * (1 - beta), x.astype(np.int32) > beta

    for beta in (0.999, 0.99999999, 1.5):
        scaled, above = often(decay, np.ones(2, np.float32), beta)
        assert scaled.tolist() == [np.float32(1 - beta)] * 2
        assert above.tolist() == [beta < 1] * 2
    assert len(traces) == 1


def scaled(x):
    return x * FACTOR


def test_rebinding_a_variable_traces_again(monkeypatch):
    shift = np.float32([1, 1])
    fused = qk.fuse(lambda x: scaled(x) + shift)
    x = np.float32([1, 2])
    assert often(fused, x).tolist() == [3, 5]
    monkeypatch.setitem(globals(), "FACTOR", 10)
    assert often(fused, x).tolist() == [11, 21]
    shift = np.float32([0, 5])
    assert often(fused, x).tolist() == [10, 25]
    shift[0] = 7
    assert often(fused, x).tolist() == [17, 25]


def test_no_change_of_the_arguments_goes_unnoticed():
    def formula(a, b, factor, count=1):
        return (a[1:] - b[:-1]) * factor + count

    fused = qk.fuse(formula)
    grid = gaussian(12, 12)
    arrays = [grid, grid.T, grid[::-1], grid[:6], grid.astype(">f4"), grid + 1]
    for backend in qk.backends():
        qk.set_backend(backend)
        for a in arrays:
            for factor, count in ((2.0, 1), (3.0, 1), (np.float32(4), 1), (np.float32(5), 1), (2, 1), (3, 1), (2.0, 2)):
                qk.set_num_threads(count)
                for b in (a, a.copy()):
                    assert_same(often(fused, a, b, factor, count=count), formula(a, b, factor, count))


@pytest.mark.parametrize("length", [5, 100, 5000])
def test_out_may_overlap_the_inputs(length):
    swap = qk.fuse(lambda a, b: (b, a + b))
    for _ in range(3):
        a, b = gaussian(2, length)
        want = b.copy(), a + b
        assert_same(np.stack(swap(a, b, out=(a, b))), np.stack(want))
    double = qk.fuse(lambda a: a * 2)
    often(double, gaussian(length), out=np.empty(length, np.float32))
    x = gaussian(length + 1)
    assert_same(double(x[:-1], out=x[1:]), gaussian(length + 1)[:-1] * 2)
    x = gaussian(3, length)
    assert_same(
        qk.fuse(lambda a: a[::-1] - a.max(-1, keepdims=True))(x, out=x),
        gaussian(3, length)[::-1] - gaussian(3, length).max(-1, keepdims=True),
    )


def test_threads_share_a_fused_function():
    fused = qk.fuse(lambda x, shift: x * 2 + shift)
    x = gaussian(50_000)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: np.array_equal(fused(x, float(n)), x * 2 + n), range(200)))


def test_arguments_that_are_parameters_are_checked_on_each_call():
    fused = qk.fuse(lambda x, scale, wide: qk.binary("add", qk.quantize(x, scale), wide))
    often(fused, gaussian(3), 0.5, np.arange(3))
    with pytest.raises(ValueError, match="must not be 0"):
        fused(gaussian(3), 0.0, np.arange(3))
    with pytest.raises(OverflowError, match="must fit int32"):
        fused(gaussian(3), 0.5, np.arange(3) << 40)


def in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.sin, "np.sin"),
        (np.cumsum, "np.cumsum"),
        (np.add.reduce, "np.add.reduce"),
        (np.asarray, "conversion"),
        (lambda x: x.argmax(), "ndarray.argmax"),
        (lambda x: x if x.sum() > 0 else -x, "`if`"),
        (lambda x: x**3, r"\*\* by 3"),
        (lambda x: x[[0, 1]], "indexing"),
        (lambda x: x @ x, "@ of float arrays"),
        (lambda x: x * math.sqrt(x[0, 0]), "math module"),
        (lambda x: x + np.ones(2), "astype"),
        (lambda x: x.sum(dtype=np.float64), "np.sum with"),
        (lambda x: qk.unary("relu", x, out=np.empty((2, 2), np.float32)), "`out`"),
        (lambda x: None, "returns a NoneType"),
        (in_place, "in place"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(TypeError, match=message):
        qk.fuse(function)(gaussian(2, 2))


def test_limits():
    with pytest.raises(ValueError, match="at most 64"):
        qk.fuse(lambda *terms: sum(terms))(*[gaussian(2)] * 65)
    with pytest.raises(ValueError, match="1000 operations"):
        qk.fuse(lambda x: sum([x] * 1001))(gaussian(2))
    assert qk.fuse(sum)([np.ones(2, np.int8)] * 64).tolist() == [64, 64]


def test_fused_functions_nest_and_pickle():
    inner = pickle.loads(pickle.dumps(qk.fuse(scaled)))
    got, count = passes(lambda x: inner(x) + 1, np.int8([1, 2]))
    assert (got.tolist(), count) == ([3, 5], 1)
