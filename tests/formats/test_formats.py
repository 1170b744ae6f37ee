"""The importers of GPTQ, AWQ and PyTorch against their formats' own code, or packers written from the layouts."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from junk import junk
from support import assert_same, cases, pick

import qkernels as qk

f32, u8 = np.float32, np.uint8
K, N = 160, 64
GPTQ_WIDTHS = [2, 3, 4, 8]
REFUSAL = (TypeError, ValueError, OverflowError)


def to_words(fields, bits, order=None):
    """Packs the last axis into int32, the first field lowest."""
    if bits == 3:
        return to_three_bit_words(fields)
    grouped = fields.reshape(*fields.shape[:-1], -1, 32 // bits).astype(np.uint32) & (1 << bits) - 1
    grouped = grouped if order is None else grouped[..., order]
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def to_three_bit_words(fields):
    """GPTQ's writers put 32 fields in three words: ten whole ones in each, and two that straddle."""
    grouped = fields.reshape(*fields.shape[:-1], -1, 32).astype(np.uint32) & 7

    def ten_fields(first, shift):
        shifts = np.arange(shift, shift + 30, 3, dtype=np.uint32)
        return (grouped[..., first : first + 10] << shifts).sum(-1, dtype=np.uint32)

    first = ten_fields(0, 0) | (grouped[..., 10] << 30)
    second = (grouped[..., 10] >> 2) | ten_fields(11, 1) | (grouped[..., 21] << 31)
    third = (grouped[..., 21] >> 1) | ten_fields(22, 2)
    return np.stack([first, second, third], -1).reshape(*fields.shape[:-1], -1).view(np.int32)


def random_layer(bits, groups, k=K, n=N):
    rng = np.random.default_rng(bits)
    return (
        rng.integers(0, 1 << bits, (k, n)),
        rng.integers(0, 1 << bits, (groups, n)),
        np.float16(rng.standard_normal((groups, n))),
    )


def gptq_zero_words(zeros, bits, version, carry):
    """As GPTQModel writes them: it packs version 2, and converts that to version 1.

    Its `convert_gptq_v2_to_v1_format_module` long subtracted a constant from each int32. Later revisions of it
    subtract from each field instead. The older way with 3 bits has a test of its own.
    """
    if version == 2:
        return to_words(zeros, bits)
    if carry and bits != 3:
        return to_words(zeros, bits) - np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    return to_words(zeros - 1, bits)


@pytest.mark.parametrize("bits", GPTQ_WIDTHS)
@pytest.mark.parametrize(("version", "carry"), [(1, True), (1, False), (2, True)])
@pytest.mark.parametrize(("group_size", "act_order"), [(64, False), (64, True), (-1, False)])
def test_gptq(matmul_backend, bits, version, carry, group_size, act_order):
    index = np.arange(K) // (group_size if group_size > 0 else K)
    index = np.random.default_rng(0).permutation(index) if act_order else index
    codes, zeros, scales = random_layer(bits, index.max() + 1)
    zeros[0, [0, 3, 4, 7, 9, 15, 23]] = 0  # these borrow, but never from the next word
    zeros[0, 10] = 1  # this passes the borrow on
    qzeros = gptq_zero_words(zeros, bits, version, carry)
    packed = to_words(codes.T, bits).T, qzeros, scales, index if act_order else None
    w = qk.from_gptq(*packed, bits=bits, group_size=group_size, version=version, carry=carry)
    want = f32(codes - zeros[index]) * scales[index]
    assert_same(w.dequantize(), want)
    assert_same(w.take([N - 1, 2]), want.T[[N - 1, 2]])
    assert_same(np.eye(K, dtype=f32) @ w, want, signed_zeros=False)


@pytest.mark.parametrize("bits", GPTQ_WIDTHS)
def test_gptq_is_held_and_saved_at_its_width(tmp_path, bits):
    codes, zeros, scales = random_layer(bits, groups=16, k=2048, n=288)
    qweight = np.ascontiguousarray(to_words(codes.T, bits).T).view(np.uint32)
    w = qk.from_gptq(qweight, to_words(zeros, bits), scales, bits=bits, group_size=128, version=2)
    assert_same(w.dequantize(), f32(codes - zeros.repeat(128, 0)) * scales.repeat(128, 0))
    most_bytes = qweight.nbytes + scales.nbytes + zeros.size  # a zero point takes a byte
    qk.save(tmp_path / "w.safetensors", {"w": w})
    assert w.nbytes <= most_bytes
    assert (tmp_path / "w.safetensors").stat().st_size <= most_bytes + 1024  # for the header
    assert qk.load(tmp_path / "w.safetensors") == {"w": w}
    assert pickle.loads(pickle.dumps(w)) == w
    assert qk.pack_weights(**w.unpack()) == w


@pytest.mark.parametrize("bits", GPTQ_WIDTHS)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("absent", [None, [], np.zeros(0, np.int32), np.zeros((0, 8), f32)], ids=repr)
def test_gptq_without_zero_points_is_symmetric(bits, version, absent):
    codes, zeros, scales = random_layer(bits, groups=5)
    zeros[:] = 1 << (bits - 1)
    qweight = to_words(codes.T, bits).T
    options = {"bits": bits, "group_size": 32, "version": version}
    w = qk.from_gptq(qweight, absent, scales, absent, **options)
    assert_same(w.dequantize(), f32(codes - zeros[0]) * scales.repeat(32, 0))
    assert w == qk.from_gptq(qweight, gptq_zero_words(zeros, bits, version, carry=True), scales, **options)


def test_gptq_with_three_bits_as_gptqmodel_long_wrote_it():
    codes, zeros, scales = random_layer(3, groups=5)
    qweight = to_words(codes.T, 3).T
    subtracted = np.resize(np.uint32([0x24924924, 0x92492492, 0x49249249]), N * 3 // 32).view(np.int32)
    options = {"bits": 3, "group_size": 32, "version": 1}
    qzeros = to_words(np.full_like(zeros, 4), 3) - subtracted
    assert qk.from_gptq(qweight, qzeros, scales, **options) == qk.from_gptq(qweight, None, scales, **options)


@pytest.mark.parametrize(
    ("bits", "message"), [(5, "bits is 5; it must be 2, 3, 4 or 8"), (3, "qweight has 4 rows; .* multiple of 3")]
)
def test_gptq_refuses_other_layouts(bits, message):
    with pytest.raises(ValueError, match=message):
        qk.from_gptq(np.zeros((4, 32), np.int32), None, np.ones((1, 32)), bits=bits, group_size=-1, version=2)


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
    (codes, zeros, scales), order, index = random_layer(4, 5), [0, 2, 4, 6, 1, 3, 5, 7], np.arange(K) // 32
    w = qk.from_awq(to_words(codes, 4, order).astype(">i4"), to_words(zeros, 4, order), scales, group_size=32)
    assert_same(w.dequantize(), f32(codes - zeros[index]) * scales[index])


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
            "g_idx": None,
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
