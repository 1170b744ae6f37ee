"""Between the logical arrays of weights and the panels that engine.h describes, by the elementwise kernels."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary
from qkernels.weights._panels import OCTET, PANEL

type Array = NDArray[Any]

QUAD = OCTET // 2
CACHE_LINE = 64
ROWS_AT_ONCE = 128  # when rows are contiguous, this many stay cached while their panels are written

# Work that needs copies goes in blocks, which are small beside the whole array, yet worth a call each.
BLOCKS_PER_ARRAY = 32
SMALLEST_BLOCK = 1 << 14  # elements
LARGEST_BLOCK = 1 << 20


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def pieces(length: int, unit: int) -> Iterator[tuple[slice, slice, int]]:
    """The whole units of an axis, then the short last one: their elements, their indices and their length."""
    whole = length // unit
    if whole:
        yield slice(0, whole * unit), slice(0, whole), unit
    if length % unit:
        yield slice(whole * unit, length), slice(whole, whole + 1), length % unit


def blocks(shape: tuple[int, ...], item_size: int = 1) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `shape` in C order, where each position stands for `item_size` elements that stay together."""
    elements = math.prod(shape) * item_size
    if not elements:
        return
    block_elements = min(max(elements // BLOCKS_PER_ARRAY, SMALLEST_BLOCK), LARGEST_BLOCK)
    room = block_elements // item_size
    slices_by_axis: list[list[slice]] = []
    for length in reversed(shape):
        step = max(room, 1)
        slices_by_axis.insert(0, [slice(start, min(start + step, length)) for start in range(0, length, step)])
        room //= length
    yield from itertools.product(*slices_by_axis)


def split(x: Array, axis: int, unit: int) -> Array:
    """A view with a negative `axis` as two, the second of length `unit`."""
    return x.reshape(*x.shape[:axis], x.shape[axis] // unit, unit, *x.shape[x.ndim + axis + 1 :])


def code_bias(bits: int, signed: bool) -> int:
    """What makes the codes unsigned."""
    return signed << (bits - 1)


def lanes_of(packed: Array, batch: tuple[int, ...], bits: int) -> Array:
    """A view with the axes (..., panel, column, octet, line, byte)."""
    lines = bits // 4
    octets = packed.shape[-1] // (lines * CACHE_LINE)
    return np.moveaxis(packed.reshape(*batch, packed.shape[1], octets, lines, PANEL, QUAD), -2, -4)


def column_blocks(lanes: Array, shape: tuple[int, ...]) -> Iterator[tuple[Array, int, int]]:
    """Parts of `lanes`, which has one batch axis, in the order of the columns; and their matrices and columns."""
    k, n = shape[-2:]
    for matrices, panels, in_panel in blocks(lanes.shape[:3], k):
        first = panels.start * PANEL + in_panel.start
        end = min((panels.stop - 1) * PANEL + in_panel.stop, n)
        if first < end:
            yield lanes[matrices, panels, in_panel], matrices.stop - matrices.start, end - first


def _write_octets(codes: Array, lanes: Array, bits: int) -> None:
    bias = code_bias(bits, codes.dtype == np.int8)
    for columns, panels, width in pieces(codes.shape[-1], PANEL):
        source = split(split(split(codes[..., columns].swapaxes(-1, -2), -2, width), -1, OCTET), -1, QUAD)
        out = lanes[..., panels, :width, :, :, :]
        if bits == 8:
            binary("xor", source.view(np.uint8), bias, out=out)
        else:
            binary("mul", source[..., 1:, :], 16, post_ops=[("add", source[..., :1, :]), ("add", 17 * bias)], out=out)


def allocate_codes(shape: tuple[int, ...], bits: int) -> Array:
    *batch, k, n = shape
    return aligned_zeros((math.prod(batch), -(-n // PANEL), 1, -(-k // OCTET) * PANEL * bits), np.uint8)


def write_codes(codes: Array, lanes: Array, bits: int) -> None:
    *batch, k, n = codes.shape
    whole = k - k % OCTET
    step = ROWS_AT_ONCE if abs(codes.strides[-1]) < abs(codes.strides[-2]) and n > 1024 else max(whole, 1)
    for start in range(0, whole, step):
        end = min(start + step, whole)
        _write_octets(codes[..., start:end, :], lanes[..., start // OCTET : end // OCTET, :, :], bits)
    if whole < k:
        last = np.zeros((*batch, OCTET, n), codes.dtype)
        last[..., : k - whole, :] = codes[..., whole:, :]
        _write_octets(last, lanes[..., -1:, :, :], bits)


def read_lanes(lanes: Array, k: int, bits: int, signed: bool) -> Array:
    """From (..., octet, line, byte) to the codes (..., K)."""
    codes = np.empty((*lanes.shape[:-2], 2, QUAD), np.int8 if signed else np.uint8)
    bias = code_bias(bits, signed)
    if bits == 8:
        binary("xor", lanes, bias, out=codes.view(np.uint8))
    else:
        binary("shr", lanes, np.array([[0], [4]], np.uint8), post_ops=[("and", 15), ("sub", bias)], out=codes)
    return codes.reshape(*codes.shape[:-3], codes.shape[-3] * OCTET)[..., :k]


def pack_parameter(values: Array, dtype: Any) -> Array:
    """From (batches, groups, N or 1) to (batches, panels or 1, groups, 16)."""
    batches, groups, n = values.shape
    packed = aligned_zeros((batches, -(-n // PANEL), groups, PANEL), dtype)
    if n == 1:
        reorder(np.broadcast_to(values[:, None], packed.shape), out=packed)
        return packed
    for columns, panels, width in pieces(n, PANEL):
        reorder(split(values[..., columns], -1, width).swapaxes(1, 2), out=packed[:, panels, :, :width])
    return packed


def read_parameter(packed: Array, n: int) -> Array:
    """The reverse of `pack_parameter`, for the `n` that it was given."""
    batches, panels, groups, _ = packed.shape
    return packed.swapaxes(1, 2).reshape(batches, groups, panels * PANEL)[..., :n]
