"""from_matmul_nbits against ONNX Runtime's quantizer and operator, and against the operator's specification."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import qkernels as qk

f32, u8 = np.float32, np.uint8
RUNTIME_WIDTHS = [2, 4, 8]  # the specification has 2 to 8


def to_bytes(fields, bits):
    """Packs the last axis as a stream of bits, the first field lowest."""
    stream = np.unpackbits(u8(fields)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*fields.shape[:-1], -1), axis=-1, bitorder="little")


def runtime_weights(b, scales, zero_points=None, g_idx=None, *, k, n, bits, block_size):
    """The operator's product with the identity."""
    onnx = pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    helper = onnx.helper
    given = {"a": np.eye(k, dtype=f32), "b": b, "scales": scales, "zero_points": zero_points, "g_idx": g_idx}
    names = ["" if x is None else name for name, x in given.items()]
    feeds = {name: given[name] for name in names if name}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    node = helper.make_node(
        "MatMulNBits", names, ["y"], domain="com.microsoft", K=k, N=n, bits=bits, block_size=block_size
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "test", inputs, [output]), ir_version=10, opset_imports=opsets)
    (weights,) = runtime.InferenceSession(model.SerializeToString()).run(None, feeds)
    return weights


@pytest.mark.parametrize("bits", RUNTIME_WIDTHS)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("k", "block_size"), [(160, 32), (70, 16), (384, 128)])
def test_the_runtimes_quantizer(bits, symmetric, k, block_size):
    quantizers = pytest.importorskip("onnxruntime.capi._pybind_state")
    n = 21
    blocks = -(-k // block_size)
    floats = np.random.default_rng(0).standard_normal((k, n), f32)
    b = np.zeros((n, blocks, block_size * bits // 8), u8)
    scales = np.zeros((n, blocks), f32)
    zero_points = np.zeros((n, -(-blocks * bits // 8)), u8)
    getattr(quantizers, f"quantize_matmul_{bits}bits")(b, floats, scales, zero_points, block_size, n, k, symmetric)
    inputs = b, scales, None if symmetric else zero_points
    sizes = {"k": k, "n": n, "bits": bits, "block_size": block_size}
    got = qk.from_matmul_nbits(*inputs, **sizes).dequantize()
    np.testing.assert_allclose(got, runtime_weights(*inputs, **sizes), rtol=1e-6, atol=1e-6)
    assert np.abs(got - floats).max() <= 1.001 * np.abs(scales).max()


@pytest.mark.parametrize("zeros", [None, "floats"])
def test_g_idx_as_the_runtime_reads_it(zeros):
    """Its CPU operator is an oracle only for 4 bits. With g_idx, it ignores zero points that are packed."""
    rng = np.random.default_rng(0)
    sizes = {"k": 96, "n": 6, "bits": 4, "block_size": 32}
    zero_points = 15 * rng.random((6, 3), f32) if zeros else None
    g_idx = np.int32(rng.permutation(96) // 32)
    inputs = rng.integers(0, 256, (6, 3, 16), u8), rng.standard_normal((6, 3), f32), zero_points, g_idx
    got = qk.from_matmul_nbits(*inputs, **sizes).dequantize()
    np.testing.assert_allclose(got, runtime_weights(*inputs, **sizes), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("zeros", [None, "empty", "packed", "floats"])
@pytest.mark.parametrize("act_order", [False, True])
def test_the_specification(matmul_backend, bits, zeros, act_order):
    rng = np.random.default_rng(bits)
    k, n, block_size, blocks = 75, 19, 16, 5
    codes = rng.integers(0, 1 << bits, (n, blocks, block_size))
    scales = np.float16(rng.standard_normal((n, blocks)))
    zero_points = np.full((n, blocks), 1 << (bits - 1))
    if zeros in ("packed", "floats"):
        zero_points = rng.integers(0, 1 << bits, (n, blocks))
    given = {None: None, "empty": u8([]), "packed": to_bytes(zero_points, bits), "floats": f32(zero_points)}[zeros]
    index = (rng.permutation(k) if act_order else np.arange(k)) // block_size
    g_idx = np.int32(index) if act_order else None
    w = qk.from_matmul_nbits(to_bytes(codes, bits), scales, given, g_idx, k=k, n=n, bits=bits, block_size=block_size)
    want = f32(codes.reshape(n, -1)[:, :k] - zero_points[:, index]) * scales[:, index]
    assert w.bits == bits
    assert_same(w.dequantize(), want.T)
    assert_same(w.take([n - 1, 2]), want[[n - 1, 2]])
    assert_same(np.eye(k, dtype=f32) @ w, want.T, signed_zeros=False)
    assert qk.pack_weights(**w.unpack()) == w


def test_float8_parameters():
    scales, zero_points = np.array([[0.5], [1.5]], ml_dtypes.float8_e4m3fn)
    w = qk.from_matmul_nbits(np.full((1, 1, 8), 0x43, u8), scales, zero_points, k=2, n=1, bits=4, block_size=16)
    assert w.dequantize().tolist() == [[0.75], [1.25]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 1}, "bits is 1"),
        ({"bits": 9}, "bits is 9"),
        ({"bits": 4}, r"b has shape \(1, 2, 6\); it must be \(1, 2, 8\)"),
        ({"block_size": 12}, "a block must fill whole bytes"),
        ({"scales": [1.0, np.nan]}, "scale .* finite"),
        ({"g_idx": np.zeros(31, np.int32)}, r"g_idx has shape \(31,\)"),
        ({"g_idx": np.zeros(32, np.int32)}, "rows in each group"),
    ],
)
def test_refusals(change, message):
    good = {"b": np.zeros((1, 2, 6), u8), "scales": [1.0, 1.0], "k": 32, "n": 1, "bits": 3, "block_size": 16}
    with pytest.raises(ValueError, match=message):
        qk.from_matmul_nbits(**good | change)
