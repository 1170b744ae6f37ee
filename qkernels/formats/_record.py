"""The header and arrays with which packed weights and filters are saved and pickled. docs/formats.md specifies them.

Pickles name `from_record` in this module, so it must stay here.
"""

import copyreg
from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

import numpy as np

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.formats._blocks import Produced, Source, Stored
from qkernels.formats._container import Entry, from_pickled, to_pickled
from qkernels.formats._safetensors import is_list_of_counts
from qkernels.ops._elementwise import binary
from qkernels.weights._assemble import assemble_weights
from qkernels.weights._bit_streams import pack_bits, unpack_bits
from qkernels.weights._code_types import CODE_TYPES, CodeType
from qkernels.weights._contents import Contents, column_blocks
from qkernels.weights._fields import Factored, FactorKind
from qkernels.weights._filters import PackedFilters, pack_filters
from qkernels.weights._pack_weights import MOST_AXES, check_group_size
from qkernels.weights._weights import PackedWeights

type Packed = PackedWeights | PackedFilters

_FACTOR_KINDS: tuple[FactorKind, ...] = get_args(FactorKind.__value__)
_FACTOR_ARRAYS = {f"{name}_{kind}": (name, kind) for name in ("scale", "offset") for kind in _FACTOR_KINDS}

# For each format version, the arrays that weights may have.
_FIRST_ARRAYS = {"codes", "scale", "zero_point", "offset", "group_index"}
_ARRAYS = {1: _FIRST_ARRAYS, 2: {*_FIRST_ARRAYS, "codebook", *_FACTOR_ARRAYS}}


def _codes_shape(shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    *batch, k, n = shape
    return (*batch, n, -(-k * bits // 8))


def _code_blocks(contents: Contents) -> Iterator[Array]:
    bits = contents.code_type.bits
    for start, stop in column_blocks(contents.shape):
        codes = contents.sheets.read_codes(start, stop)
        yield pack_bits(codes, bits) if bits < 8 else codes.view(np.uint8)


def _read_codes(stored: Stored, k: int, code_type: CodeType, start: int, stop: int) -> Array:
    column_bytes = stored.shape[-1]
    data = stored.read(start * column_bytes, stop * column_bytes).reshape(-1, column_bytes)
    if code_type.bits >= 8:
        return np.ascontiguousarray(data).view(f"u{code_type.bits // 8}")
    codes = unpack_bits(data, code_type.bits, k)
    if sign_bit := code_type.bias:
        binary("xor", codes, sign_bit, post_ops=[("sub", sign_bit)], out=codes.view(np.int8))
    return codes


def _field(contents: Contents, name: str) -> Source:
    dtype = contents.field(name, slice(0)).dtype
    return Produced(dtype, contents.field_shapes[name], lambda: [contents.field(name)])


def _real_arrays(contents: Contents, name: str) -> dict[str, Source]:
    arrays = {name: _field(contents, name)} if name in contents.field_shapes else {}
    if kind := contents.field_kinds.get(f"{name}_factors"):
        arrays[f"{name}_{kind}"] = _field(contents, f"{name}_factors")
    return arrays


def _weights_entry(w: PackedWeights) -> Entry[Source]:
    """Nothing is unpacked until the entry's arrays are asked for their blocks."""
    contents = w._contents
    codes = Produced(np.dtype(np.uint8), _codes_shape(w.shape, w.bits), partial(_code_blocks, contents))
    zeros_shape = contents.field_shapes.get("zero_point", ())
    zeros = Produced(contents.code_type.integer_dtype, zeros_shape, lambda: [contents.zero_point()])
    arrays = {
        "codes": codes,
        **_real_arrays(contents, "scale"),
        "zero_point": zeros,
        **_real_arrays(contents, "offset"),
    }
    if contents.sheets.order is not None:
        arrays["group_index"] = Produced(
            np.dtype(np.int32), w.shape[-2:-1], lambda: [np.asarray(contents.group_index())]
        )
    if contents.codebook is not None:
        arrays["codebook"] = Stored.of(contents.codebook)
    return Entry({"shape": list(w.shape), "type": contents.code_type.name, "group_size": w.group_size}, arrays)


def to_entry(w: Packed) -> Entry[Source]:
    if isinstance(w, PackedWeights):
        return _weights_entry(w)
    parts = w.unpack()
    header = {"type": "filters", "groups": parts.pop("groups")}
    return Entry(header, {name: Stored.of(array) for name, array in parts.items() if array is not None})


def _describes_filters(entry: Entry[Stored]) -> bool:
    has_arrays = set(entry.arrays) - {"scale"} == {"codes", "zero_point"}
    return set(entry.header) == {"type", "groups"} and entry.header["type"] == "filters" and has_arrays


def _describes_weights(version: int, entry: Entry[Stored]) -> bool:
    header = entry.header
    if set(header) != {"shape", "type", "group_size"}:
        return False
    has_shape = is_list_of_counts(header["shape"]) and 2 <= len(header["shape"]) <= MOST_AXES
    has_type = isinstance(header["type"], str) and header["type"] in CODE_TYPES
    has_arrays = "codes" in entry.arrays and set(entry.arrays) <= _ARRAYS[version]
    return has_shape and has_type and has_arrays


def _read_parameters(entry: Entry[Stored]) -> dict[str, Any]:
    parameters: dict[str, Any] = {name: array.whole() for name, array in entry.arrays.items() if name != "codes"}
    for factors, (name, kind) in _FACTOR_ARRAYS.items():
        if factors in parameters:
            parameters[name] = Factored(parameters.get(name, 1.0), parameters.pop(factors), kind)
    return parameters


def _read_weights(entry: Entry[Stored]) -> PackedWeights:
    shape = tuple(entry.header["shape"])
    code_type = CODE_TYPES[entry.header["type"]]
    codes = entry.arrays["codes"]
    wanted = _codes_shape(shape, code_type.bits)
    if codes.dtype != np.uint8 or codes.shape != wanted:
        raise ValueError(f"codes has shape {codes.shape} and dtype {codes.dtype}; it must be {wanted} and uint8")
    read_codes = partial(_read_codes, codes, shape[-2], code_type)
    group_size = check_group_size(entry.header["group_size"])
    return assemble_weights(
        shape, read_codes, code_type=code_type.name, group_size=group_size, **_read_parameters(entry)
    )


def from_entry(version: int, entry: Entry[Stored]) -> Packed:
    try:
        if _describes_weights(version, entry):
            return _read_weights(entry)
        if _describes_filters(entry):
            return pack_filters(entry.arrays["codes"].whole(), **_read_parameters(entry), groups=entry.header["groups"])
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    raise ValueError(f"the header {entry.header!r:.200} with {list(entry.arrays)} does not describe packed weights")


@composite
def from_record(version: Any, header: Any, arrays: Any) -> Packed:
    return from_entry(version, from_pickled(version, header, arrays))


@composite
def to_record(w: Packed) -> tuple[int, dict[str, Any], dict[str, Array]]:
    """The arguments that a pickle gives to `from_record`."""
    return to_pickled(to_entry(w))


def _reduce(w: Packed) -> tuple[Any, ...]:
    return from_record, to_record(w)


copyreg.pickle(PackedWeights, _reduce)
copyreg.pickle(PackedFilters, _reduce)
