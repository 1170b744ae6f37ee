"""Damages valid files at random. Each must then load and work, or be refused, within caps on memory and time.

python tests/formats/fuzzing.py KIND CASES [SEED]
"""

import copy
import faulthandler
import json
import resource
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save as safetensors_bytes

import qkernels as qk
from qkernels.formats import _container

MOST_NEW_BYTES = 512 << 20
MOST_SECONDS = 30  # for a case that takes milliseconds; it only catches a hang
NUMBERS = [0, 1, -1, 2, 3, 4, 7, 8, 16, 31, 32, 255, 10**9, 2**31, 2**40, 2**63, 10**30, 0.5, float("nan")]
WORDS = ["", "uint4", "int8", "float4_e2m1fn", "float16", "filters", "array", "U8", "I32", "F32", "BF16", "F8_E8M0"]
OTHERS = [None, True, [], {}, [[]], [0, 0], [2**40, 0], [0, 2**40], [2**40, 0, 8], [1] * 70]


def pick(rng, options):
    return options[rng.integers(len(options))]


def changed_json(rng, value):
    """One value somewhere within is replaced or removed. JSON within a string is entered too."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(changed_json(rng, json.loads(value)))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return pick(rng, pick(rng, [NUMBERS, NUMBERS, WORDS, OTHERS]))
    value = copy.copy(value)
    key = pick(rng, list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = changed_json(rng, value[key])
    return value


def changed_bytes(rng, data, reach):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        data[rng.integers(min(reach, len(data)))] = pick(rng, [0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)])
    return bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)


def changed_safetensors(rng, data):
    if rng.random() < 0.2:
        return changed_bytes(rng, data, len(data))
    end = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:end])
    if "__metadata__" in table and rng.random() < 0.6:
        table["__metadata__"] = changed_json(rng, table["__metadata__"])
    elif rng.random() < 0.5:
        rng.shuffle(pick(rng, [entry["shape"] for entry in table.values() if "shape" in entry]))
    else:
        table = changed_json(rng, table)
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def use(tensors):
    for w in tensors.values():
        if isinstance(w, qk.PackedWeights) and 0 < np.prod(w.shape, dtype=float) < 1e6:
            x = np.ones(w.shape[-2], np.float32)
            assert qk.matmul(x, w, compute="int8").size * len(x) == w.dequantize().size
        if isinstance(w, qk.PackedFilters):
            assert w.dequantize().shape == w.shape


def saved_file(rng, folder):
    """Checksums would stop nearly every change, and anyone can make new ones. So here they all match."""
    _container.Checksum.text = lambda self: "00000000"
    codes = rng.integers(0, 16, (2, 40, 5), np.uint8)
    grouped = {"scale": rng.random((2, 3, 5)), "bits": 4, "group_size": 16}
    entries = [
        qk.pack_weights(codes, zero_point=codes[:, :3], group_index=rng.permutation(40) // 16, **grouped),
        qk.pack_weights(codes, codebook=np.arange(16.0), offset=0.5, **grouped),
        qk.pack_weights(
            codes.view(ml_dtypes.float4_e2m1fn), codes[:, :3].view(ml_dtypes.float8_e8m0fnu), group_size=16
        ),
        qk.pack_weights(codes[:, :0], group_size=3),
        qk.pack_filters(codes, [1.0, 2.0], groups=2),
        np.ones(3),
    ]
    path = folder / "saved"
    qk.save(path, {"w": pick(rng, entries)})
    path.write_bytes(changed_safetensors(rng, path.read_bytes()))
    return qk.load(path)


def gguf_blocks(rng, kind):
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    return rng.integers(0, pick(rng, [64, 256]), (3, 256 // elements * size), np.uint8)


def gguf_tensor(rng, folder):
    kind = pick(rng, list(gguf.GGML_QUANT_SIZES))
    shape = changed_json(rng, [256, 3]) if rng.random() < 0.5 else [256, 3]
    if not isinstance(shape, list) or not all(type(length) is int and 0 <= length < 2**64 for length in shape):
        return {}  # no reader gives such a shape
    tensor = SimpleNamespace(name="w", tensor_type=kind, shape=np.array(shape, np.uint64), data=gguf_blocks(rng, kind))
    return {"w": qk.from_gguf(tensor)}


def gguf_file(rng, folder):
    path, kind = folder / "model.gguf", gguf.GGMLQuantizationType[pick(rng, ["Q4_0", "Q6_K", "MXFP4", "BF16"])]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("w", gguf_blocks(rng, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.write_bytes(changed_bytes(rng, path.read_bytes(), 170))
    return qk.load_checkpoint(path)


def checkpoints():
    """Configurations with their tensors, for 64 inputs and 16 outputs."""
    words, scales, fp8 = np.ones((8, 16), np.int32), np.ones((2, 16), np.float16), ml_dtypes.float8_e4m3fn
    sizes = {"bits": 4, "group_size": 32}
    yield {"quant_method": "gptq", **sizes}, {"qweight": words, "qzeros": words[:2, :2], "scales": scales}
    yield {"quant_method": "awq", **sizes}, {"qweight": words.reshape(64, 2), "qzeros": words[:2, :2], "scales": scales}
    blocks = {"weight": np.ones((16, 64), fp8), "weight_scale_inv": scales[:, :2]}
    yield {"quant_method": "fp8", "weight_block_size": [8, 32]}, blocks
    nibbles = np.ones((16, 2, 16), np.uint8)
    yield {"quant_method": "mxfp4"}, {"proj_blocks": nibbles, "proj_scales": nibbles[..., 0]}
    groups = {"0": {"weights": {"num_bits": 4, "group_size": 32}}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    yield config, {"weight_packed": words.T, "weight_scale": scales.T, "weight_shape": np.array([16, 64])}
    yield (
        config,
        {"weight_packed": nibbles.reshape(16, 32), "weight_scale": scales.T, "weight_global_scale": np.ones(1)},
    )
    state = np.frombuffer(json.dumps({"shape": [16, 64], "blocksize": 32}).encode(), np.uint8)
    parts = {"absmax": scales.ravel(), "quant_map": scales[0], "quant_state.bitsandbytes__nf4": state}
    yield {"quant_method": "bitsandbytes"}, {"weight": nibbles} | {f"weight.{name}": x for name, x in parts.items()}


def checkpoint(rng, folder):
    config, tensors = pick(rng, list(checkpoints()))
    config = {"quantization_config": config}
    part = rng.integers(3)
    if part == 0:
        shape = pick(rng, [(), (0,), (1,), (16,), (0, 2**40), (2**40, 0), (3, 5), (16, 1), (2, 16), (16, 0, 2)])
        tensors[pick(rng, list(tensors))] = np.full(shape, pick(rng, [0, 1, 99]), pick(rng, ["u1", "i4", "f4", "?"]))
    data = safetensors_bytes({f"up.{name}": np.ascontiguousarray(tensor) for name, tensor in tensors.items()})
    (folder / "config.json").write_text(json.dumps(changed_json(rng, config) if part == 1 else config))
    (folder / "model.safetensors").write_bytes(changed_safetensors(rng, data) if part == 2 else data)
    return qk.load_checkpoint(folder)


KINDS = {kind.__name__: kind for kind in (saved_file, gguf_tensor, gguf_file, checkpoint)}


def cap_memory():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_NEW_BYTES, resource.RLIM_INFINITY))


def fuzz(kind, cases, seed=0):
    """Returns how many cases were accepted."""
    accepted = 0
    with tempfile.TemporaryDirectory() as folder:
        for index in range(cases):
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
            try:
                tensors = None
                with suppress(ValueError):
                    tensors = KINDS[kind](np.random.default_rng([seed, index]), Path(folder))
                use(tensors or {})
            except Exception as error:
                error.add_note(f"case {index} of {kind}, seed {seed}")
                raise
            accepted += bool(tensors)
    return accepted


if __name__ == "__main__":
    qk.set_num_threads(1)
    cap_memory()
    print(fuzz(sys.argv[1], *map(int, sys.argv[2:])), "accepted")
