"""Groups calls into passes. The calls of a pass take turns on blocks of rows, which stay in the cache between them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from qkernels.fusion._steps import Call
from qkernels.fusion._windows import Access, Buffer

BLOCK_ELEMENTS = 1 << 19
MOST_SCRATCH_BYTES = 1 << 19


@dataclass(frozen=True)
class Pass:
    """All its arrays are cut into `units` along the first axis that is longer than 1. A block is some of those."""

    calls: Sequence[Call]
    units: int = 1
    block_units: int = 1
    scratch: frozenset[Buffer] = frozenset()  # temporaries that hold only the current block


def cut_axis(call: Call) -> int | None:
    shape = call.rows_shape or ()
    axis = next((axis for axis, length in enumerate(shape) if length > 1), None)
    needs_whole_rows = call.function.__name__ != "evaluate"
    return None if needs_whole_rows and axis == len(shape) - 1 else axis


def is_cut(call: Call, access: Access) -> bool:
    """Any other access is a parameter that all rows share."""
    return len(access.shape) == len(call.rows_shape or ())


def _stays_within_units(call: Call, access: Access, units: int) -> bool:
    """Whether each unit of the access lies in the same unit of its buffer."""
    axis = cut_axis(call)
    if axis is None or not is_cut(call, access) or min(access.strides) < 0:
        return False
    shape = [length // units if other == axis else length for other, length in enumerate(access.shape)]
    unit_bytes = access.buffer.nbytes // units
    last = access.offset + sum((length - 1) * stride for length, stride in zip(shape, access.strides, strict=True))
    return shape[axis] * access.strides[axis] == unit_bytes and last < unit_bytes


def _in_blocks(calls: Sequence[Call], read_elsewhere: set[Buffer]) -> Pass:
    shapes = [call.rows_shape or () for call in calls]
    axes = [cut_axis(call) for call in calls]
    if len(calls) == 1 or None in axes or any(0 in shape for shape in shapes):
        return Pass(calls)
    units = math.gcd(*(shape[axis or 0] for shape, axis in zip(shapes, axes, strict=True)))
    temporaries = {buffer for call in calls for buffer in call.results if buffer.is_temporary}
    accesses = [(call, access) for call in calls for access in call.accesses() if access.buffer in temporaries]
    if not all(_stays_within_units(call, access, units) for call, access in accesses):
        return Pass(calls)
    scratch = frozenset(temporaries - read_elsewhere)
    scratch_bytes = sum(buffer.nbytes for buffer in scratch)
    blocks = max(max(map(math.prod, shapes)) // BLOCK_ELEMENTS, math.ceil(scratch_bytes / MOST_SCRATCH_BYTES))
    return Pass(calls, units, max(units // blocks, 1), scratch) if blocks > 1 and units > 1 else Pass(calls)


def passes_of(calls: Sequence[Call]) -> Iterator[Pass]:
    for are_rows, group in groupby(calls, lambda call: call.rows_shape is not None):
        together = list(group)
        if not are_rows:
            yield from (Pass([call]) for call in together)
            continue
        read_elsewhere = {buffer for call in calls if call not in together for buffer in call.reads()}
        yield _in_blocks(together, read_elsewhere)
