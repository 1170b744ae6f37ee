"""The image classifier against ONNX Runtime, on a small network that its tool has quantized."""

from pathlib import Path

import numpy as np
import pytest
from support import output_of

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

import image_classifier  # noqa: E402

NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
network (float[1, 3, 32, 32] x) => (float[1, 10] y) {
    a = Conv <strides = [2, 2], pads = [2, 2, 2, 2]> (x, stem, bias)
    b = Relu (a)
    c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
    d = Conv <group = 16, pads = [1, 1, 1, 1]> (c, depthwise)
    e = Conv <pads = [1, 1, 1, 1]> (d, dense)
    f = Add (c, e)
    g = Relu (f)
    h = GlobalAveragePool (g)
    i = Flatten (h)
    y = Gemm <transB = 1> (i, head, offsets)
}
"""
SHAPES = {"stem": (16, 3, 5, 5), "bias": (16,), "depthwise": (16, 1, 3, 3), "dense": (16, 16, 3, 3)}
SHAPES |= {"head": (10, 16), "offsets": (10,)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = [{"x": x}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.fixture
def network(tmp_path):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(NETWORK)
    for name, shape in SHAPES.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 4, name))
    onnx.save(model, tmp_path / "floats.onnx")
    x = rng.standard_normal((1, 3, 32, 32), np.float32)
    form = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    path = tmp_path / "int8.onnx"
    quantization.quantize_static(
        tmp_path / "floats.onnx", path, Samples(x), per_channel=True, reduce_range=True, **form
    )
    return path, x


def test_the_logits_are_onnx_runtimes(network):
    path, x = network
    (want,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert np.abs(image_classifier.Network(path)(x) - want).max() <= np.ptp(want) / 200


def test_other_nodes_are_refused_by_name(network):
    with pytest.raises(ValueError, match="'Conv'"):
        image_classifier.Network(network[0].with_name("floats.onnx"))


def test_the_command_line(network, tmp_path):
    path, _ = network
    pytest.importorskip("PIL.Image").new("RGB", (50, 40), "orange").save(tmp_path / "picture.png")
    (logits,) = onnxruntime.InferenceSession(path).run(
        None, {"x": image_classifier.read_picture(tmp_path / "picture.png", 32)}
    )
    shown = output_of(Path(image_classifier.__file__), path, tmp_path / "picture.png")
    assert shown.splitlines()[0].endswith(f"class {logits.argmax()}")
