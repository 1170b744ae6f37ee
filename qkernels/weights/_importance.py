"""Rounds weights so that the layer's output has a small error, given how its inputs are distributed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qkernels.core._interop import Array, to_array
from qkernels.ops._elementwise import binary
from qkernels.weights._views import pieces, split

DAMPING = 0.01  # of the mean square; it is added to each, lest an input that seemed idle be neglected
SHRINKAGES = np.linspace(
    1.04, 0.72, 9
)  # of a scale. A smaller one clips a few weights, and rounds the rest more finely
CARRIED_AT_ONCE = 128  # rows, whose errors then reach the later ones in one matrix product
ELEMENTS_AT_ONCE = 1 << 17  # so that the errors stay cached


@dataclass(frozen=True)
class Levels:
    """The values that codes can stand for, before their scale: a range of integers, or a codebook."""

    bits: int
    has_zero_points: bool
    codebook: Array | None

    def steps(self, zero_point: Any = 0) -> list[Any]:
        return ["round", ("add", zero_point), ("clip", -(1 << self.bits - 1), (1 << self.bits - 1) - 1)]

    def write_codes(self, w: Array, scale: Array, zero_point: Any, codes: Array) -> None:
        if self.codebook is None:
            binary("div", w, scale, post_ops=self.steps(zero_point), out=codes)
            return
        ascending = np.argsort(self.codebook, kind="stable")
        midpoints = self.codebook[ascending[:-1]] / 2 + self.codebook[ascending[1:]] / 2
        values = binary("div", w, scale, out_dtype=np.float32)
        codes[...] = ascending[0]
        for midpoint, step in zip(midpoints, np.diff(ascending), strict=True):
            binary("gt", values, midpoint, post_ops=[("mul", int(step)), ("add", codes)], out=codes)

    def errors(self, w: Array, scale: Array, zero_point: Any = 0) -> Array:
        """The nearest values, less the weights."""
        restore = [("mul", scale), ("sub", w)]
        if self.codebook is None:
            steps = [*self.steps(zero_point), ("sub", zero_point), *restore]
            return binary("div", w, scale, post_ops=steps, out_dtype=np.float32)
        codes = np.empty_like(w, np.int8)
        self.write_codes(w, scale, 0, codes)
        return binary("mul", self.codebook[codes], scale, post_ops=restore[1:], out_dtype=np.float32)


def checked_importance(given: Any, k: int) -> Array:
    """A damped copy in float64, with a mean square of about 1."""
    importance = np.array(to_array(given, "importance"), np.float64)
    if importance.shape not in ((k,), (k, k)):
        raise ValueError(f"importance has shape {importance.shape}; it must be ({k},) or ({k}, {k})")
    squares = importance if importance.ndim == 1 else np.einsum("ii->i", importance)
    if not np.isfinite(importance).all() or (squares < 0).any():
        raise ValueError("importance holds NaN, inf or a negative mean square; it must be finite and not negative")
    importance /= squares.mean() or 1
    squares += DAMPING
    return importance


def _halved(scale: Array) -> Array:
    """Rounded to float16 where that is close, so that it takes half the room."""
    with np.errstate(over="ignore"):
        half = scale.astype(np.float16).astype(np.float32)
    return np.where(np.abs(half - scale) <= np.abs(scale) / 64, half, scale)


def _search_groups(groups: Array, squares: Array, levels: Levels, scale: Array, zero_point: Array) -> None:
    """Replaces the parameters by the best of those that give a narrower or wider range about the same middle."""
    least = np.full(scale.shape, np.inf, np.float32)
    first_scale = scale.copy()
    low, high = -(1 << levels.bits - 1), (1 << levels.bits - 1) - 1
    middle = (groups.max(1, keepdims=True) + groups.min(1, keepdims=True)) / 2
    for shrinkage in 1 + (SHRINKAGES - 1) * min(1, 2.0 ** (4 - levels.bits)):
        tried = _halved(first_scale * np.float32(shrinkage))
        below = np.floor(-0.5 - middle / tried)
        for zeros in (
            [np.clip(below + up, low, high).astype(np.int8) for up in (0, 1)] if levels.has_zero_points else [0]
        ):
            errors = levels.errors(groups, tried, zeros)
            loss = squares[:, None, :] @ np.square(errors, out=errors)
            is_better = loss < least
            for best, value in ((least, loss), (scale, tried), (zero_point, zeros)):
                np.copyto(best, value, where=is_better)


def search_parameters(
    w: Array, importance: Array, levels: Levels, length: int, scale: Array, zero_point: Array
) -> None:
    """Improves the parameters `(groups, N)` of a matrix in place."""
    squares = (importance if importance.ndim == 1 else importance.diagonal()).astype(np.float32)
    width = max(ELEMENTS_AT_ONCE // len(w), 64)
    for start in range(0, w.shape[1], width):
        columns = slice(start, start + width)
        for rows, indices, size in pieces(len(w), length):
            at = (indices, None, columns)
            groups = split(w[rows, columns], -2, size)
            _search_groups(groups, squares[rows].reshape(-1, size), levels, scale[at], zero_point[at])


def error_carriers(gram: Array) -> tuple[Array, Array]:
    """The order in which to round the rows, and how much of each earlier row's change each one must make up for.

    With `gram = U D U.T` for a unit upper triangle U, the output's squared error is the sum of D times the squares of
    `U.T @ changes`. Each row can choose its own term, given the rows before it. This gives GPTQ's result.
    """
    order = np.argsort(-gram.diagonal(), kind="stable")  # the last rows have no one to make up for them
    backwards = order[::-1]
    try:
        upper = np.linalg.cholesky(gram[np.ix_(backwards, backwards)])[::-1, ::-1]
    except np.linalg.LinAlgError:
        raise ValueError("importance is not positive semidefinite; it must be a Gram matrix, x.T @ x") from None
    return order, (upper / upper.diagonal()).T.astype(np.float32, order="C")


def carry_errors(
    w: Array, carriers: tuple[Array, Array], levels: Levels, length: int, scale: Array, zero_point: Array
) -> None:
    """Moves each row of a matrix, in place, to the value that its codes should be nearest to."""
    order, carry = carriers
    changes = np.empty_like(w)  # in the order of rounding
    for start in range(0, len(w), CARRIED_AT_ONCE):
        stop = min(start + CARRIED_AT_ONCE, len(w))
        owed = carry[start:stop, :start] @ changes[:start]
        for i, row in enumerate(order[start:stop], start):
            shift = owed[i - start] + carry[i, start:i] @ changes[start:i]
            w[row] -= shift
            np.subtract(levels.errors(w[row], scale[row // length], zero_point[row // length]), shift, out=changes[i])
