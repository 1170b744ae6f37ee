"""Quantizing for a small error of the layer's output."""

import numpy as np
import pytest

import qkernels as qk

FORMS = [{"bits": 4}, {"bits": 3, "symmetric": True}, {"bits": 2, "group_size": 20}, {"bits": 8}]
FORMS += [{"bits": 4, "codebook": np.linspace(-1, 1, 16) ** 3}]


@pytest.fixture
def layer():
    """Inputs that are correlated, and of very different sizes."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 20)) @ rng.standard_normal((20, 150)) + rng.standard_normal((2000, 150))
    return x * rng.lognormal(0, 1, 150), rng.standard_normal((2, 150, 70)).astype(np.float32)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: str(form["bits"]))
def test_more_knowledge_gives_a_smaller_error_on_unseen_inputs(layer, form):
    x, w = layer
    seen, unseen = x[:1000], x[1000:]
    plain, by_squares, by_gram = (
        np.linalg.norm(unseen @ (qk.quantize_weights(w, importance=importance, **form).dequantize() - w))
        for importance in (None, (seen**2).mean(0), seen.T @ seen)
    )
    assert by_squares < 0.97 * plain
    assert by_gram < 0.8 * by_squares


def test_carrying_errors_is_gptq(layer):
    """The reference solves for the best remaining weights after each row."""
    x, (w, _) = layer
    gram = x.T @ x
    parts = qk.quantize_weights(w, bits=4, importance=gram).unpack()
    gram += 0.01 * gram.diagonal().mean() * np.eye(len(gram))
    order = np.argsort(-gram.diagonal())
    values, codes = w.astype(np.float64), np.empty(w.shape)
    for done, row in enumerate(order):
        scale, zero = parts["scale"][row // 32], parts["zero_point"][row // 32]
        codes[row] = np.clip(np.rint(values[row] / scale) + zero, -8, 7)
        later = order[done + 1 :]
        change = (codes[row] - zero) * scale - values[row]
        values[later] -= np.outer(np.linalg.solve(gram[np.ix_(later, later)], gram[later, row]), change)
    assert (codes == parts["codes"]).mean() > 0.995


def test_searched_scales_take_two_bytes_and_leave_the_input_alone():
    w = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    before = w.copy()
    assert qk.quantize_weights(w, bits=4, importance=np.zeros((64, 64))).nbytes * 8 == 4.75 * w.size
    assert (w == before).all()
    assert not qk.quantize_weights(w * 0, bits=4, importance=np.ones(64)).dequantize().any()


@pytest.mark.parametrize(
    ("importance", "message"),
    [(np.ones(3), "shape"), ([1, np.nan], "NaN"), ([1, -1], "negative"), ([[1, 9], [9, 1]], "semidefinite")],
)
def test_an_impossible_importance_is_refused(importance, message):
    with pytest.raises(ValueError, match=message):
        qk.quantize_weights(np.ones((2, 2)), importance=importance)
