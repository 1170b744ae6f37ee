"""Traces calls of qkernels' own functions."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from qkernels.core._dispatch import intercepting
from qkernels.core._interop import to_array
from qkernels.fusion._capture import Capture
from qkernels.fusion._fused import Fused
from qkernels.fusion._nodes import formula_of
from qkernels.fusion._quantized import Quantized
from qkernels.fusion._steps import Call, leaves, with_leaves
from qkernels.fusion._traced import Traced, TracedWeights, refuse
from qkernels.fusion._tracer import Tracer
from qkernels.fusion._windows import Buffer
from qkernels.ops._convert import dequantize, fake_quantize, quantize, reorder, requantize
from qkernels.ops._elementwise import binary, select, unary
from qkernels.ops._rows import layer_norm, reduce, rms_norm, softmax

_ELEMENTWISE = (binary, unary, select, quantize, dequantize, fake_quantize, requantize, reorder)
_ON_ROWS = (reduce, softmax, rms_norm, layer_norm)


@cache
def _parameter_names(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _by_name(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    inspect.signature(function).bind(*arguments, **keywords)
    return dict(zip(_parameter_names(function), arguments, strict=False)) | keywords


def _is_given(named: dict[str, Any], *names: str) -> bool:
    """Whether any of these scales or zero points has an effect."""
    return any(not (named.get(name) is None or (type(named[name]) is int and not named[name])) for name in names)


def _example_of(value: Any) -> Any:
    """It has the shape and dtype, and contents that any check accepts."""
    if isinstance(value, TracedWeights):
        return value.example
    if not isinstance(value, Traced):
        return value
    if value.host:
        return value.host.example
    return np.broadcast_to(np.array(value.node.operation.is_float).astype(value.dtype), value.shape)


class CallTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.inlined: list[Fused] = []

    def intercept(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_traced = any(isinstance(leaf, Traced | TracedWeights) for leaf in leaves((arguments, keywords)))
        writes_out = keywords.get("out") is not None
        if is_traced and writes_out:
            refuse("`out` within the function", "return the value, and give `out` to the fused function")
        if isinstance(function, Fused):
            self.inlined.append(function)
            if is_traced:
                return function.__wrapped__(*arguments, **keywords)
        may_be_weights = function is dequantize and np.ndim(_by_name(function, arguments, keywords)["q"]) >= 2
        if not is_traced and (writes_out or not may_be_weights):
            with intercepting(None):
                return function(*arguments, **keywords)
        named = _by_name(function, arguments, keywords)
        named.pop("out", None)
        if function is dequantize and not isinstance(named["q"], Traced):
            named["q"] = self.constant(to_array(named["q"], "q"))  # it may be meant for a product
        if function in _ELEMENTWISE and named.get("group_size") is None:
            result = self.capture(function, (), named, keeps_lanes=False)
        else:
            result = self.add_call(function, named)
        if function is dequantize:
            result.quantized = Quantized.of(named)
        return result

    def add_call(self, function: Any, named: dict[str, Any], *, keeps_lanes: bool = False) -> Any:
        """A step of its own. With `keeps_lanes`, its result is the value before the store."""
        self.count_operation()
        capture = Capture()
        with intercepting(None):
            example = capture.call(getattr(function, "__wrapped__", function), (), with_leaves(named, _example_of))
        parameters = _parameter_names(function)
        if "out" not in parameters:
            return self._add_returning_call(function, named, example)
        takes_post_ops = "post_ops" in parameters and not _is_given(named, "out_scale", "out_zero_point")
        lanes = np.dtype(np.float32 if capture.is_float else np.int32)
        buffer = Buffer.temporary(example.shape, lanes if takes_post_ops else example.dtype)
        keywords = {name: self._argument(function, named, name) for name in named if name != "out_dtype"}
        step = Call(function, (), keywords, (buffer,), takes_out=True, takes_post_ops=takes_post_ops)
        self.steps.append(replace(step, rows_shape=_rows_shape(function, named)))
        if function is reduce:
            self.reductions.add(buffer)
        value = self.array(buffer)
        if buffer.dtype == example.dtype and not keeps_lanes:
            return value
        wide = replace(value, dtype=example.dtype, is_wide=True, types_seen=capture.types_seen, widened=capture.widened)
        return wide if keeps_lanes else self.narrowed(wide)

    def narrowed(self, value: Traced) -> Traced:
        return (
            self.capture(reorder, (value,), {"out_dtype": value.dtype}, keeps_lanes=False) if value.is_wide else value
        )

    def _add_returning_call(self, function: Any, named: dict[str, Any], example: Any) -> Any:
        examples = example if isinstance(example, tuple) else (example,)
        are_arrays = [isinstance(one, np.ndarray | np.generic) for one in examples]
        buffers = [
            Buffer.temporary(one.shape, one.dtype) if is_array else Buffer()
            for one, is_array in zip(examples, are_arrays, strict=True)
        ]
        self.steps.append(Call(function, (), with_leaves(named, self._in_memory), tuple(buffers)))
        values = [
            self.array(buffer) if buffer.dtype else TracedWeights(self, buffer, one)
            for buffer, one in zip(buffers, examples, strict=True)
        ]
        return tuple(values) if isinstance(example, tuple) else values[0]

    def _argument(self, function: Any, named: dict[str, Any], name: str) -> Any:
        value = named[name]
        loads_it = function in _ON_ROWS and name == "x" and not _is_given(named, "x_scale", "x_zero_point")
        if not (loads_it and isinstance(value, Traced)) or not all(w.has_plain_axes for w in value.node.windows):
            return with_leaves(value, self._in_memory)
        return formula_of([value.node], lambda window: window.broadcast_to(value.shape).access())

    def _in_memory(self, value: Any) -> Any:
        if isinstance(value, TracedWeights):
            return value.buffer
        if type(value) is np.ndarray:
            value = self.constant(value)
        if not isinstance(value, Traced):
            return value
        if value.host:
            return value.host.buffer
        window = value.node.window
        if not (window and window.has_plain_axes and window.buffer.dtype.newbyteorder("=") == value.dtype):
            value = self.narrowed(value)
            self.store(value)
        assert value.node.window
        return value.node.window.broadcast_to(value.shape).access()


def _rows_shape(function: Any, named: dict[str, Any]) -> tuple[int, ...] | None:
    """The shape of x, if each of its rows gives a row of the result and needs no parameters of its own."""
    if function not in _ON_ROWS or not isinstance(x := named["x"], Traced) or x.ndim < 2 or named.get("post_ops"):
        return None
    if function is reduce and not (named.get("keepdims") and named.get("axis") in (-1, x.ndim - 1, (x.ndim - 1,))):
        return None
    others = {name: value for name, value in named.items() if name not in ("x", "axis", "out_dtype")}
    is_shared = all(np.ndim(value) <= (name in ("gain", "bias")) for name, value in others.items())
    return x.shape if is_shared else None
