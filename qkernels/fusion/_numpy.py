"""Traces NumPy's operators, ufuncs and functions."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from qkernels.core._dispatch import intercepting
from qkernels.core._interop import is_array_like, to_array, to_dtype
from qkernels.fusion._calls import CallTracer
from qkernels.fusion._capture import FLOAT_OPCODES, describe_dtype, window_on
from qkernels.fusion._nodes import Operation
from qkernels.fusion._quantized import Quantized, pack_quantized
from qkernels.fusion._steps import Call
from qkernels.fusion._traced import Traced, TracedWeights, refuse
from qkernels.fusion._windows import Buffer
from qkernels.ops._convert import reorder
from qkernels.ops._elementwise import binary, select, unary
from qkernels.ops._matmul import matmul
from qkernels.ops._rows import reduce
from qkernels.weights._weights import PackedWeights

_BINARY_STEPS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "minimum": "min", "maximum": "max",
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "left_shift": "shl", "right_shift": "shr",
}  # fmt: skip
_UNARY_STEPS = {
    "negative": "neg", "absolute": "abs", "fabs": "abs", "square": "square", "sqrt": "sqrt", "exp": "exp", "log": "log",
    "tanh": "tanh", "erf": "erf", "expit": "sigmoid", "positive": ("clip", None, None),
}  # fmt: skip
_WHOLE_STEPS = {"rint": "whole_nearest", "floor": "whole_floor", "ceil": "whole_ceil", "trunc": "whole_trunc"}
_LOGICAL_STEPS = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "negative": operator.neg,
}  # fmt: skip
_TOO_WIDE = ("float64", "int64", "uint32", "uint64")


def _in_python(function: Any, *numbers: Any) -> float:
    return float(function(*numbers))


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


class NumpyTracer(CallTracer):
    def _operand(self, value: Any, operation: str) -> Any:
        """NumPy would compute some types more widely than we do, so they must be narrowed on purpose."""
        if isinstance(value, np.generic) and value.dtype.name in _TOO_WIDE:
            return value.item()
        if is_array_like(value) and not isinstance(value, Traced | np.generic):
            value = to_array(value, "an operand")
        if isinstance(value, Traced | np.ndarray) and value.dtype.name in _TOO_WIDE:
            narrow = "float32" if value.dtype.kind == "f" else "int32"
            refuse(f"{operation} on {value.dtype}, which it would compute as {narrow}", f"use .astype(np.{narrow})")
        return value

    def _apply(self, function: Any, *arguments: Any) -> Traced:
        result = self.capture(function, arguments, {}, keeps_lanes=True)
        if function is binary and arguments[0] in _LOGICAL_STEPS.values() and all(map(_is_bool, arguments[1:])):
            result.dtype = np.dtype(bool)  # even if they are comparisons of floats
        return result

    def _as_traced(self, value: Any) -> Traced:
        return value if isinstance(value, Traced) else self.constant(to_array(value, "an operand"))

    def as_result(self, value: Any) -> Traced:
        if not (is_array_like(value) or isinstance(value, int | float)):
            raise TypeError(
                f"the function returns a {type(value).__name__}; it must return an array, or a tuple of them"
            )
        value = self._operand(value, "a result")
        if isinstance(value, int | float):
            value = np.array(value, np.float32 if isinstance(value, float) else np.int32)
        return self._as_traced(value)

    # Ufuncs

    def ufunc(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
        name = ufunc.__name__
        if name == "matmul":
            return self._product(*inputs)
        inputs = tuple(self._operand(value, f"np.{name}") for value in inputs)
        are_numbers = all(isinstance(value, int | float) or getattr(value, "host", None) for value in inputs)
        if are_numbers and "d" * ufunc.nin + "->d" in ufunc.types:
            return self._on_host(_PYTHON_OPERATORS.get(name, ufunc), inputs)
        x = inputs[0]
        if name == "multiply" and inputs[1] is x:
            name = "square"  # which needs no temporary
        if name in _BINARY_STEPS:
            return self._apply(binary, _BINARY_STEPS[name], *inputs)
        if name in _UNARY_STEPS:
            return self._apply(unary, _UNARY_STEPS[name], x)
        if name in _WHOLE_STEPS:
            return self._to_whole(_WHOLE_STEPS[name], x)
        if name in _LOGICAL_STEPS:
            return self._apply(binary, _LOGICAL_STEPS[name], *(v if _is_bool(v) else v != 0 for v in inputs))
        if name == "logical_not" or (name == "invert" and _is_bool(x)):
            return x == 0
        if name == "invert":
            return x ^ (describe_dtype(x.dtype, "x")[3] if x.dtype.name.startswith("uint") else -1)
        if name == "isnan":
            return x != x
        if name == "reciprocal" and x.node.operation.is_float:
            return 1.0 / x
        if name == "power":
            return self._power(*inputs)
        refuse(f"np.{name}")

    def _on_host(self, function: Any, inputs: tuple[Any, ...]) -> Traced:
        self.count_operation()
        buffer = Buffer()
        example = _in_python(function, *(value.host.example if hasattr(value, "host") else value for value in inputs))
        numbers = (value.host.buffer if hasattr(value, "host") else value for value in inputs)
        self.steps.append(Call(_in_python, (function, *numbers), results=(buffer,), is_preparation=True))
        return self.host_float(buffer, example, is_argument=False)

    def _to_whole(self, step: str, x: Traced) -> Traced:
        if not x.node.operation.is_float:
            return replace(x)
        self.count_operation()
        node = self.nodes.make(Operation(FLOAT_OPCODES[step], True, 0, 0), (x.node,))
        return Traced(self, node, x.shape, x.dtype, x.types_seen, is_wide=True)

    def _power(self, x: Any, exponent: Any) -> Traced:
        if isinstance(exponent, Traced) or np.ndim(exponent) or exponent not in (2, 0.5):
            refuse(f"** by {exponent}", "the exponent must be a constant 2 or 0.5")
        base = x if isinstance(exponent, int | np.integer) or x.node.operation.is_float else x * 1.0
        return self._apply(unary, "square" if exponent == 2 else "sqrt", base)

    def _product(self, x: Any, w: Any) -> Any:
        x = self._operand(x, "@")
        if isinstance(w, Traced) and w.quantized:
            return self._product_with_codes(x, w.quantized)
        is_codes = getattr(getattr(w, "dtype", None), "name", None) in ("int8", "uint8")
        if not is_codes and not isinstance(w, PackedWeights | TracedWeights):
            refuse("@ of float arrays", "its right side must be packed weights, 8-bit integers or qk.dequantize(...)")
        return self.add_call(matmul, {"x": x, "w": w}, keeps_lanes=True)

    def _product_with_codes(self, x: Any, w: Quantized) -> Any:
        x = self._as_traced(x)
        x = x if x.node.operation.is_float else x.astype(np.float32)
        parts = {name: self._known(part) for name, part in vars(w).items()}
        if not any(isinstance(part, Traced) for part in parts.values()):
            with intercepting(None):
                product = self._product(x, pack_quantized(**parts))
        elif w.only_scales_columns:
            scale = w.scale[..., 0, :] if x.ndim == 1 and np.ndim(w.scale) else w.scale
            product = self._apply(binary, "mul", self._product(x, w.codes), scale)
        else:
            product = self._product(x, self.add_call(pack_quantized, parts))
        float32 = np.dtype(np.float32)  # which the dequantized weights are
        return replace(product, dtype=float32, types_seen=describe_dtype(float32, "w")[0])

    def _known(self, value: Any) -> Any:
        """The array itself, if the value is a view of a constant."""
        window = value.node.window if isinstance(value, Traced) else None
        if window and window.has_plain_axes and window.buffer.constant is not None:
            return window_on(window.buffer.constant, *window.broadcast_to(value.shape).access()[1:])
        return value

    # Functions. Each has a method of its name, with the parameters that can be traced.

    def numpy_function(self, function: Any, arguments: Any, keywords: Any) -> Any:
        method = getattr(self, f"_np_{function.__name__}", None) if function.__module__ == "numpy" else None
        if method is None:
            refuse(f"{function.__module__.replace('numpy', 'np')}.{function.__name__}")
        try:
            inspect.signature(method).bind(*arguments, **keywords)
        except TypeError as error:
            refuse(f"np.{function.__name__} with these arguments ({error})")
        return method(*arguments, **keywords)

    def _np_where(self, condition: Any, x: Any, y: Any) -> Traced:
        return self._apply(select, *(self._operand(value, "np.where") for value in (condition, x, y)))

    def _np_clip(self, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Traced:
        bounds = (min if a_min is None else a_min), (max if a_max is None else a_max)
        return self._apply(
            unary, ("clip", *(self._operand(bound, "np.clip") for bound in bounds)), self._operand(a, "np.clip")
        )

    def _np_round(self, a: Traced, decimals: int = 0) -> Any:
        return refuse("np.round with decimals") if decimals else np.rint(a)

    def _np_astype(self, x: Traced, dtype: Any, *, copy: bool = True) -> Traced:
        wanted = to_dtype(dtype, "dtype")
        if x.node.operation.is_float and not describe_dtype(wanted, "dtype")[1] and wanted != np.bool_:
            x = self._truncate_float64(x) if x.host or x.dtype == np.float64 else self._to_whole("whole_trunc", x)
        return self.capture(reorder, (x,), {"out_dtype": wanted}, keeps_lanes=False)

    def _truncate_float64(self, x: Traced) -> Traced:
        """Going through float32 would round first. So this rounds exactly, and steps back where that went outward."""
        nearest = self.capture(reorder, (x,), {"out_dtype": np.int32}, keeps_lanes=False)
        went_up = self._apply(binary, "gt", nearest, x) & (nearest > 0)
        went_down = self._apply(binary, "lt", nearest, x) & (nearest < 0)
        truncated: Traced = nearest - went_up + went_down
        return truncated

    def _reduce(self, op: str, x: Traced, axis: Any, keepdims: bool) -> Traced:
        x = self._operand(x, f"np.{op}")
        axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        if op == "max" and x.node.operation.opcode == FLOAT_OPCODES["abs"] and x.size:
            op, x = "absmax", replace(x, node=x.node.inputs[0], before_narrowing=None)
        result: Traced = self.add_call(reduce, {"op": op, "x": x, "axis": axes, "keepdims": True}, keeps_lanes=True)
        result = result if keepdims else result.squeeze(axes)
        return replace(result, types_seen=x.types_seen, widened=x.widened or op == "sum", shares_memory=False)

    def _np_sum(self, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("sum", a, axis, keepdims)

    def _np_mean(self, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("mean", a, axis, keepdims)

    def _np_min(self, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("min", a, axis, keepdims)

    def _np_max(self, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("max", a, axis, keepdims)

    def _np_reshape(self, a: Traced, shape: Any) -> Traced:
        return a.reshape(shape)

    def _np_transpose(self, a: Traced, axes: Any = None) -> Traced:
        return a.transpose(axes)

    def _np_expand_dims(self, a: Traced, axis: Any) -> Traced:
        return a.reshape(np.expand_dims(a._shaped(), axis).shape)

    def _np_moveaxis(self, a: Traced, source: Any, destination: Any) -> Traced:
        return a.transpose(np.moveaxis(np.broadcast_to(0, range(a.ndim)), source, destination).shape)

    def _np_broadcast_to(self, array: Traced, shape: Any) -> Traced:
        wanted = np.broadcast_to(array._shaped(), shape).shape
        return self.view(array, wanted, lambda window: window.broadcast_to(wanted))

    def _np_split(self, ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
        pieces = np.split(np.arange(ary.shape[axis]), indices_or_sections)
        before = (slice(None),) * (axis % ary.ndim)
        return [ary[*before, slice(piece[0], piece[-1] + 1) if piece.size else slice(0)] for piece in pieces]

    _np_amin = _np_min
    _np_amax = _np_max
    _np_around = _np_round
    _np_ravel = staticmethod(Traced.ravel)
    _np_squeeze = staticmethod(Traced.squeeze)
    _np_swapaxes = staticmethod(Traced.swapaxes)
    _np_shape = staticmethod(lambda a: a.shape)
    _np_ndim = staticmethod(lambda a: a.ndim)
    _np_size = staticmethod(lambda a: a.size)
