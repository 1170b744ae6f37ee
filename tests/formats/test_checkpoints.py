"""load_checkpoint, on files from each format's own writer where that installs."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import qkernels as qk

save_file = pytest.importorskip("safetensors.numpy").save_file


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def write_folder(folder, tensors, config):
    save = (
        save_file
        if isinstance(next(iter(tensors.values())), np.ndarray)
        else pytest.importorskip("safetensors.torch").save_file
    )
    save(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def write_shards(folder, shard_of):
    for name, shard in shard_of.items():
        save_file({name: np.ones(3, np.float32)}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def test_shards(tmp_path):
    write_shards(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    seen = []
    assert list(qk.load_checkpoint(tmp_path, progress=lambda names: seen.extend(names) or names)) == seen == ["a", "b"]
    (tmp_path / "2.safetensors").write_bytes((tmp_path / "1.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"2\.safetensors lacks the tensor 'b'"):
        qk.load_checkpoint(tmp_path)
    (tmp_path / "2.safetensors").write_bytes((tmp_path / "1.safetensors").read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"in 2\.safetensors, it has"):
        qk.load_checkpoint(tmp_path)
    (tmp_path / "2.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"2\.safetensors"):
        qk.load_checkpoint(tmp_path)


def test_nothing_is_read_from_outside_the_folder_or_unpickled(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match="Pickles"):
        qk.load_checkpoint(folder)
    for outside in ("../other.safetensors", str(tmp_path / "other.safetensors")):
        write_shards(folder, {"a": outside})
        with pytest.raises(ValueError, match="in the folder itself"):
            qk.load_checkpoint(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq.*'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq.*'marlin'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes.*load_in_8bit"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24'"),
        ({"quant_method": "gptq", "bits": 4}, "'up.scales' is missing"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        qk.load_checkpoint(write_folder(tmp_path, {"up.qweight": np.ones((8, 8), np.int32)}, config))


@pytest.mark.parametrize("method", ["gptq", "gptq_v2", "awq"])
def test_gptq_and_awq_go_to_their_importers(tmp_path, method):
    rng = np.random.default_rng(0)
    parts = {
        "qweight": rng.integers(-(2**31), 2**31, (64, 2) if method == "awq" else (8, 16), np.int32),
        "qzeros": rng.integers(0, 2**31, (2, 2), np.int32),
        "scales": rng.random((2, 16)).astype(np.float16),
    }
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    if method == "awq":
        want = qk.from_awq(**parts, group_size=32)
    else:
        parts["g_idx"] = rng.permutation(np.arange(64, dtype=np.int32) // 32)
        config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": method}
        want = qk.from_gptq(**parts, bits=4, group_size=32, version=1 + (method == "gptq_v2"))
    tensors = {f"up.{name}": part for name, part in parts.items()} | {"up.bias": np.ones(16, np.float16)}
    loaded = qk.load_checkpoint(write_folder(tmp_path, tensors, config))
    assert set(loaded) == {"up.weight", "up.bias"}
    assert loaded["up.weight"] == want


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("shape", [(300, 128), (24, 80), (5, 33)])
def test_bitsandbytes(tmp_path, torch, kind, is_nested, shape, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or it would look for code to download
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(torch.randn(shape), quant_type=kind, compress_statistics=is_nested)
    tensors = {"up.weight": packed} | {f"up.weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    loaded = qk.load_checkpoint(write_folder(tmp_path, tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True}))
    assert list(loaded) == ["up.weight"]
    np.testing.assert_allclose(
        loaded["up.weight"].dequantize().T, functional.dequantize_4bit(packed, state), 1e-6, 1e-7
    )


COMPRESSED = [
    ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
    ("pack-quantized", {"num_bits": 3, "strategy": "group", "group_size": 64, "symmetric": False}),
    ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    ("pack-quantized", {"num_bits": 5, "strategy": "tensor", "symmetric": False}),
    ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
    ("int-quantized", {"num_bits": 8, "strategy": "block", "block_structure": [16, 64]}),
]


@pytest.mark.parametrize(("form", "arguments"), COMPRESSED)
def test_compressed_tensors(tmp_path, torch, form, arguments):
    package = pytest.importorskip("compressed_tensors")
    weights = package.quantization.QuantizationArgs(**arguments)
    scheme = package.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    layer = torch.nn.Linear(128, 40, bias=False)
    package.quantization.initialize_module_for_quantization(layer, scheme)
    layer.weight_scale.data = torch.rand(layer.weight_scale.shape) / 50 + 0.001
    layer.weight_zero_point.data = torch.randint(-3, 3, layer.weight_scale.shape, dtype=torch.int8) * (
        not weights.symmetric
    )
    compressor = package.compressors.BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(dict(layer.state_dict()), scheme)
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": scheme.model_dump()}}
    loaded = qk.load_checkpoint(
        write_folder(tmp_path, {f"up.{name}": part.contiguous() for name, part in stored.items()}, config)
    )
    assert list(loaded) == ["up.weight"]
    assert_same(loaded["up.weight"].dequantize().T, compressor.decompress(stored, scheme)["weight"].float().numpy())


FLOAT_SCHEMES = [
    ("float-quantized", "FP8"),
    ("float-quantized", "FP8_DYNAMIC"),
    ("float-quantized", "FP8_BLOCK"),
    ("nvfp4-pack-quantized", "NVFP4A16"),
    ("mxfp4-pack-quantized", "MXFP4A16"),
    ("mxfp8-quantized", "MXFP8A16"),
]


@pytest.mark.parametrize(("form", "preset"), FLOAT_SCHEMES)
def test_compressed_tensors_of_floats(tmp_path, torch, form, preset):
    package = pytest.importorskip("compressed_tensors")
    scheme = package.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = None
    layer = torch.nn.Linear(256, 256, bias=False)
    package.quantization.initialize_module_for_quantization(layer, scheme)
    layer.weight_scale.data = 2.0 ** torch.randint(-7, -3, layer.weight_scale.shape)
    layer.weight_zero_point.data.zero_()
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data.fill_(4)
    compressor = package.compressors.BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(dict(layer.state_dict()), scheme)
    arguments = {"weights": json.loads(json.dumps(scheme.weights.model_dump(), default=str))}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": arguments}}
    tensors = {f"up.{name}": part.contiguous() for name, part in stored.items()}
    (w,) = qk.load_checkpoint(write_folder(tmp_path, tensors, config)).values()
    want = compressor.decompress(stored, scheme)["weight"].float().numpy()
    assert_same(w.dequantize().T, want, signed_zeros=False)
    assert w.nbytes <= want.size * (w.bits + 0.5) / 8


@pytest.mark.parametrize(("name", "experts"), [("up.weight", ()), ("experts.down_proj", (3,))])
def test_fp8_blocks_are_short_at_the_edges(tmp_path, name, experts):
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((*experts, 130, 300)).astype(ml_dtypes.float8_e4m3fn)
    scale = rng.random((*experts, 2, 3), np.float32)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    loaded = qk.load_checkpoint(write_folder(tmp_path, {name: codes, f"{name}_scale_inv": scale}, config))
    assert list(loaded) == [name]
    spread = scale.repeat(128, -1).repeat(128, -2)[..., :130, :300]
    assert_same(loaded[name].dequantize().mT, codes.astype(np.float32) * spread)


def test_mxfp4_experts_equal_those_of_transformers(tmp_path, torch):
    convert = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks = torch.randint(256, (2, 48, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (2, 48, 3), dtype=torch.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    loaded = qk.load_checkpoint(write_folder(tmp_path, tensors, {"quant_method": "mxfp4"}))
    assert_same(loaded["experts.down_proj"].dequantize(), convert(blocks, scales).float().numpy())


def test_gguf(tmp_path):
    gguf = pytest.importorskip("gguf")
    values = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=2)
    kinds = {name: gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "Q4_0")}
    for name, kind in kinds.items():
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.iterdir())
    loaded = qk.load_checkpoint(first)
    for name, dtype in [("F32", np.float32), ("F16", np.float16), ("BF16", ml_dtypes.bfloat16)]:
        assert_same(loaded[name], values.astype(dtype))
    assert_same(loaded["Q4_0"].dequantize().T, gguf.dequantize(gguf.quantize(values, kinds["Q4_0"]), kinds["Q4_0"]))
    second.write_bytes(second.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{second.name} is truncated"):
        qk.load_checkpoint(first)
