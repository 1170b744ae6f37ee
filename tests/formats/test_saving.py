"""The contents of saved files and pickles: round trips, old versions, damage and memory."""

import copyreg
import io
import json
import pickle
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from junk import junk
from random_weights import random_weights
from saved_kinds import KINDS, packed_kinds
from support import assert_runs, assert_same, cases, pick

import qkernels as qk
from qkernels.formats import _record
from qkernels.formats._blocks import Produced, Stored
from qkernels.formats._container import Entry, read_entries, write_entries
from qkernels.weights import _contents

DATA = Path(__file__).parents[1] / "data"
LENGTH_BYTES = 8  # with which a safetensors file begins


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.numpy")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


def split_file(path):
    """The table of contents and the data."""
    contents = path.read_bytes()
    data_start = LENGTH_BYTES + int.from_bytes(contents[:LENGTH_BYTES], "little")
    return json.loads(contents[LENGTH_BYTES:data_start]), contents[data_start:]


def join_file(path, table, data):
    text = json.dumps(table).encode()
    path.write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text + data)


def assorted(count):
    return {
        f"layer.{i}.codes": qk.pack_weights(**random_weights(rng, *rng.integers(1, 70, 2), pick(rng, [(), (5,)])))
        for i, rng in cases(count, "saved")
    }


@pytest.mark.parametrize("block_elements", [1, 100, 2000, 1 << 20])
def test_round_trips(path, monkeypatch, block_elements):
    weights = assorted(30) | packed_kinds() | {"": qk.quantize_weights(np.ones((0, 3))), "ü": qk.pack_weights([[1]])}
    monkeypatch.setattr(_contents, "LARGEST_BLOCK", block_elements)
    qk.save(path, weights)
    assert list(qk.load(path).items()) == list(weights.items())
    assert pickle.loads(pickle.dumps(weights)) == weights


def test_arrays_are_saved_beside_weights(path):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = {
        "strided": grid.T[::-1],
        "swapped": grid.astype(">f4"),
        "bf16": grid.astype("bfloat16"),
        "0-d": np.array(True),
    }
    qk.save(path, arrays | {"w": qk.pack_weights([[1]]), "empty": np.zeros((0, 2))})
    loaded = qk.load(path)
    for name, array in arrays.items():
        assert_same(loaded[name], array.astype(array.dtype.newbyteorder("=")), name)
    assert (loaded["w"], loaded["empty"].shape) == (qk.pack_weights([[1]]), (0, 2))
    with pytest.raises(TypeError, match="in 'names', an array has dtype"):
        qk.save(path, {"names": np.array(["a"])})


def test_no_entries(path):
    qk.save(path, {})
    assert qk.load(str(path)) == {}


def test_saving_needs_no_other_package(path):
    code = f"""
        weights = {{"w": qk.pack_weights([[1]])}}
        qk.save({str(path)!r}, weights)
        assert qk.load({str(path)!r}) == weights
    """
    assert_runs(code, before="import sys; sys.modules |= dict.fromkeys(['ml_dtypes', 'safetensors'])")


def test_four_bit_codes_are_saved_two_to_a_byte(path, safetensors):
    qk.save(path, {"w": qk.pack_weights([[1], [-2], [7]], bits=4)})
    assert safetensors.load_file(path)["w.codes"].tolist() == [[0xE1, 0x07]]


def test_the_safetensors_package_reads_the_same_tensors_as_in_version_1(path, safetensors):
    qk.save(path, packed_kinds())
    got = safetensors.load_file(path)
    want = safetensors.load_file(DATA / "kinds_version1.safetensors")
    assert set(got) == set(want)
    for name in want:
        # Version 1 chose differently between float16 and float32, and broadcast a parameter to all batches.
        same_type = got[name].astype(want[name].dtype) if got[name].dtype.kind == "f" else got[name]
        assert_same(np.broadcast_to(same_type, want[name].shape), want[name], name)


def test_tensors_are_aligned(path):
    qk.save(path, packed_kinds())
    table, data = split_file(path)
    del table["__metadata__"]
    data_start = path.stat().st_size - len(data)
    for tensor in table.values():
        element_bytes = int(tensor["dtype"][1:]) // 8
        assert (data_start + tensor["data_offsets"][0]) % element_bytes == 0


def test_checksums_are_as_the_manual_specifies(path):
    def checksum(description, data=b""):
        text = json.dumps(description, sort_keys=True, separators=(",", ":"))
        return f"{zlib.crc32(text.encode() + data):08x}"

    qk.save(path, packed_kinds() | {"ü": qk.pack_weights([[1]])})
    table, data = split_file(path)
    metadata = table["__metadata__"]
    assert metadata["qkernels.version"] == "2"
    assert metadata["qkernels.checksum"] == checksum([2, metadata["qkernels.weights"]])
    for name, header in json.loads(metadata["qkernels.weights"]).items():
        stored = header.pop("checksum")
        tensors = {part: table[f"{name}.{part}"] for part in header.pop("arrays")}
        layouts = [[part, tensor["dtype"], tensor["shape"]] for part, tensor in tensors.items()]
        own_data = b"".join(data[slice(*tensor["data_offsets"])] for tensor in tensors.values())
        assert stored == checksum([2, name, header, layouts], own_data)


def test_the_container_holds_arrays_of_any_type_and_layout(path):
    values = np.arange(24).reshape(2, 3, 4)
    types = [*"?bBhHiIqQefdF", ">i4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    arrays = {f"array {i}": values.astype(dtype).T[::-1] for i, dtype in enumerate(types)}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2)), "several blocks": np.arange(300_000)}
    with open(path, "wb") as file:
        write_entries(file, {"e": Entry({"kind": [1]}, {part: Stored.of(array) for part, array in arrays.items()})})
    with open(path, "rb") as file:
        ((version, name, entry),) = read_entries(file)
        assert (version, name, entry.header) == (2, "e", {"kind": [1]})
        for part, array in arrays.items():
            got = entry.arrays[part].whole()
            assert got.dtype.name == array.dtype.name
            assert np.array_equal(got, array)
    with pytest.importorskip("safetensors").safe_open(path, "numpy") as file:
        assert len(file.keys()) == len(arrays)


def test_the_container_refuses_blocks_that_do_not_fill_their_array():
    short = Produced(np.dtype(np.uint8), (3,), lambda: [np.zeros(2, np.uint8)])
    with pytest.raises(RuntimeError, match="2 bytes"):
        write_entries(io.BytesIO(), {"e": Entry({}, {"a": short})})


def open_fixtures(stem):
    return qk.load(DATA / f"{stem}.safetensors"), pickle.loads((DATA / f"{stem}.pickle").read_bytes())


def test_the_first_files_and_pickles_still_open():
    codes = np.arange(30).reshape(10, 3) % 16 - 8
    index = np.array([2, 0, 1, 0, 1, 2, 0, 1, 0, 1])
    zero_points = np.array([[1, 2, 3], [-1, 0, 1], [4, 4, 4]])
    scales = np.array([[0.5], [2], [-1]])
    want = {"grouped": (codes - zero_points[index]) * scales[index] + 0.25, "plain": (codes + 8) * 10}
    for weights in open_fixtures("version1"):
        assert list(weights) == list(want)
        for name, w in weights.items():
            assert w.dequantize().tolist() == want[name].tolist()


def expected_values(codes, scale=1, zero_point=0, offset=0, bits=8, group_size=None, group_index=None):
    k = codes.shape[-2]
    if group_index is None:
        group_index = np.arange(k) // (group_size or max(k, 1))

    def by_row(parameter):
        values = np.atleast_2d(np.float32(parameter))
        return values if values.shape[-2] == 1 else values[..., group_index, :]

    return (codes - by_row(zero_point)) * by_row(scale) + by_row(offset)


@pytest.mark.parametrize("version", [1, 2])
def test_every_kind_of_weights_still_opens(version):
    for weights in open_fixtures(f"kinds_version{version}"):
        assert list(weights.items()) == list(packed_kinds().items())
        for name, w in weights.items():
            assert_same(w.dequantize(), expected_values(**KINDS[name]), name, signed_zeros=False)


@pytest.mark.parametrize("version", [1, 2])
def test_entries_are_read_by_the_rules_of_their_own_version(monkeypatch, version):
    versions = set()
    monkeypatch.setattr(_record, "from_entry", lambda version, entry: versions.add(version))
    open_fixtures(f"kinds_version{version}")
    assert versions == {version}


@pytest.mark.parametrize(
    ("metadata", "header", "tensors", "message"),
    [
        ({"qkernels.version": "3"}, {}, {}, "version is 3.*upgrade"),
        ({"qkernels.version": "2"}, {}, {}, "checksum"),
        ({"qkernels.version": "0"}, {}, {}, "version is 0"),
        ({"qkernels.version": ""}, {}, {}, "not written by qkernels"),
        ({"qkernels.weights": "[" * 10**5}, {}, {}, "cannot load"),
        ({}, {"shape": [10**12, 3]}, {}, "in 'w', codes has shape"),
        ({}, {"type": "int1"}, {}, "does not describe"),
        ({}, {"group_size": "8"}, {}, "group_size"),
        ({}, {"arrays": ["codes", "zero_point", "scale"]}, {}, "not those that the header lists"),
        ({}, {"arrays": ["codes", "zero_point", "bits"]}, {"w.bits": np.zeros(1)}, "does not describe"),
        ({}, {}, {"w.zero_point": np.zeros(2, np.int8)}, "zero_point has shape"),
        ({}, {}, {"stray": np.zeros(1)}, "'stray' belongs to none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_files(path, safetensors, metadata, header, tensors, message):
    header = {"shape": [2, 3], "type": "int8", "group_size": None, "arrays": ["codes", "zero_point"]} | header
    tensors = {"w.codes": np.zeros((3, 2), np.uint8), "w.zero_point": np.zeros((), np.int8)} | tensors
    metadata = {"qkernels.version": "1", "qkernels.weights": json.dumps({"w": header})} | metadata
    safetensors.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=message):
        qk.load(path)


@pytest.mark.parametrize("name", ["version1", "kinds_version2"])
def test_files_of_the_wrong_length(path, name):
    whole = (DATA / f"{name}.safetensors").read_bytes()
    for contents in [*(whole[:length] for length in range(0, len(whole), 7)), whole[:-1], whole + b"\0"]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="cannot load"):
            qk.load(path)


def test_zeroed_data(path):
    qk.save(path, {"w": qk.quantize_weights(np.eye(64), bits=4)})
    table, data = split_file(path)
    join_file(path, table, bytes(len(data)))
    with pytest.raises(ValueError, match="in 'w', the checksum does not match"):
        qk.load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (rb"group_size\":32", rb"group_size\":33"),
        (rb"\"int4\"", rb"\"int8\""),
        (b'version":"2"', b'version":"1"'),
        (b"first", b"third"),
        (b'"F32"', b'"I32"'),
    ],
)
def test_headers_that_are_changed_but_plausible(path, old, new):
    qk.save(path, {"first": qk.quantize_weights(np.eye(64), bits=4)})
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="checksum"):
        qk.load(path)


def test_a_missing_entry(path):
    weights = packed_kinds()
    qk.save(path, weights)
    checksum_of_all = split_file(path)[0]["__metadata__"]["qkernels.checksum"]
    weights.popitem()
    qk.save(path, weights)
    table, data = split_file(path)
    table["__metadata__"]["qkernels.checksum"] = checksum_of_all
    join_file(path, table, data)
    with pytest.raises(ValueError, match="list of entries is damaged"):
        qk.load(path)


def with_one_byte_changed(rng, contents):
    damaged = bytearray(contents)
    position = rng.integers(len(contents))
    one_bit_flipped = contents[position] ^ 1 << int(rng.integers(8))
    damaged[position] = pick(rng, [one_bit_flipped, pick(rng, b'0123456789-", '), rng.integers(256)])
    return damaged


def test_a_changed_byte_is_refused_or_harmless(path):
    weights = packed_kinds()
    qk.save(path, weights)
    whole = path.read_bytes()
    for index, rng in cases(3000, "damage"):
        path.write_bytes(with_one_byte_changed(rng, whole))
        try:
            loaded = qk.load(path)
        except ValueError:
            continue
        assert list(loaded.items()) == list(weights.items()), index


def test_every_byte_of_data_is_checked(path):
    qk.save(path, {name: w for name, w in packed_kinds().items() if name.startswith("uint")})
    table, data = split_file(path)
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1
        join_file(path, table, damaged)
        with pytest.raises(ValueError, match="checksum"):
            qk.load(path)


def test_a_changed_byte_in_version_1_is_refused_or_leaves_usable_weights(path):
    whole = (DATA / "version1.safetensors").read_bytes()
    for _, rng in cases(1500, "damage"):
        path.write_bytes(with_one_byte_changed(rng, whole))
        try:
            weights = qk.load(path)
        except ValueError:
            continue
        assert all((np.ones(w.shape[-2]) @ w).shape == w.shape[-1:] for w in weights.values())


def test_pickles_carry_the_checksum():
    w = qk.quantize_weights(np.eye(64), bits=4)
    rebuild, (version, header, arrays) = copyreg.dispatch_table[qk.PackedWeights](w)
    assert f"{rebuild.__module__}.{rebuild.__name__}" == "qkernels.formats._record.from_record"
    assert rebuild(version, header, arrays) == w
    for damaged in (
        (1, header, arrays),
        (version, header | {"group_size": 33}, arrays),
        (version, {key: value for key, value in header.items() if key != "checksum"}, arrays),
        *((version, header, arrays | {part: np.zeros_like(array)}) for part, array in arrays.items()),
    ):
        with pytest.raises(ValueError, match="checksum"):
            rebuild(*damaged)


@pytest.mark.parametrize("version", [1, 2])
def test_pickles_with_junk(version):
    weights = list(open_fixtures("version1")[1].values())
    for _, rng in cases(2000, "pickles"):
        original = pick(rng, weights)
        rebuild, (_, header, arrays) = copyreg.dispatch_table[qk.PackedWeights](original)
        if version == 1:
            del header["checksum"]
        state = {"version": version, "header": header, "arrays": arrays}
        part = pick(rng, [state, header, header, arrays, arrays])
        part[pick(rng, list(part))] = junk(rng)
        try:
            w = rebuild(*state.values())
        except ValueError:
            continue
        assert (np.ones(w.shape[-2]) @ w).shape == w.shape[-1:]
        assert version == 1 or w == original


def extra_memory(function):
    """The most bytes that a call holds, beyond those of its result."""
    tracemalloc.start()
    try:
        result = function()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    del result
    return peak - kept


def large_weights(shape, bits, group_size=None, scale_type=np.float32, has_offset=False, is_scattered=False):
    rng = np.random.default_rng(0)
    *batch, k, n = shape
    parameter_shape = (*batch, k // (group_size or k), n)
    return qk.pack_weights(
        rng.integers(-8, 8, shape, np.int8),
        rng.random(parameter_shape).astype(scale_type),
        rng.integers(-8, 8, parameter_shape, np.int8),
        bits=bits,
        group_size=group_size,
        offset=rng.random(parameter_shape) if has_offset else None,
        group_index=rng.permutation(k) // group_size if is_scattered else None,
    )


LARGE_WEIGHTS = {
    "8 bits": {"shape": (1024, 1024), "bits": 8},
    "4 bits": {"shape": (1024, 1024), "bits": 4},
    "groups": {"shape": (1024, 1000), "bits": 4, "group_size": 32},
    "float16 scales": {"shape": (1024, 1024), "bits": 4, "group_size": 32, "scale_type": np.float16},
    "mostly parameters": {"shape": (1024, 1024), "bits": 4, "group_size": 2, "has_offset": True},
    "group_index": {"shape": (1024, 1024), "bits": 4, "group_size": 32, "is_scattered": True},
    "few columns": {"shape": (8192, 256), "bits": 4},
    "few rows": {"shape": (16, 65536), "bits": 4},
    "small matrices": {"shape": (1024, 32, 32), "bits": 4},
}


@pytest.mark.parametrize("kind", LARGE_WEIGHTS)
@pytest.mark.parametrize("count", [1, 4])
def test_extra_memory_is_at_most_about_one_entry(path, kind, count):
    w = large_weights(**LARGE_WEIGHTS[kind])
    weights = {str(i): w for i in range(count)}
    qk.save(path, {"w": qk.pack_weights([[1]])})  # the first call imports modules
    assert extra_memory(lambda: qk.save(path, weights)) < w.nbytes
    assert extra_memory(lambda: qk.load(path)) < 1.1 * w.nbytes
    assert qk.load(path) == weights
