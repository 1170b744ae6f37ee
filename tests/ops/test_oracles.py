"""Other runtimes as outside oracles, where they are installed."""

import importlib.util

import numpy as np
import pytest
from runtimes import onnx_operator
from support import OnlyDlpack, assert_runs, assert_same, bf16

import qkernels as qk

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [i8, u8, np.int16, np.uint16])
@pytest.mark.parametrize(("shape", "group_size"), [((), None), ((70,), None), ((9, 3), 32)])
def test_onnx_quantize_and_dequantize(rng, dtype, shape, group_size):
    x, scale, zero = (
        rng.standard_normal((9, 70), f32) * 9,
        f32(rng.uniform(0.01, 1, shape)),
        rng.integers(0, 100, shape).astype(dtype),
    )
    attributes = {"axis": 1, "block_size": group_size or 0}
    (codes,) = onnx_operator("QuantizeLinear", [x, scale, zero], [dtype], **attributes)
    assert_same(qk.quantize(x, scale, zero, axis=1, group_size=group_size), codes)
    (real,) = onnx_operator("DequantizeLinear", [codes, scale, zero], [f32], **attributes)
    assert_same(qk.dequantize(codes, scale, zero, axis=1, group_size=group_size), real)


def test_onnx_dynamic_quantization(rng):
    for shift in (0, 0.7, 9, -9):
        x = rng.standard_normal(999, f32) + f32(shift)
        codes, *parameters = onnx_operator("DynamicQuantizeLinear", [x], [u8, f32, u8])
        assert qk.choose_qparams(x, u8) == tuple(parameters)
        assert_same(qk.quantize(x, *parameters), codes)


def test_onnx_integer_matmuls(matmul_backend, rng):
    x, codes, zeros = (
        rng.integers(0, 256, (37, 300), u8),
        rng.integers(0, 256, (300, 50), u8),
        rng.integers(120, 136, 50, u8),
    )
    (want,) = onnx_operator("MatMulInteger", [x, codes, u8(131), zeros], [i32])
    assert_same(qk.matmul(x, qk.pack_weights(codes, None, zeros), x_zero_point=131), want)
    scales = f32(rng.uniform(0.01, 0.02, 50))
    (want,) = onnx_operator("QLinearMatMul", [x, f32(0.03), u8(131), codes, scales, zeros, f32(0.9), u8(120)], [u8])
    folded = qk.pack_weights(codes, f32(0.03) * scales / f32(0.9), zeros)
    assert_same(qk.matmul(x, folded, x_zero_point=131, out_zero_point=120, out_dtype=u8), want)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, None), (8, "packed")])
def test_onnx_matmul_nbits(rng, bits, zeros):
    sizes = {"k": 70, "n": 6, "bits": bits, "block_size": 32}
    inputs = [rng.integers(0, 256, (6, 3, 4 * bits), u8), rng.standard_normal(18, f32)]
    inputs += {
        None: [],
        "packed": [rng.integers(0, 256, 6 * -(-3 * bits // 8), u8)],
        "floats": [f32(rng.uniform(0, 15, 18))],
    }[zeros]
    (want,) = onnx_operator(
        "MatMulNBits", [np.eye(70, dtype=f32), *inputs], [f32], "com.microsoft", K=70, N=6, bits=bits, block_size=32
    )
    np.testing.assert_allclose(qk.from_matmul_nbits(*inputs, **sizes).dequantize(), want, 1e-6, 1e-5)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_torch_tensors_are_shared_not_copied(torch):
    x = torch.arange(12.0, requires_grad=True).reshape(3, 4).T
    assert_same(qk.unary("neg", x, out_dtype=torch.int8), -x.detach().numpy().astype(i8))
    halves = x.detach().bfloat16()
    with qk.trace() as calls:
        assert qk.binary("add", halves, halves[0, 1], out=halves) is halves
    assert (halves == x + 4).all()
    assert calls[0].copied_bytes == 0
    w = qk.quantize_weights(halves.T[:, :3])
    assert_same(halves[:, :3] @ w, halves.float().numpy().astype(bf16) @ w)
    for wrong, message in [({"x": x.to_sparse()}, "x must be a dense"), ({"x": x, "out": x}, "requires grad")]:
        with pytest.raises((TypeError, ValueError), match=message):
            qk.reorder(**wrong)


WRITERS = {
    "binary": lambda out: qk.binary("mul", out, 10, out=out),
    "unary": lambda out: qk.unary("neg", out, out=out),
    "select": lambda out: qk.select(True, 1.0, out, out=out),
    "dequantize": lambda out: qk.dequantize(i8([1, 2]), 0.5, out=out),
    "reorder": lambda out: qk.reorder([5, 6], out=out),
    "matmul": lambda out: qk.matmul(f32([1]), i8([[1, 2]]), out=out),
    "a view": lambda out: qk.reorder([5], out=out[1:]),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_autograd_notices_a_tensor_that_was_overwritten(torch, name, dtype):
    a, b = torch.ones(2, requires_grad=True, dtype=getattr(torch, dtype)), torch.ones(2, dtype=getattr(torch, dtype))
    for _ in range(4):
        y = (a * b).sum()
        WRITERS[name](b)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()
    with torch.inference_mode():
        WRITERS[name](torch.ones(2))


def test_a_refused_call_leaves_the_tensors_version(torch):
    out = torch.ones(2)
    with pytest.raises(ValueError, match="out has shape"):
        qk.reorder([1, 2, 3], out=out)
    assert out._version == 0


def test_bfloat16_through_dlpack(torch):
    assert_same(qk.reorder(OnlyDlpack(torch.tensor([1.5, -2]).bfloat16())), np.array([1.5, -2], bf16))
    with pytest.raises(TypeError, match="x is a DLPack object that NumPy cannot read"):
        qk.reorder(OnlyDlpack(torch.ones(2, device="meta")))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torch_quantized_tensors(torch):
    x = torch.linspace(-3, 3, 24).reshape(2, 3, 4)
    per_channel = torch.quantize_per_channel(x, torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, -2, 3]), 1, torch.qint8)
    for tensor in (
        per_channel,
        *(torch.quantize_per_tensor(x, 0.1, 7, dtype) for dtype in (torch.quint8, torch.qint32)),
    ):
        assert_same(qk.dequantize(**qk.from_torch(tensor)), tensor.dequantize().numpy())
    with pytest.raises(TypeError, match="quint4x2"):
        qk.from_torch(torch.quantize_per_tensor(x, 0.1, 7, torch.quint4x2))
    with pytest.raises(TypeError, match="from_torch"):
        qk.reorder(per_channel)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "elu", "softplus", "mish", "hardsigmoid", "hardswish"])
def test_activations_have_torchs_definitions(torch, name):
    x = torch.linspace(-25, 25, 5001)
    function = getattr(torch.nn.functional, name, lambda x: torch.nn.functional.gelu(x, approximate="tanh"))
    np.testing.assert_allclose(qk.unary(name, x), function(x.double()), 5e-7, 5e-7)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize("prelude", ["import torch", ""])
def test_torch_imported_before_or_after(prelude):
    assert_runs(
        """
        x = np.full(1 << 20, 1e-39, np.float32)
        qk.unary("abs", x)
        import torch
        want = x + x
        torch.set_flush_denormal(True)
        assert (torch.ones(300, 300) @ torch.ones(300, 300)).max() == 300
        assert qk.binary("add", x, torch.from_numpy(x)).tobytes() == want.tobytes()
        """,
        before=prelude,
    )
