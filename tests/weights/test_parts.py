"""Experts, ranges of columns, merged weights, and the formats beyond 4 and 8 bits."""

import numpy as np
import pytest
from support import assert_same

import qkernels as qk
from qkernels.weights._assemble import Factored, assemble_weights
from qkernels.weights._bit_streams import pack_bits, unpack_bits

NF4_LIKE = np.float32([-1, -0.7, -0.53, -0.39, -0.28, -0.18, -0.09, 0, 0.08, 0.16, 0.25, 0.34, 0.44, 0.56, 0.72, 1])


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_an_expert_is_a_view():
    w = qk.quantize_weights(gaussian(3, 2, 64, 40), bits=4)
    assert_same(w[2][-1].dequantize(), w.dequantize()[2, 1])
    assert_same(gaussian(64) @ w[1, 0], (gaussian(64) @ w)[1, 0])
    assert_same(w[1, ..., 3:9].dequantize(), w.dequantize()[1, ..., 3:9])
    assert np.shares_memory(w[2]._sheets.memory, w._sheets.memory)
    assert [expert.shape for expert in w] == [(2, 64, 40)] * 3


@pytest.mark.parametrize(
    ("index", "message"),
    [(3, "out of range"), ((0, 0), "no batch axis"), (slice(1), "weights take"), ((..., slice(0, 4, 2)), "step of 2")],
)
def test_other_indices_are_refused(index, message):
    with pytest.raises(IndexError, match=message):
        qk.quantize_weights(gaussian(3, 8, 4))[index]


@pytest.mark.parametrize(
    ("other", "message"),
    [({"bits": 4}, "type of codes"), ({"group_size": 8}, "group_size"), ({"w": gaussian(8, 4)}, "shape but for N")],
)
def test_only_one_format_is_concatenated(other, message):
    plain = {"w": gaussian(16, 4)}
    with pytest.raises(ValueError, match=message):
        qk.concatenate([qk.quantize_weights(**plain), qk.quantize_weights(**plain | other)])


def test_concatenating_keeps_each_parts_parameters():
    parts = [qk.pack_weights([[1, 2]], 0.5, 1), qk.pack_weights([[3]], 2.0), qk.pack_weights([[4, 5]], [1, 3], [0, 2])]
    assert qk.concatenate(parts).dequantize().tolist() == [[0, 0.5, 6, 4, 9]]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_width_has_its_size_and_its_error(bits, symmetric):
    floats = gaussian(256, 32)
    w = qk.quantize_weights(floats, bits=bits, group_size=256, symmetric=symmetric)
    assert w.bits == bits
    assert w.nbytes <= floats.size * (8 if bits == 7 else bits) / 8 + 32 * 6
    steps = np.abs(w.unpack()["scale"])
    assert (np.abs(w.dequantize() - floats) <= steps * (1 if symmetric else 0.5001)).all()


@pytest.mark.parametrize("codebook", [NF4_LIKE, NF4_LIKE[::-1], [-127, -50, 0, 20, 113], [3, -1, 0]])
def test_a_codebook_gives_each_weight_its_nearest_entry(codebook):
    floats = gaussian(64, 20)
    w = qk.quantize_weights(floats, codebook=codebook)
    candidates = w.unpack()["scale"].repeat(32, 0)[..., None] * np.float32(codebook)
    assert np.abs(w.dequantize() - floats) == pytest.approx(np.abs(candidates - floats[..., None]).min(-1), abs=1e-6)
    assert np.abs(w.dequantize()).max() == pytest.approx(np.abs(floats).max())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"codes": [[3]], "codebook": [1, 2, 3]}, "only 3 values"),
        ({"codes": [[0]], "codebook": np.ones(17)}, "1 to 16 values"),
        ({"codes": [[0]], "codebook": [np.nan]}, "codebook holds"),
        ({"codes": [[0]], "codebook": [1], "zero_point": 1}, "must be 0"),
        ({"codes": np.float16([[-np.inf]])}, "must be finite"),
        ({"codes": np.float16([[1]]), "bits": 4}, "have 16"),
        ({"codes": np.int8([[4]]), "bits": 3}, "must fit int3"),
    ],
)
def test_bad_formats_are_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        qk.pack_weights(**parts)


@pytest.mark.parametrize("kind", ["int8", "power", "e4m3"])
@pytest.mark.parametrize("blocks", [1, 3, 4, 48])
def test_scales_on_two_levels_keep_their_values_and_size(matmul_backend, tmp_path, kind, blocks):
    rng = np.random.default_rng(blocks)
    codes = rng.integers(-8, 8, (768, 40), np.int8)
    outer = rng.random((blocks, 40)).astype(np.float16)
    factors = rng.integers(110, 127, (48, 40), np.uint8)
    values = {"int8": factors, "power": 2.0 ** (factors - 128.0), "e4m3": factors.view("float8_e4m3fn")}[kind]
    want = codes * (outer.repeat(48 // blocks, 0).astype(np.float32) * np.float32(values)).repeat(16, 0)
    w = assemble_weights(codes.shape, codes, code_type="int4", group_size=16, scale=Factored(outer, factors, kind))
    qk.save(tmp_path / "w", {"w": w})
    for same in (
        w,
        qk.pack_weights(**w.unpack()),
        qk.load(tmp_path / "w")["w"],
        qk.concatenate([w[..., :7], w[..., 7:]]),
    ):
        assert_same(same.dequantize(), want)
        assert same.nbytes == w.nbytes
    assert_same(np.eye(768, dtype=np.int8)[::50] @ w, want[::50], signed_zeros=False)
    assert_same(qk.pack_weights(**w.unpack() | {"scale": 1.0}).dequantize(), np.float32(codes))


@pytest.mark.parametrize("bits", range(1, 9))
def test_bit_streams_match_numpy(bits):
    for count in (0, 1, 7, 8, 9, 64, 67):
        codes = np.random.default_rng(count).integers(0, 1 << bits, (3, count), np.uint8)
        each_bit = np.unpackbits(codes[..., None], -1, bits, "little").reshape(3, -1)
        assert_same(pack_bits(codes, bits), np.packbits(each_bit, -1, "little"))
        assert_same(unpack_bits(pack_bits(codes, bits), bits, count), codes)


def test_products_that_other_libraries_refused(matmul_backend):
    assert qk.matmul(np.full(5, 32767, np.int16), np.full(5, 127, np.int8)) == 20807045
    per_row = qk.matmul(np.uint8([[3, 4], [50, 60]]), [[1, -2], [5, 7]], x_zero_point=[1, 40])
    assert per_row.tolist() == [[17, 17], [110, 120]]
    x = np.int8([[1] * 32 + [-2] * 32])
    assert qk.matmul(x, np.full((64, 1), 3, np.int8), x_scale=[[0.5, 2]]).tolist() == [[-336]]


def test_a_plain_w_may_be_the_result(matmul_backend):
    w = np.random.default_rng(0).integers(-2, 3, (200, 200), np.int8)
    x = np.eye(200, dtype=np.int8)[::-1]
    want = w[::-1].copy()
    assert_same(qk.matmul(x, w, out=w), want)
