"""Runs one operator in another runtime, or skips the test if that is not installed."""

import numpy as np
import pytest


def onnx_operator(name, inputs, outputs, domain="", **attributes):
    """`inputs` after the first are constants; `outputs` are dtypes."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, names = onnx.helper, [f"in{i}" for i in range(len(inputs))]

    def declare(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    results = [declare(f"out{i}", dtype) for i, dtype in enumerate(outputs)]
    node = helper.make_node(name, names, [result.name for result in results], domain=domain, **attributes)
    constants = [
        onnx.numpy_helper.from_array(np.asarray(x), name) for x, name in zip(inputs[1:], names[1:], strict=True)
    ]
    graph = helper.make_graph([node], "test", [declare("in0", inputs[0].dtype)], results, constants)
    model = helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    )
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"in0": inputs[0]})


def litert_operator(name, arrays, parameters, options=None, **settings):
    """Through the reference kernels. The last array only describes the result. Each has a scale and a zero point."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def build(kind, **fields):
        made = kind()
        vars(made).update(fields)
        return made

    def describe(array, scale, zero):
        scales = np.ravel(scale).tolist()
        quantization = build(schema.QuantizationParametersT, scale=scales, zeroPoint=[zero] * len(scales))
        kind = getattr(schema.TensorType, array.dtype.name.upper())
        return build(schema.TensorT, shape=list(array.shape), type=kind, quantization=quantization)

    tensors = [describe(array, *pair) for array, pair in zip(arrays, parameters, strict=True)]
    ends = {"inputs": list(range(len(arrays) - 1)), "outputs": [len(arrays) - 1]}
    operator = build(schema.OperatorT, **ends)
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = build(getattr(schema, f"{options}T"), **settings)
    graph = build(schema.SubGraphT, tensors=tensors, operators=[operator], **ends)
    code = getattr(schema.BuiltinOperator, name)
    codes = [build(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code, version=2)]
    model = build(schema.ModelT, version=3, operatorCodes=codes, subgraphs=[graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    reference = litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(model_content=bytes(builder.Output()), experimental_op_resolver_type=reference)
    interpreter.allocate_tensors()
    for index, x in enumerate(arrays[:-1]):
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    return interpreter.get_tensor(len(arrays) - 1)
