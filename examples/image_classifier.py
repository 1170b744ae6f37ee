"""Classify a picture with an int8 ONNX network, such as a ResNet or a MobileNet.

python examples/image_classifier.py NETWORK.onnx PICTURE [--labels FILE]

The network must be in the QOperator form, which `onnxruntime.quantization.quantize_static` can write.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import qkernels as qk

type Array = NDArray[Any]
type Layer = Callable[..., Array]

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_DEVIATION = [0.229, 0.224, 0.225]

# Each function below makes the layer for one kind of node. It gets the node's inputs, with None for those that are not
# constants, and its attributes. Between layers, images have their channels last.


def require(setting: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise ValueError(f"{setting} is {value!r}; this example implements only {', '.join(map(repr, supported))}")


def codes_like(zero_point: Array) -> dict[str, Any]:
    return {"out_zero_point": zero_point.item(), "out_dtype": zero_point.dtype}


def geometry(
    auto_pad: bytes = b"NOTSET", pads: Any = (0, 0, 0, 0), strides: Any = 1, dilations: Any = 1
) -> dict[str, Any]:
    require("auto_pad", auto_pad.decode(), "NOTSET", "VALID", "SAME_UPPER")
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    return {"stride": strides, "dilation": dilations, "padding": "same" if auto_pad == b"SAME_UPPER" else pairs}


def quantize(_: None, scale: Array, zero_point: Array, axis: int = 1) -> Layer:
    require("the size of an activation's scale", scale.size, 1)
    return partial(qk.quantize, scale=scale.item(), zero_point=zero_point.item(), out_dtype=zero_point.dtype)


def dequantize(_: None, scale: Array, zero_point: Array, axis: int = 1) -> Layer:
    require("the size of an activation's scale", scale.size, 1)
    return partial(qk.dequantize, scale=scale.item(), zero_point=zero_point.item())


def conv(*inputs: Any, group: int = 1, kernel_shape: Any = None, **attributes: Any) -> Layer:
    _, x_scale, x_zero, codes, scale, zero, y_scale, y_zero, *bias = inputs
    # Folding the three scales into one gives ONNX Runtime's own bits.
    w = qk.pack_filters(np.moveaxis(codes, 1, -1), x_scale * scale / y_scale, zero, groups=group)
    options = geometry(**attributes) | codes_like(y_zero)
    return partial(qk.conv, w=w, bias=bias[0] if bias else None, x_zero_point=x_zero.item(), **options)


def gemm(*inputs: Any, transA: int = 0, transB: int = 0, alpha: float = 1) -> Layer:
    require("transA", transA, 0)
    _, x_scale, x_zero, codes, scale, zero, bias, *result = inputs
    factor = np.float32(alpha) * x_scale * scale
    w = qk.pack_weights(codes.T if transB else codes, factor / result[0] if result else factor, zero)
    return partial(qk.matmul, w=w, bias=bias, x_zero_point=x_zero.item(), **codes_like(result[1]) if result else {})


def add(*inputs: Any) -> Layer:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    require("whether an addend is a constant", a is not None or b is not None, False)
    scales = {"lhs_scale": a_scale.item(), "rhs_scale": b_scale.item(), "res_scale": y_scale.item()}
    zeros = {"lhs_zero_point": a_zero.item(), "rhs_zero_point": b_zero.item(), "res_zero_point": y_zero.item()}
    return partial(qk.ele_qadd, **scales, **zeros)


def max_pool(_: None, kernel_shape: Any, ceil_mode: int = 0, storage_order: int = 0, **attributes: Any) -> Layer:
    require("ceil_mode", ceil_mode, 0)
    return partial(qk.pool, "max", size=kernel_shape, **geometry(**attributes))


def global_average_pool(*inputs: Any, channels_last: int = 0) -> Layer:
    require("channels_last", channels_last, 0)
    _, x_scale, x_zero, y_scale, y_zero = inputs
    options = {"x_zero_point": x_zero.item(), "post_ops": [("mul", x_scale / y_scale)]} | codes_like(y_zero)
    return partial(qk.reduce, "mean", axis=(1, 2), keepdims=True, **options)


def clip(_: None, low: Array | None = None, high: Array | None = None) -> Layer:
    return partial(qk.unary, ("clip", low, high))


def flatten(_: None, axis: int = 1) -> Layer:
    require("axis", axis, 1)
    return lambda x: np.moveaxis(x, -1, 1).reshape(len(x), -1)


def reshape(_: None, shape: Array, allowzero: int = 0) -> Layer:
    require("the rank of a Reshape", len(shape), 2)
    return flatten(None)


MAKERS: dict[str, Callable[..., Layer]] = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "QLinearConv": conv,
    "QGemm": gemm,
    "QLinearAdd": add,
    "MaxPool": max_pool,
    "QLinearGlobalAveragePool": global_average_pool,
    "Relu": lambda _: partial(qk.unary, "relu"),
    "Clip": clip,
    "Flatten": flatten,
    "Reshape": reshape,
}


def make_layer(node: onnx.NodeProto, constants: dict[str, Array]) -> Layer:
    require("a node's type", node.op_type, *MAKERS)
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    try:
        return MAKERS[node.op_type](*map(constants.get, node.input), **attributes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the {node.op_type} node {node.name!r} is not implemented: {error}") from None


class Network:
    def __init__(self, path: str | Path) -> None:
        graph = onnx.load(path).graph
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        (self.input,) = (value for value in graph.input if value.name not in constants)
        self.output = graph.output[0].name
        self.layers: list[tuple[Layer, list[str], str, list[str]]] = []
        last_use = {name: node.output[0] for node in graph.node for name in node.input}
        for node in graph.node:
            inputs = [name for name in node.input if name and name not in constants]
            spent = [name for name in set(inputs) - {self.output} if last_use[name] == node.output[0]]
            self.layers.append((make_layer(node, constants), inputs, node.output[0], spent))

    def __call__(self, x: Array) -> Array:
        """From float32 images `(batch, channels, height, width)` to logits."""
        values = {self.input.name: np.transpose(x, (0, 2, 3, 1))}
        for layer, inputs, output, spent in self.layers:
            values[output] = layer(*map(values.get, inputs))
            for name in spent:  # so that the next result can reuse memory that is still cached
                del values[name]
        logits = values[self.output]
        return logits if logits.ndim == 2 else np.moveaxis(logits, -1, 1)


def read_picture(path: Path, size: int) -> Array:
    """The middle of the picture, normalized as for ImageNet."""
    from PIL import Image, ImageOps

    picture = ImageOps.fit(Image.open(path).convert("RGB"), (size, size), bleed=1 / 16)
    normalize = [("sub", IMAGENET_MEAN), ("div", IMAGENET_DEVIATION)]
    return qk.binary("div", np.asarray(picture), 255, post_ops=normalize).transpose(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--labels", type=Path, help="a text file with the name of a class on each line")
    options = parser.parse_args()
    try:
        network = Network(options.network)
        size = network.input.type.tensor_type.shape.dim[-1].dim_value or 224
        chances = qk.softmax(network(read_picture(options.picture, size)).ravel())
        labels = options.labels.read_text().splitlines() if options.labels else None
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for best in np.argsort(-chances)[:5]:
        print(f"{chances[best]:6.1%}", labels[best] if labels else f"class {best}")


if __name__ == "__main__":
    main()
