"""Ways to cut an axis into groups without copying."""

from collections.abc import Iterator

from qkernels.core._interop import Array


def pieces(length: int, unit: int) -> Iterator[tuple[slice, slice, int]]:
    """The whole units of an axis, then the short last one: their elements, their indices and their length."""
    whole = length // unit
    if whole:
        yield slice(0, whole * unit), slice(0, whole), unit
    if length % unit:
        yield slice(whole * unit, length), slice(whole, whole + 1), length % unit


def split(x: Array, axis: int, unit: int) -> Array:
    """A view with a negative `axis` as two, the second of length `unit`."""
    return x.reshape(*x.shape[:axis], x.shape[axis] // unit, unit, *x.shape[x.ndim + axis + 1 :])
