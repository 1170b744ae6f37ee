"""Runs the passes of a trace on real arrays."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from qkernels.core._expression import Expression
from qkernels.core._interop import Array
from qkernels.core._runtime import is_traced, one_record
from qkernels.fusion._capture import empty, evaluate, window_on
from qkernels.fusion._fused import IS_FIXED, IS_NEW, Shortcut
from qkernels.fusion._nodes import Formula
from qkernels.fusion._passes import Pass, cut_axis, is_cut, passes_of
from qkernels.fusion._steps import Call
from qkernels.fusion._windows import Access, Buffer

type Memory = dict[Buffer, Any]


def _window(memory: Memory, cut: Any, access: Access) -> Array:
    """`cut` narrows an access to the current block, or is None."""
    buffer, offset, shape, strides = cut(access) if cut else access
    return window_on(memory[buffer], offset, shape, strides)


def _bound(memory: Memory, cut: Any, value: Any) -> Any:
    """As `with_leaves`, which would take longer than a small call does."""
    kind = type(value)
    if kind is Access:
        return _window(memory, cut, value)
    if kind is Formula:
        inputs = tuple([_window(memory, cut, access) for access in value.inputs])
        return Expression(value.fragment, inputs, tuple([_window(memory, cut, access) for access in value.more_outs]))
    if kind is tuple or kind is list:
        return kind([_bound(memory, cut, item) for item in value])
    return memory[value] if kind is Buffer else value


def _run_call(call: Call, memory: Memory, cut: Any = None) -> None:
    arguments = [_bound(memory, cut, value) for value in call.arguments]
    keywords = {name: _bound(memory, cut, value) for name, value in call.keywords.items()}
    returned = call.function(*arguments, **keywords)
    if call.takes_out:
        return
    for buffer, value in zip(call.results, returned if isinstance(returned, tuple) else (returned,), strict=False):
        memory[buffer] = np.asarray(value, order="C") if buffer.is_temporary else value


def _block_of(one_pass: Pass, call: Call, first_unit: int, access: Access) -> Access:
    axis = cut_axis(call)
    assert axis is not None
    if not is_cut(call, access):
        return access
    rows_per_unit = access.shape[axis] // one_pass.units
    rows = min(one_pass.block_units, one_pass.units - first_unit) * rows_per_unit
    skipped = 0 if access.buffer in one_pass.scratch else first_unit * rows_per_unit * access.strides[axis]
    return access._replace(
        offset=access.offset + skipped, shape=(*access.shape[:axis], rows, *access.shape[axis + 1 :])
    )


def _allocate(one_pass: Pass, memory: Memory) -> None:
    for call in one_pass.calls:
        for buffer in call.results if call.takes_out else ():
            if buffer in one_pass.scratch:
                elements = buffer.nbytes // buffer.dtype.itemsize
                memory[buffer] = np.empty(elements // one_pass.units * one_pass.block_units, buffer.dtype)
            elif buffer not in memory:
                memory[buffer] = empty(buffer.shape, buffer.dtype, buffer.strides)


def _run_pass(one_pass: Pass, memory: Memory) -> None:
    _allocate(one_pass, memory)
    with one_record("fuse") if len(one_pass.calls) > 1 and is_traced() else nullcontext():
        for first_unit in range(0, one_pass.units, one_pass.block_units):
            for call in one_pass.calls:
                _run_call(call, memory, partial(_block_of, one_pass, call, first_unit) if one_pass.units > 1 else None)


def _is_same_view(array: Array, access: Access, out: Array) -> bool:
    view = window_on(array, *access[1:])
    places = [(one.ctypes.data, one.itemsize, one.shape, one.squeeze().strides) for one in (view, out)]
    return places[0] == places[1]


class Program:
    def __init__(self, calls: Sequence[Call], results: Sequence[Buffer]) -> None:
        self.results = results
        self._preparations = [call for call in calls if call.is_preparation]
        self._calls = [call for call in calls if not call.is_preparation]
        self._passes = list(passes_of(self._calls))
        self._constants = {b: b.constant for call in calls for b in call.reads() if b.constant is not None}
        self._reads = [
            access
            for call in self._calls
            for access in call.accesses()
            if not access.buffer.is_temporary and access.buffer not in results
        ]
        last_readers = {b: i for i, one in enumerate(self._passes) for call in one.calls for b in call.reads()}
        self._last_readers = [(buffer, i) for buffer, i in last_readers.items() if buffer.is_temporary]
        self._is_one_call = len(self._calls) == 1 and self._calls[0].function is evaluate

    def would_spoil_inputs(self, inputs: Memory, outs: Sequence[Array]) -> bool:
        """One elementwise call reads each element before it writes it, so it may run in place."""
        memory = self._constants | inputs
        return any(
            np.may_share_memory(memory[access.buffer], out)
            and not (self._is_one_call and _is_same_view(memory[access.buffer], access, out))
            for access in self._reads
            if access.buffer in memory
            for out in outs
        )

    def run(self, inputs: Memory, outs: Sequence[Array], shortcut: Shortcut | None, bindings: Any) -> list[Array]:
        """If there is a shortcut, the inputs and then the outs are those that it lists."""
        memory = self._constants | inputs
        for call in self._preparations:
            _run_call(call, memory)
        memory |= zip(self.results, outs, strict=False)
        places = self._places([*inputs, *self.results[: len(outs)]]) if shortcut else None
        if shortcut and places:
            _allocate(self._passes[0], memory)
            shortcut.record(partial(_run_call, self._calls[0], memory), places, bindings, self._constants)
        else:
            self._run_passes(memory)
        return [memory[result] for result in self.results]

    def _run_passes(self, memory: Memory) -> None:
        for number, one_pass in enumerate(self._passes):
            _run_pass(one_pass, memory)
            for buffer, last in self._last_readers:
                if last == number:
                    del memory[buffer]

    def _places(self, listed: list[Buffer]) -> list[tuple[int, int, Any]] | None:
        """Where a shortcut finds each operand, in the order of their slots. None if no shortcut can do the work."""
        only_converts = all(call.results and call.results[0].origin for call in self._preparations)
        if not (self._is_one_call and only_converts):
            return None
        (formula,) = self._calls[0].arguments
        out = self._calls[0].keywords["out"]
        if not out.shape or out.shape != out.buffer.shape:
            return None
        places = []
        for buffer, offset, _, _ in (out, *formula.inputs, *formula.more_outs):
            argument = buffer.origin or buffer
            source = listed.index(argument) if argument in listed else IS_NEW if buffer in self.results else IS_FIXED
            places.append((source, offset, buffer.dtype))
        return places
