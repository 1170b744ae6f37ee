"""Importers against their formats' own code, or packers written from the layouts."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from junk import junk
from support import assert_same, cases, pick

import qkernels as qk

f32, u8 = np.float32, np.uint8
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
REFUSAL = (TypeError, ValueError, OverflowError)


@pytest.mark.parametrize("name", GGUF_TYPES)
@pytest.mark.parametrize("leading", [(5,), (2, 17)])
def test_gguf(tmp_path, name, leading):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (*leading, 512 // elements, size), u8)
    blocks[..., [1, 3, size - 1]] &= 0xBF  # wherever the float16 factors are, they stay finite
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "test")
    writer.add_tensor("w", blocks.reshape(*leading, -1), raw_dtype=kind)
    writer.add_tensor("floats", np.ones((2, 32), f32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensor, floats = gguf.GGUFReader(tmp_path / "w.gguf").tensors
    w = qk.from_gguf(tensor)
    assert w.bits == (4 if name.startswith("Q4") else 8)
    assert_same(w.dequantize(), gguf.dequantize(tensor.data, kind).swapaxes(-1, -2), signed_zeros=False)
    with pytest.raises(ValueError, match="type F32"):
        qk.from_gguf(floats)


def to_words(fields, bits, order=None):
    """Packs the last axis into int32, the first field lowest."""
    grouped = fields.reshape(*fields.shape[:-1], -1, 32 // bits).astype(np.uint32) & (1 << bits) - 1
    grouped = grouped if order is None else grouped[..., order]
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def random_layer(bits, groups):
    rng = np.random.default_rng(bits)
    return (
        rng.integers(0, 1 << bits, (80, 24)),
        rng.integers(0, 1 << bits, (groups, 24)),
        np.float16(rng.standard_normal((groups, 24))),
    )


def gptq_zero_words(zeros, bits, version, carry):
    """As GPTQModel writes them: it packs version 2, and converts that to version 1.

    Its `convert_gptq_v2_to_v1_format_module` long subtracted a constant from each int32. Later revisions of it
    subtract from each field instead.
    """
    if version == 2:
        return to_words(zeros, bits)
    if carry:
        return to_words(zeros, bits) - np.int32({4: 0x11111111, 8: 0x01010101}[bits])
    return to_words(zeros - 1, bits)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("version", "carry"), [(1, True), (1, False), (2, True)])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (32, True), (-1, False)])
def test_gptq(bits, version, carry, group_size, act_order):
    index = np.arange(80) // (group_size % 81)
    index = np.random.default_rng(0).permutation(index) if act_order else index
    codes, zeros, scales = random_layer(bits, index.max() + 1)
    zeros[0, [0, 3, 4, 7, 9, 23]] = 0  # these borrow, but never from the next word
    zeros[0, 10] = 1  # this passes the borrow on
    qzeros = gptq_zero_words(zeros, bits, version, carry)
    packed = to_words(codes.T, bits).T, qzeros, scales, index if act_order else None
    w = qk.from_gptq(*packed, bits=bits, group_size=group_size, version=version, carry=carry)
    want = f32(codes - zeros[index]) * scales[index]
    assert_same(w.dequantize(), want)
    assert_same(np.eye(80, dtype=f32) @ w, want, signed_zeros=False)
    with pytest.raises(ValueError, match="bits is 3"):
        qk.from_gptq(*packed, bits=3, group_size=group_size, version=version)


@pytest.mark.parametrize("dtype", ["<i4", ">i4", "<u4"])
@pytest.mark.parametrize(
    ("bits", "word", "want"),
    [
        (4, 0x55555550 - 0x11111111, [0, 5, 5, 5, 5, 5, 5, 5]),
        (4, -0x11111111, [0] * 8),
        (8, 0x05050500 - 0x01010101, [0, 5, 5, 5]),
    ],
)
def test_gptq_version_1_carries_by_default(bits, word, want, dtype):
    qzeros = np.array([[word]]).astype(dtype)
    qweight = np.zeros((1, len(want)), np.int32)
    w = qk.from_gptq(qweight, qzeros, np.ones((1, len(want))), bits=bits, group_size=-1, version=1)
    assert (-w.dequantize()[0]).tolist() == want
    assert qzeros == np.array(word).astype(dtype)


def test_awq():
    (codes, zeros, scales), order, index = random_layer(4, 5), [0, 2, 4, 6, 1, 3, 5, 7], np.arange(80) // 16
    w = qk.from_awq(to_words(codes, 4, order).astype(">i4"), to_words(zeros, 4, order), scales, group_size=16)
    assert_same(w.dequantize(), f32(codes - zeros[index]) * scales[index])


def test_matmul_nbits_refuses_two_bits():
    with pytest.raises(ValueError, match="bits is 2; it must be 4 or 8"):
        qk.from_matmul_nbits(np.zeros((1, 1, 4), u8), [1.0], k=16, n=1, bits=2, block_size=16)


def test_matmul_nbits_takes_float8_parameters():
    scales, zero_points = np.array([[0.5], [1.5]], ml_dtypes.float8_e4m3fn)
    w = qk.from_matmul_nbits(np.full((1, 1, 8), 0x43, u8), scales, zero_points, k=2, n=1, bits=4, block_size=16)
    assert w.dequantize().tolist() == [[0.75], [1.25]]


def per_channel_tensor(zero_points):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-3, 3, 24).reshape(2, 12)
    return torch.quantize_per_channel(x, torch.tensor([0.1, 0.03]), torch.tensor(zero_points), 0, torch.quint8)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torch_float_zero_points_that_are_codes():
    tensor = per_channel_tensor([255.0, 3.0])
    assert_same(qk.dequantize(**qk.from_torch(tensor)), tensor.dequantize().numpy())


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("zero_point", [1.5, -1.0, 256.0])
def test_torch_float_zero_points_that_are_not_codes(zero_point):
    with pytest.raises(ValueError, match=f"zero point {zero_point:g}; .* whole numbers that fit uint8"):
        qk.from_torch(per_channel_tensor([3.0, zero_point]))


def test_importers_refuse_junk_cleanly():
    words, scales = np.zeros((1, 8), np.int32), np.ones((1, 8))
    good = {
        qk.from_gptq: {
            "qweight": words,
            "qzeros": words[:, :1],
            "scales": scales,
            "g_idx": None,
            "bits": 4,
            "group_size": 8,
            "version": 1,
        },
        qk.from_awq: {"qweight": words[:, :1], "qzeros": words[:, :1], "scales": scales, "group_size": 1},
        qk.from_matmul_nbits: {
            "b": np.zeros((1, 1, 8), u8),
            "scales": [1.0],
            "zero_points": None,
            "k": 16,
            "n": 1,
            "bits": 4,
            "block_size": 16,
        },
        lambda **fields: qk.from_gguf(SimpleNamespace(**fields)): {
            "tensor_type": "Q4_0",
            "shape": [32, 1],
            "data": np.zeros(18, u8),
        },
    }
    for _, rng in cases(2000, "importers"):
        function = pick(rng, list(good))
        try:
            w = function(**good[function] | {pick(rng, list(good[function])): junk(rng)})
        except REFUSAL:
            continue
        assert (np.ones(w.shape[-2]) @ w).shape[-1] == w.shape[-1]
