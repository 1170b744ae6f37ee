"""The header and arrays with which PackedWeights are saved and pickled. docs/formats.md specifies them.

Pickles name `from_record` in this module, so it must stay here.
"""

import copyreg
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from qkernels.core._runtime import composite
from qkernels.formats._bits import unpack_last_axis
from qkernels.formats._blocks import Produced, Source, Stored
from qkernels.formats._container import Entry, from_pickled, to_pickled
from qkernels.formats._safetensors import is_list_of_counts
from qkernels.ops._elementwise import binary
from qkernels.weights import _packing as packing
from qkernels.weights._pack_weights import MOST_AXES, assemble_weights, check_bits_and_groups
from qkernels.weights._packing import Array
from qkernels.weights._weights import PackedWeights, Parameter

# For each format version, the arrays that weights may have.
_FIRST_ARRAYS = {"codes", "scale", "zero_point", "offset", "group_index"}
_ARRAYS = {1: _FIRST_ARRAYS, 2: _FIRST_ARRAYS}
_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4}


def _codes_shape(shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    *batch, k, n = shape
    return (*batch, n, -(-k * bits // 8))


def _encode_codes(codes: Array, bits: int) -> Array:
    """From codes to bytes, along the last axis."""
    unsigned = codes.view(np.uint8)
    if bits == 8:
        return unsigned
    earlier = unsigned[..., ::2]
    later = unsigned[..., 1::2]
    pairs = np.empty(earlier.shape, np.uint8)
    binary("and", earlier, 15, out=pairs)
    whole_pairs = pairs[..., : later.shape[-1]]
    binary("and", later, 15, post_ops=[("shl", 4), ("or", whole_pairs)], out=whole_pairs)
    return pairs


def _decode_codes(data: Array, k: int, bits: int, signed: bool) -> Array:
    """The reverse of `_encode_codes`."""
    codes = unpack_last_axis(data, bits)[..., :k]
    if not signed:
        return codes
    if bits < 8:
        sign_bit = 1 << bits - 1
        binary("xor", codes, sign_bit, post_ops=[("sub", sign_bit)], out=codes.view(np.int8))
    return codes.view(np.int8)


def _code_blocks(w: PackedWeights) -> Iterator[Array]:
    for codes in w._column_blocks():
        yield _encode_codes(codes, w.bits)


def _real_parameter(parameter: Parameter) -> Produced:
    return Produced(parameter.packed.dtype, parameter.shape, parameter.blocks)


def _zero_points(w: PackedWeights) -> Source:
    if w._zero is None:
        return Stored.of(w._zero_point(0))
    stored = w._zero
    return Produced(w._zero_point(0).dtype, stored.shape, lambda: map(w._zero_point, stored.blocks()))


def to_entry(w: PackedWeights) -> Entry[Source]:
    """Nothing is unpacked until the entry's arrays are asked for their blocks."""
    arrays: dict[str, Source] = {}
    arrays["codes"] = Produced(np.dtype(np.uint8), _codes_shape(w.shape, w.bits), partial(_code_blocks, w))
    if w._scale is not None:
        arrays["scale"] = _real_parameter(w._scale)
    arrays["zero_point"] = _zero_points(w)
    if w._offset is not None:
        arrays["offset"] = _real_parameter(w._offset)
    if w._order is not None:
        arrays["group_index"] = Produced(np.dtype(np.int32), w._order.shape, lambda: [w._group_index()])
    return Entry({"shape": list(w.shape), "type": w._code_type, "group_size": w.group_size}, arrays)


def _describes_weights(version: int, entry: Entry[Stored]) -> bool:
    header = entry.header
    if set(header) != {"shape", "type", "group_size"}:
        return False
    has_shape = is_list_of_counts(header["shape"]) and 2 <= len(header["shape"]) <= MOST_AXES
    has_type = isinstance(header["type"], str) and header["type"] in _BITS
    has_arrays = "codes" in entry.arrays and set(entry.arrays) <= _ARRAYS[version]
    return has_shape and has_type and has_arrays


def _pack_stored_codes(
    stored: Stored, shape: tuple[int, ...], bits: int, signed: bool, lanes: Array, order: Array | None
) -> None:
    k = shape[-2]
    column_bytes = stored.shape[-1]
    start = 0
    for block, matrices, columns in packing.column_blocks(lanes, shape):
        stop = start + matrices * columns * column_bytes
        data = stored.read(start, stop).reshape(matrices, columns, column_bytes)
        codes = _decode_codes(data, k, bits, signed)
        in_packed_order = codes if order is None else codes.take(order, -1)
        packing.write_codes(in_packed_order.swapaxes(-1, -2), block, bits)
        start = stop


def from_entry(version: int, entry: Entry[Stored]) -> PackedWeights:
    if not _describes_weights(version, entry):
        raise ValueError(f"the header {entry.header!r:.200} with {list(entry.arrays)} does not describe packed weights")
    shape = tuple(entry.header["shape"])
    bits = _BITS[entry.header["type"]]
    signed = not entry.header["type"].startswith("u")
    codes = entry.arrays["codes"]
    if codes.dtype != np.uint8 or codes.shape != _codes_shape(shape, bits):
        raise ValueError(
            f"codes has shape {codes.shape} and dtype {codes.dtype}; it must be {_codes_shape(shape, bits)} and uint8"
        )
    parameters = {name: array.whole() for name, array in entry.arrays.items() if name != "codes"}
    write_codes = partial(_pack_stored_codes, codes, shape, bits, signed)
    try:
        _, group_size = check_bits_and_groups(bits, entry.header["group_size"])
        return assemble_weights(shape, write_codes, bits=bits, signed=signed, group_size=group_size, **parameters)
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


@composite
def from_record(version: Any, header: Any, arrays: Any) -> PackedWeights:
    return from_entry(version, from_pickled(version, header, arrays))


@composite
def to_record(w: PackedWeights) -> tuple[int, dict[str, Any], dict[str, Array]]:
    """The arguments that a pickle gives to `from_record`."""
    return to_pickled(to_entry(w))


copyreg.pickle(PackedWeights, lambda w: (from_record, to_record(w)))
