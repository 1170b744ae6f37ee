"""Importers against their formats' own code or packers written from the layouts; saving, loading and pickling."""

import json
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, cases, pick
from test_errors import junk
from test_matmul_differential import random_weights

import qkernels as qk

f32, u8 = np.float32, np.uint8
DATA = Path(__file__).with_name("data")
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
REFUSAL = (TypeError, ValueError, OverflowError)


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.numpy")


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


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (32, True), (-1, False)])
def test_gptq(bits, version, group_size, act_order):
    index = np.arange(80) // (group_size % 81)
    index = np.random.default_rng(0).permutation(index) if act_order else index
    codes, zeros, scales = random_layer(bits, index.max() + 1)
    zeros[0, 0] = 0
    packed = to_words(codes.T, bits).T, to_words(zeros - (version == 1), bits), scales, index if act_order else None
    w = qk.from_gptq(*packed, bits=bits, group_size=group_size, version=version)
    want = f32(codes - zeros[index]) * scales[index]
    assert_same(w.dequantize(), want)
    assert_same(np.eye(80, dtype=f32) @ w, want, signed_zeros=False)
    with pytest.raises(ValueError, match="bits is 3"):
        qk.from_gptq(*packed, bits=3, group_size=group_size, version=version)


def test_awq():
    (codes, zeros, scales), order, index = random_layer(4, 5), [0, 2, 4, 6, 1, 3, 5, 7], np.arange(80) // 16
    w = qk.from_awq(to_words(codes, 4, order).astype(">i4"), to_words(zeros, 4, order), scales, group_size=16)
    assert_same(w.dequantize(), f32(codes - zeros[index]) * scales[index])


def test_matmul_nbits_refuses_two_bits():
    with pytest.raises(ValueError, match="bits is 2; it must be 4 or 8"):
        qk.from_matmul_nbits(np.zeros((1, 1, 4), u8), [1.0], k=16, n=1, bits=2, block_size=16)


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


def assorted(count):
    return {
        f"layer.{i}.codes": qk.pack_weights(**random_weights(rng, *rng.integers(1, 40, 2), pick(rng, [(), (2,)])))
        for i, rng in cases(count, "saved")
    }


def test_round_trips(tmp_path, safetensors):
    weights = assorted(60) | {"": qk.quantize_weights(np.ones((0, 3))), "ü": qk.pack_weights([[1]])}
    qk.save(tmp_path / "w", weights)
    assert list(qk.load(tmp_path / "w").items()) == list(weights.items())
    assert pickle.loads(pickle.dumps(weights)) == weights
    qk.save(tmp_path / "w", {})
    assert qk.load(str(tmp_path / "w")) == {}


def test_four_bit_codes_are_saved_two_to_a_byte(tmp_path, safetensors):
    qk.save(tmp_path / "w", {"w": qk.pack_weights([[1], [-2], [7]], bits=4)})
    assert safetensors.load_file(tmp_path / "w")["w.codes"].tolist() == [[0xE1, 0x07]]


def test_files_and_pickles_of_version_1_still_open(safetensors):
    codes = np.arange(30).reshape(10, 3) % 16 - 8
    index = np.array([2, 0, 1, 0, 1, 2, 0, 1, 0, 1])
    want = {
        "grouped": (codes - np.array([[1, 2, 3], [-1, 0, 1], [4, 4, 4]])[index]) * np.array([[0.5], [2], [-1]])[index]
        + 0.25,
        "plain": (codes + 8) * 10,
    }
    for weights in (qk.load(DATA / "version1.safetensors"), pickle.loads((DATA / "version1.pickle").read_bytes())):
        assert {name: w.dequantize().tolist() for name, w in weights.items()} == {
            name: w.tolist() for name, w in want.items()
        }


def test_a_failed_save_leaves_the_old_file(tmp_path, safetensors, monkeypatch):
    old = {"w": qk.pack_weights([[1]])}
    qk.save(tmp_path / "w", old)

    def write_half(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("disk full")

    with pytest.raises(TypeError, match="PackedWeights"):
        qk.save(tmp_path / "w", {"w": np.ones(3)})
    monkeypatch.setattr(safetensors, "save_file", write_half)
    with pytest.raises(OSError, match="disk full"):
        qk.save(tmp_path / "w", assorted(1))
    assert qk.load(tmp_path / "w") == old
    assert os.listdir(tmp_path) == ["w"]


@pytest.mark.skipif(os.name != "posix", reason="modes and links")
def test_saving_keeps_modes_and_links(tmp_path, safetensors):
    (tmp_path / "usual").touch()
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to("private")
    for name in ("new", "link"):
        qk.save(tmp_path / name, assorted(1))
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    assert qk.load(tmp_path / "private") == assorted(1)


@pytest.mark.parametrize(
    ("metadata", "header", "tensors", "message"),
    [
        ({"qkernels.version": "2"}, {}, {}, "version is 2.*upgrade"),
        ({"qkernels.version": ""}, {}, {}, "not written by qkernels"),
        ({"qkernels.weights": "[" * 10**5}, {}, {}, "cannot load"),
        ({}, {"shape": [10**12, 3]}, {}, "in 'w', codes has shape"),
        ({}, {"type": "int2"}, {}, "does not describe"),
        ({}, {"arrays": ["codes", "zero_point", "scale"]}, {}, "not those that the header lists"),
        ({}, {}, {"w.zero_point": np.zeros(2, np.int8)}, "zero_point has shape"),
        ({}, {}, {"stray": np.zeros(1)}, "'stray' belongs to none"),
    ],
)
def test_inconsistent_files(tmp_path, safetensors, metadata, header, tensors, message):
    header = {"shape": [2, 3], "type": "int8", "group_size": None, "arrays": ["codes", "zero_point"]} | header
    tensors = {"w.codes": np.zeros((3, 2), u8), "w.zero_point": np.zeros((), np.int8)} | tensors
    safetensors.save_file(
        tensors, tmp_path / "w", {"qkernels.version": "1", "qkernels.weights": json.dumps({"w": header})} | metadata
    )
    with pytest.raises(ValueError, match=message):
        qk.load(tmp_path / "w")


def test_damaged_files(tmp_path, safetensors):
    whole = (DATA / "version1.safetensors").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "w").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cannot load"):
            qk.load(tmp_path / "w")
    for _, rng in cases(1500, "damage"):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = pick(rng, [*b'0123456789-",', rng.integers(256)])
        (tmp_path / "w").write_bytes(damaged)
        try:
            weights = qk.load(tmp_path / "w")
        except ValueError:
            continue
        assert all((np.ones(w.shape[-2]) @ w).shape == w.shape[-1:] for w in weights.values())


def test_damaged_pickles():
    weights = list(pickle.loads((DATA / "version1.pickle").read_bytes()).values())
    for _, rng in cases(2000, "pickles"):
        rebuild, (version, header, arrays) = pick(rng, weights).__reduce__()
        state = {"version": version, "header": header, "arrays": arrays}
        part = pick(rng, [state, header, header, arrays, arrays])
        part[pick(rng, list(part))] = junk(rng)
        try:
            w = rebuild(*state.values())
        except ValueError:
            continue
        assert (np.ones(w.shape[-2]) @ w).shape == w.shape[-1:]
