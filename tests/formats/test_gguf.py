"""from_gguf against the gguf package: its quantizers, its files, and its decoders."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import reference as ref
from support import assert_runs, assert_same, guarded

import qkernels as qk

gguf = pytest.importorskip("gguf")

f32, u8 = np.float32, np.uint8
Type = gguf.GGMLQuantizationType
TYPES = ["F16", *(kind.name for kind in gguf.quants._type_traits)]
FLOAT_TYPES = ["F16", "BF16"]
GRID_TYPES = [name for name in TYPES if name.startswith(("IQ1", "IQ2", "IQ3"))]
WITH_QUANTIZER = [*FLOAT_TYPES, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"]
MOST_GROWTH = {"Q2_K": 1.2, "TQ1_0": 1.3}
USUAL_GROWTH = 1.05
MOST_GRID_BITS = 5


def decoded(data, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, Type[name])


def random_bytes(name, count, seed=0):
    """Blocks of random bytes, and the weights of each."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = np.random.default_rng(seed).integers(0, 256, (count, block_bytes), u8)
    return blocks, decoded(blocks.reshape(1, -1), name).reshape(count, -1)


def random_data(name, shape, smallest=0.0, largest=1e30):
    """Valid blocks for weights `(..., N, K)`. The largest magnitude in each block is within the limits."""
    block_size, _ = gguf.GGML_QUANT_SIZES[Type[name]]
    count = np.prod(shape) // block_size
    kept = []
    while sum(map(len, kept)) < count:
        blocks, weights = random_bytes(name, count, seed=len(kept))
        peaks = np.abs(weights).max(-1)
        kept.append(blocks[(smallest <= peaks) & (peaks <= largest)])
    blocks = np.concatenate(kept)[:count]
    if name == "NVFP4":
        blocks[:, :4] %= 0x7F  # the scales that a writer gives
    return blocks.reshape(*shape[:-1], -1)


def tensor_of(name, data):
    """What a reader gives, without the file."""
    shape = gguf.quant_shape_from_byte_shape(data.shape, Type[name])
    return SimpleNamespace(name="blk.0.w", tensor_type=Type[name], shape=np.uint64(shape[::-1]), data=data)


def through_file(path, name, data, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_tensor("blk.0.w", data, raw_dtype=Type[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tensor,) = gguf.GGUFReader(path).tensors
    return tensor


def assert_imports_exactly(tensor):
    w = qk.from_gguf(tensor)
    want = np.atleast_2d(decoded(tensor.data, tensor.tensor_type.name))
    assert_same(w.dequantize(), want.swapaxes(-1, -2))
    return w, want


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("leading", [(), (5,), (3, 37), (2, 3, 2)], ids=str)
def test_files(tmp_path, name, leading):
    tensor = through_file(tmp_path / "w.gguf", name, random_data(name, (*leading, 768)))
    w, want = assert_imports_exactly(tensor)
    columns = [w.shape[-1] - 1, 0, w.shape[-1] // 2]
    assert_same(w.take(columns), want[..., columns, :])


@pytest.mark.parametrize("name", WITH_QUANTIZER)
def test_quantized_floats(tmp_path, name):
    floats = np.random.default_rng(0).standard_normal((2, 20, 512), f32)
    floats[0, 3] = 0
    floats[1, 4] *= 1e-7  # its scales are subnormal or zero
    assert_imports_exactly(through_file(tmp_path / "w.gguf", name, gguf.quantize(floats, Type[name])))


@pytest.mark.parametrize("name", TYPES)
def test_every_back_end_decodes(backend, name):
    assert_imports_exactly(tensor_of(name, guarded(random_data(name, (19, 512)))))


@pytest.mark.parametrize("name", TYPES)
def test_tensors_that_are_read_in_several_parts(name):
    assert_imports_exactly(tensor_of(name, random_data(name, (2, 150, 2304))))


@pytest.mark.parametrize("name", TYPES)
def test_the_shortest_rows(name):
    block_size, _ = gguf.GGML_QUANT_SIZES[Type[name]]
    for shape in [(1, block_size), (3, block_size), (17, 3 * block_size)]:
        assert_imports_exactly(tensor_of(name, random_data(name, shape)))


@pytest.mark.parametrize("name", TYPES)
def test_zeros_keep_their_signs(name):
    """Bytes of 0 and 0x80 make scales and offsets of either zero."""
    data = random_data(name, (64, 1024))
    rng = np.random.default_rng(1)
    data = np.where(rng.random(data.shape) < 0.8, rng.choice(u8([0, 0, 0x80]), data.shape), data & 0xB7)
    assert_imports_exactly(tensor_of(name, data))


@pytest.mark.parametrize("name", TYPES)
def test_sizes(tmp_path, name):
    data = random_data(name, (128, 2048))
    w = qk.from_gguf(tensor_of(name, data))
    most_bytes = data.nbytes * MOST_GROWTH.get(name, USUAL_GROWTH)
    if name in GRID_TYPES:
        most_bytes = np.prod(w.shape) * MOST_GRID_BITS / 8
    qk.save(tmp_path / "w.safetensors", {"w": w})
    assert w.nbytes <= most_bytes
    assert (tmp_path / "w.safetensors").stat().st_size <= most_bytes + 1024  # for the header


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("leading", [(1,), (2, 21)], ids=str)
def test_round_trips(tmp_path, name, leading):
    w = qk.from_gguf(tensor_of(name, random_data(name, (*leading, 512))))
    qk.save(tmp_path / "w.safetensors", {"w": w})
    copies = [qk.load(tmp_path / "w.safetensors")["w"], pickle.loads(pickle.dumps(w)), qk.pack_weights(**w.unpack())]
    for copy in copies:
        assert copy == w
        assert copy.nbytes == w.nbytes
        assert_same(copy.dequantize(), w.dequantize())


@pytest.mark.parametrize("name", TYPES)
def test_products_meet_their_bounds(matmul_backend, name):
    data = random_data(name, (41, 1280), smallest=1e-6, largest=1e8)
    w = qk.from_gguf(tensor_of(name, data))
    weights = decoded(data, name).T.astype(np.float64)
    magnitudes = np.abs(weights)
    if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"):
        # The bound counts a product and its offset apart. The offset is the weight of code 0.
        parts = w.unpack()
        offsets = qk.pack_weights(**parts | {"codes": np.zeros_like(parts["codes"])}).dequantize()
        magnitudes = np.abs(weights - offsets) + np.abs(offsets)
    rng = np.random.default_rng(0)
    for rows in (1, 3, 26):
        x = rng.standard_normal((rows, len(weights)), f32)
        want = np.einsum("mk,kn->mn", x, weights)
        for compute in ("f32", "int16", "bf16", "int8"):
            error = np.abs(qk.matmul(x, w, compute=compute) - want)
            bound = np.einsum("mk,kn->mn", ref.slack(x, compute), magnitudes)
            assert (error <= bound).all(), f"{rows} rows in {compute}"


def test_every_mxfp4_exponent():
    """The lowest are subnormal, and the highest make some weights overflow."""
    blocks, _ = random_bytes("MXFP4", 255)
    blocks[:, 0] = np.arange(255)
    assert_imports_exactly(tensor_of("MXFP4", blocks))


@pytest.mark.parametrize("highest", [0x7E, 0x7F, 0xFE, 0xFF])
def test_every_nvfp4_scale(highest):
    blocks, _ = random_bytes("NVFP4", 64)
    blocks[:, :4] = np.minimum(np.arange(256), highest).reshape(64, 4)
    before = blocks.copy()
    assert_imports_exactly(tensor_of("NVFP4", blocks))
    assert np.array_equal(blocks, before)


@pytest.mark.parametrize("name", [name for name in TYPES if name not in ("NVFP4", "MXFP4")])
def test_blocks_that_are_not_finite(name):
    blocks, weights = random_bytes(name, 4000)
    malformed = blocks[~np.isfinite(weights).any(-1)]
    assert len(malformed)
    data = random_data(name, (3, 512))
    for block in malformed[:12]:
        data[-1, -len(block) :] = block
        with pytest.raises(ValueError, match=f"'blk.0.w' of type {name} has a malformed block: .*finite"):
            qk.from_gguf(tensor_of(name, data))


def test_the_mxfp4_exponent_that_is_nan():
    data = random_data("MXFP4", (3, 64))
    data[1, 0] = 0xFF
    with pytest.raises(ValueError, match=r"'blk\.0\.w' of type MXFP4 has a malformed block: .* NaN"):
        qk.from_gguf(tensor_of("MXFP4", data))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.zeros(287, u8)}, r"has 287 bytes; weights of shape \(256, 2\) must have 288"),
        ({"shape": [256, 3]}, "has 288 bytes; .* must have 432"),
        ({"shape": [128, 4]}, "has rows of 128 weights; they must be whole blocks of 256"),
        ({"shape": [256, 0]}, r"has the shape \[256, 0\]"),
        ({"shape": [256.0, 2.0]}, "positive integers"),
        ({"shape": []}, r"has the shape \[\]"),
        ({"tensor_type": Type.Q8_K}, "has type Q8_K; it must be one of .*Q4_K"),
        ({"tensor_type": 99}, "has type 99"),
    ],
)
def test_refusals_name_the_tensor_and_the_cause(change, message):
    fields = vars(tensor_of("Q4_K", random_data("Q4_K", (2, 256))))
    with pytest.raises(ValueError, match=rf"tensor 'blk\.0\.w' .*{message}"):
        qk.from_gguf(SimpleNamespace(**fields | change))


def test_float32_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'blk\.0\.w' has type F32; .*quantize_weights"):
        qk.from_gguf(through_file(tmp_path / "w.gguf", "F32", np.ones((2, 32), f32)))


def test_big_endian_files_are_refused(tmp_path):
    tensor = through_file(tmp_path / "w.gguf", "Q4_0", random_data("Q4_0", (2, 32)), endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        qk.from_gguf(tensor)


def test_only_the_iq_types_need_the_package():
    code = """
        from types import SimpleNamespace
        qk.from_gguf(SimpleNamespace(tensor_type="MXFP4", shape=[32], data=np.zeros(17, np.uint8)))
        try:
            qk.from_gguf(SimpleNamespace(tensor_type="IQ4_NL", shape=[32], data=np.zeros(18, np.uint8)))
        except ImportError as error:
            print(error)
    """
    assert "pip install gguf" in assert_runs(code, before="import sys; sys.modules['gguf'] = None").stdout
