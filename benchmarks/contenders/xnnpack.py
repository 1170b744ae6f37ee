"""XNNPACK, as LiteRT's default CPU delegate running a one-operator model."""

from collections.abc import Iterator
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from jobs import Array, Convert, Job, Matmul, QBinary

from . import Runner

type Operand = tuple[Array, Any, Any]  # array, scale (None for floats), zero point


def make(kind: type, **fields: Any) -> Any:
    made = kind()
    vars(made).update(fields)
    return made


def run_operator(
    name: str, feeds: list[Operand], constants: list[Operand], out: Operand, threads: int, **options: Any
) -> Runner:
    buffers, tensors = [schema.BufferT()], []
    for i, (x, scale, zero) in enumerate([*feeds, *constants, out]):
        tensor = make(
            schema.TensorT, shape=list(x.shape), type=getattr(schema.TensorType, x.dtype.name.upper()), name=f"t{i}"
        )
        if scale is not None:
            points = np.broadcast_to(zero, np.size(scale)).tolist()
            tensor.quantization = make(schema.QuantizationParametersT, scale=np.ravel(scale).tolist(), zeroPoint=points)
        if len(feeds) <= i < len(feeds) + len(constants):
            tensor.buffer = len(buffers)
            buffers.append(make(schema.BufferT, data=x.view(np.uint8).reshape(-1)))
        tensors.append(tensor)
    last, code = len(tensors) - 1, getattr(schema.BuiltinOperator, name)
    operator = make(schema.OperatorT, inputs=list(range(last)), outputs=[last], **options)
    graph = make(
        schema.SubGraphT, tensors=tensors, inputs=list(range(len(feeds))), outputs=[last], operators=[operator]
    )
    codes = [make(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code, version=1)]
    builder = flatbuffers.Builder(0)
    builder.Finish(
        make(schema.ModelT, version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers).Pack(builder), b"TFL3"
    )
    interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=threads)
    interpreter.allocate_tensors()
    for i, (x, _, _) in enumerate(feeds):
        interpreter.set_tensor(i, x)
    output = interpreter.tensor(last)  # makes a view, which must be gone before the next call
    return Runner(interpreter.invoke, lambda: interpreter.get_tensor(last), view=lambda _: output())


def prepare(job: Job, threads: int) -> Iterator[Runner]:
    if isinstance(job, QBinary) and not job.scales[0].ndim:
        a, b, out = zip((job.a, job.b, job.a), job.scales, job.zero_points, strict=False)
        yield run_operator(job.op.upper(), [a, b], [], out, threads)
    elif isinstance(job, Convert) and job.axis is None and job.x.flags.c_contiguous:
        out, params = np.empty(job.x.shape, job.dtype), (job.scale, job.zero_point)
        if job.quantizes and job.x.dtype == np.float32:
            yield run_operator("QUANTIZE", [(job.x, None, 0)], [], (out, *params), threads)
        elif job.dtype is np.float32:
            yield run_operator("DEQUANTIZE", [(job.x, *params)], [], (out, None, 0), threads)
    elif (
        isinstance(job, Matmul)
        and job.compute == "int8"
        and job.bits == 8
        and not job.group_size
        and job.zero_point is None
    ):
        x = job.x.reshape(-1, job.x.shape[-1])
        out = np.empty((len(x), job.codes.shape[1]), np.float32)
        options = make(schema.FullyConnectedOptionsT, asymmetricQuantizeInputs=True)
        kind = schema.BuiltinOptions.FullyConnectedOptions
        weights = (job.codes.T.copy(), job.scale, 0)
        yield run_operator(
            "FULLY_CONNECTED",
            [(x, None, 0)],
            [weights],
            (out, None, 0),
            threads,
            builtinOptionsType=kind,
            builtinOptions=options,
        )
