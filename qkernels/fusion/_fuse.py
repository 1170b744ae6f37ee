"""fuse: finds the trace that suits a call's arguments, or makes it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qkernels.core._arrays import check_out
from qkernels.core._dispatch import intercepting
from qkernels.core._interop import Array, announce_write, is_array_like, to_array, to_writable_array
from qkernels.fusion._bindings import Binding, bindings_of
from qkernels.fusion._fused import Fused, Shortcut, are_current
from qkernels.fusion._nodes import Node
from qkernels.fusion._numpy import NumpyTracer
from qkernels.fusion._program import Program
from qkernels.fusion._schedule import schedule
from qkernels.fusion._steps import Step, leaves, with_leaves
from qkernels.fusion._traced import TracedWeights
from qkernels.fusion._windows import Buffer, Shape, dense_strides
from qkernels.weights._filters import PackedFilters
from qkernels.weights._weights import PackedWeights

MOST_INPUTS = 64
MOST_TRACES = 256  # of one function; the oldest make room


@dataclass(frozen=True)
class _Input:
    """Marks the place of an input among the arguments."""

    given: Any
    value: Any


def _holds_arrays(value: Any) -> bool:
    return any(
        hasattr(leaf, "_contents") or (is_array_like(leaf) and not isinstance(leaf, np.generic))
        for leaf in leaves(value)
    )


def _mark_inputs(value: Any) -> Any:
    """Inputs may be within tuples, lists and dicts. One of those that holds no array is a constant."""
    if isinstance(value, float):
        return value if math.isinf(value) else _Input(value, float(value))  # an infinite bound is no bound at all
    if isinstance(value, np.integer) and not np.can_cast(value.dtype, np.int32):
        return int(value)
    if isinstance(value, np.generic | PackedWeights | PackedFilters):
        return _Input(value, value)
    if is_array_like(value):
        return _Input(value, value if type(value) is np.ndarray else to_array(value, "an argument"))
    if type(value) in (tuple, list, dict) and _holds_arrays(value):
        return with_leaves(value, _mark_inputs)
    return value


def _key(value: Any) -> Any:
    """Arguments with equal keys can share a trace."""
    if type(value) is _Input:
        held = value.value
        if isinstance(held, np.ndarray):
            return held.dtype, held.shape, held.strides
        return held._contents.format_key() if hasattr(held, "_contents") else type(held)
    if type(value) is dict:
        return dict, _key(list(value.items()))
    if type(value) is list or isinstance(value, tuple):
        return type(value), *map(_key, value)
    if not isinstance(value, Hashable):
        raise TypeError(f"an argument is a {type(value).__name__}; a fused function's constants must be hashable")
    return type(value), value.hex() if isinstance(value, float) else value


@dataclass(frozen=True)
class _Result:
    node: Node
    before_narrowing: Node | None
    shape: Shape
    dtype: Any

    def new_buffer(self) -> Buffer:
        """Its axes are in the order of an input that spans it."""
        order = None
        for window in sorted(self.node.windows, key=lambda window: (window.buffer.is_temporary, window.axes)):
            if window.shape == self.shape and window.has_plain_axes and all(axis[0][1] for axis in window.axes if axis):
                strides = window.access().strides
                order = sorted(reversed(range(len(strides))), key=lambda axis: abs(strides[axis]))
                break
        return Buffer(self.dtype, self.shape, dense_strides(self.shape, self.dtype.itemsize, order))


@dataclass
class _Trace:
    inputs: list[Buffer]
    steps: list[Step]
    results: list[_Result]
    returns_tuple: bool
    bindings: tuple[Binding, ...]
    programs: dict[Hashable, Program] = field(default_factory=dict)

    def program_for(self, outs: Sequence[Array]) -> Program:
        key = tuple((out.dtype, out.strides) for out in outs)
        if (program := self.programs.get(key)) is None:
            buffers = [Buffer(out.dtype, out.shape, out.strides) for out in outs]
            buffers = buffers or [result.new_buffer() for result in self.results]
            nodes = [
                (result.before_narrowing if buffer.dtype == result.dtype else None) or result.node
                for result, buffer in zip(self.results, buffers, strict=True)
            ]
            program = Program(schedule(self.steps, nodes, buffers), buffers)
            _remember(self.programs, key, program)
        return program

    def checked_outs(self, out: Any) -> list[Array]:
        given = out if isinstance(out, tuple) else (out,)
        if len(given) != len(self.results):
            raise ValueError(
                f"out has {len(given)} arrays; it must have one for each of the {len(self.results)} results"
            )
        outs = [one if type(one) is np.ndarray else to_writable_array(one) for one in given]
        for i, (array, result) in enumerate(zip(outs, self.results, strict=True)):
            check_out(array, result.shape)
            if any(np.may_share_memory(array, other, max_work=100_000) for other in outs[:i]):
                raise ValueError(f"out[{i}] overlaps an earlier array of out; each result needs its own memory")
        return outs


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    for old in list(cache)[:-MOST_TRACES]:
        cache.pop(old, None)


def _trace(function: Callable[..., Any], arguments: Any, keywords: Any) -> _Trace:
    tracer = NumpyTracer()
    inputs: list[Buffer] = []

    def traced(argument: Any) -> Any:
        if type(argument) is not _Input:
            return argument
        value = argument.value
        inputs.append(Buffer(value.dtype, value.shape, value.strides) if isinstance(value, np.ndarray) else Buffer())
        if isinstance(value, np.ndarray):
            return tracer.array(inputs[-1], "an argument")
        if isinstance(value, float):
            return tracer.host_float(inputs[-1], value, is_argument=True)
        if isinstance(value, np.generic):
            return tracer.array(tracer.as_array(inputs[-1], value.dtype, inputs[-1]), "an argument")
        return TracedWeights(tracer, inputs[-1], value)

    traced_arguments, traced_keywords = with_leaves((arguments, keywords), traced)
    callables = [leaf for leaf in leaves((arguments, keywords)) if callable(leaf)]
    bindings = bindings_of(function, *callables)
    try:
        with intercepting(tracer.intercept):
            returned = function(*traced_arguments, **traced_keywords)
            returns_tuple = isinstance(returned, tuple | list)
            values = [tracer.as_result(value) for value in (returned if returns_tuple else [returned])]
    finally:
        tracer.is_open = False
    results = [_Result(value.node, value.before_narrowing, value.shape, value.dtype) for value in values]
    return _Trace(inputs, tracer.steps, results, returns_tuple, bindings + bindings_of(*tracer.inlined))


class _Runner:
    """The general way through a call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[Hashable, _Trace] = {}

    def __call__(self, shortcut: Shortcut | None, /, *given: Any, out: Any = None, **named: Any) -> Any:
        try:
            arguments = tuple(map(_mark_inputs, given))
            keywords = {name: _mark_inputs(value) for name, value in named.items()}
            key = _key(arguments), _key(keywords)
        except RecursionError:
            raise ValueError("an argument contains itself, or is nested beyond Python's recursion limit") from None
        inputs = [leaf for leaf in leaves((arguments, keywords)) if type(leaf) is _Input]
        if len(inputs) > MOST_INPUTS:
            raise ValueError(f"the call has {len(inputs)} inputs; a fused function takes at most {MOST_INPUTS}")
        trace = self._traces.get(key)
        if trace is None or not are_current(trace.bindings):
            trace = _trace(self._function, arguments, keywords)
            _remember(self._traces, key, trace)

        memory = {buffer: one.value for buffer, one in zip(trace.inputs, inputs, strict=True)}
        outs = [] if out is None else trace.checked_outs(out)
        program = trace.program_for(outs)
        if outs and program.would_spoil_inputs(memory, outs):
            copies = [np.empty_like(array) for array in outs]
            trace.program_for(copies).run(memory, copies, None, None)
            for array, copy in zip(outs, copies, strict=True):
                array[...] = copy
        else:
            listed = [one.given for one in inputs] + outs
            returns_as_shortcuts_do = (len(trace.results) > 1) == (
                isinstance(out, tuple) if outs else trace.returns_tuple
            )
            is_listed = shortcut and list(map(id, shortcut.listed)) == list(map(id, listed))
            results = program.run(
                memory, outs, shortcut if is_listed and returns_as_shortcuts_do else None, trace.bindings
            )
        if outs:
            for one in out if isinstance(out, tuple) else (out,):
                announce_write(one)
            return out
        values = tuple(array if array.ndim else array[()] for array in results)
        return values if trace.returns_tuple else values[0]


def fuse(function: Callable[..., Any]) -> Fused:
    """Turn a function of NumPy expressions into one that runs in as few passes over memory as it can.

    It is traced once for each combination of shapes, layouts and dtypes. Arithmetic is that of chains: int32 that
    saturates, or float32. The fused function also takes `out`.

    >>> gated = qk.fuse(lambda x, gate: x * gate / (1 + np.exp(-gate)))
    >>> gated(np.float32([2, 4]), np.float32([0, 100]))
    array([  0., 400.], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; it must be callable")
    return Fused(function, _Runner(function))
