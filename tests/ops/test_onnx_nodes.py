"""ONNX's own node tests of its quantized operators, from the installed package."""

import importlib

import numpy as np
import pytest
from support import assert_same

import qkernels as qk

onnx = pytest.importorskip("onnx")


def quantize_linear(x, scale, zero_point=None, *, axis=1, block_size=0, output_dtype=onnx.TensorProto.UINT8):
    if zero_point is None:
        zero_point = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(output_dtype))
    return [qk.quantize(x, scale, zero_point, axis=axis if scale.ndim else None, group_size=block_size or None)]


def dequantize_linear(codes, scale, zero_point=0, *, axis=1, block_size=0):
    groups = {"axis": axis if scale.ndim else None, "group_size": block_size or None}
    return [qk.dequantize(codes, scale, zero_point, out_dtype=scale.dtype, **groups)]


def dynamic_quantize_linear(x):
    parameters = qk.choose_qparams(x, np.uint8)
    return [qk.quantize(x, *parameters), *parameters]


def matmul_integer(x, codes, x_zero, zero):
    return [qk.matmul(x, qk.pack_weights(codes, None, zero), x_zero_point=x_zero)]


def qlinear_matmul(x, x_scale, x_zero, codes, scale, zero, y_scale, y_zero):
    w = qk.pack_weights(codes, scale, zero)
    return [qk.matmul(x, w, x_scale=x_scale, x_zero_point=x_zero, out_scale=y_scale, out_zero_point=y_zero)]


def conv_integer(x, codes, x_zero, zero=0, *, pads=(0, 0, 0, 0), scale=None, **keywords):
    w = qk.pack_filters(np.moveaxis(codes, 1, -1), scale, zero)
    y = qk.conv(np.moveaxis(x, 1, -1), w, padding=[pads[::2], pads[1::2]], x_zero_point=x_zero, **keywords)
    return [np.moveaxis(y, -1, 1)]


def qlinear_conv(x, x_scale, x_zero, codes, scale, zero, y_scale, y_zero):
    return conv_integer(x, codes, x_zero, zero, scale=scale, x_scale=x_scale, out_scale=y_scale, out_zero_point=y_zero)


FUNCTIONS = [quantize_linear, dequantize_linear, dynamic_quantize_linear, matmul_integer, qlinear_matmul]
OPERATORS = {function.__name__.replace("_", ""): function for function in [*FUNCTIONS, conv_integer, qlinear_conv]}


def node_tests():
    """Importing an operator's module registers its cases. The public way would build those of all operators."""
    for name in OPERATORS:
        importlib.import_module(f"onnx.backend.test.case.node.{name}")
    registered = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in registered if "expanded" not in case.name]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def test_none_is_missing():
    assert len(node_tests()) >= 43


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
def test_node(matmul_backend, case):
    (node,) = case.model.graph.node
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    ((inputs, outputs),) = case.data_sets
    results = OPERATORS[node.op_type.lower()](*map(as_array, inputs), **attributes)
    for got, want in zip(results, outputs, strict=True):
        assert_same(got, as_array(want), signed_zeros=False)
