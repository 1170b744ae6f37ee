"""The limits that docs/api.md states. Were a refusal not quick, these inputs would take hours."""

import functools

import numpy as np
import pytest

import qkernels as qk

X = np.ones(4, np.float32)
ROW = X[None, :, None]
W = qk.pack_weights(np.ones((4, 4), np.int8))


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def nested(depth, value):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


BEYOND = {
    "x is not an array of numbers": lambda: qk.unary("abs", nested(65, 1.0)),
    "at most 32 axes": lambda: qk.pack_weights(np.ones((1,) * 33, np.int8)),
    "1000000 steps": lambda: qk.unary("abs", X, post_ops=["abs"] * 10**6),
    "more than 1000 operations": lambda: qk.fuse(lambda x: functools.reduce(lambda y, _: y + x, range(10**12), x))(X),
    "65 inputs": lambda: qk.fuse(lambda *xs: xs[0])(*[X] * 65),
    "nested beyond": lambda: qk.fuse(lambda x: X)(nested(2000, X)),
    "padding is 2147483648": lambda: qk.conv(ROW, qk.pack_filters(np.ones((1, 1, 1), np.int8)), padding=2**31),
    "outside the image": lambda: qk.pool("max", ROW, 2, stride=1, padding=[(0, 2**30)]),
}
TOO_LARGE = {
    "unary": lambda: qk.unary("abs", ones(10**7, 10**8)),
    "reduce": lambda: qk.reduce("sum", ones(10**7, 10**8, 2), 2),
    "choose_qparams": lambda: qk.choose_qparams(ones(10**7, 10**8), group_size=(2, 2)),
    "attention": lambda: qk.attention(ones(1, 10**13, 64), ones(1, 4, 64), ones(1, 4, 64)),
    "matmul_top_k": lambda: qk.matmul_top_k(ones(10**15, 4), W, 2),
    "balance_weights": lambda: qk.balance_weights(ones(10**7, 10**8)),
    "quantize_filters": lambda: qk.quantize_filters(ones(10**7, 10**4, 10**4)),
}


@pytest.mark.parametrize("message", BEYOND)
def test_a_call_beyond_a_limit_is_refused(message):
    with pytest.raises(ValueError, match=message):
        BEYOND[message]()


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_result_that_cannot_fit_is_refused(name):
    with pytest.raises(MemoryError):
        TOO_LARGE[name]()


def test_calls_at_the_limits_work():
    x = ones(*[1] * 63, 4)
    assert qk.softmax(x).ravel().tolist() == [0.25] * 4
    assert qk.attention(x, x, x).shape == x.shape
    assert qk.matmul_top_k(x, W, 2)[1].ravel().tolist() == [0, 1]
    assert qk.choose_qparams(x * 127, symmetric=True, group_size=(2, 4))[0].item() == 1
    assert qk.unary(("add", 1), X, post_ops=[("add", X)] * 32).tolist() == [34] * 4
    assert qk.fuse(lambda *xs: sum(xs))(*[X.copy() for _ in range(64)]).tolist() == [64] * 4
    assert qk.pool("sum", ROW, 2**30, stride=1, padding=2**29).ravel().tolist() == [4] * 5
