"""The logical form in which weights are saved and pickled. docs/formats.md specifies it.

Pickles name `from_record` in this module, so it must stay here.
"""

from typing import Any

import numpy as np

from qkernels._elementwise import binary
from qkernels._pack_weights import pack_weights, smallest_exact
from qkernels._packing import Array
from qkernels._runtime import composite
from qkernels._weights import PackedWeights
from qkernels.formats._bits import checked, unpack_last_axis

VERSION = 1
ARRAYS = ("codes", "scale", "zero_point", "offset", "group_index")
_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4}


def check_version(version: Any) -> None:
    if type(version) is not int or version != VERSION:
        raise ValueError(f"the format version is {version!r}, but this qkernels reads version {VERSION}; upgrade it")


def _pair_up(codes: Array) -> Array:
    """From 4-bit codes to bytes, along the last axis."""
    k, bits = codes.shape[-1], codes.view(np.uint8)
    pairs: Array = binary("and", bits[..., ::2], 15, out=np.empty((*codes.shape[:-1], -(-k // 2)), np.uint8))
    binary("and", bits[..., 1::2], 15, post_ops=[("shl", 4), ("or", pairs[..., : k // 2])], out=pairs[..., : k // 2])
    return pairs


@composite
def to_record(w: PackedWeights) -> tuple[int, dict[str, Any], dict[str, Array]]:
    parts = w.unpack()
    columns = parts["codes"].swapaxes(-1, -2)
    parts["codes"] = _pair_up(columns) if w.bits == 4 else columns.view(np.uint8)
    if parts["scale"] is not None:
        parts["scale"] = smallest_exact(parts["scale"])
    header = {"shape": list(w.shape), "type": w._code_type, "group_size": w.group_size}
    arrays = {name: np.asarray(parts[name], order="C") for name in ARRAYS if parts.get(name) is not None}
    return VERSION, header | {"arrays": list(arrays)}, arrays


def _is_header(header: Any) -> bool:
    if not isinstance(header, dict) or set(header) != {"shape", "type", "group_size", "arrays"}:
        return False
    shape, names = header["shape"], header["arrays"]
    has_shape = (
        isinstance(shape, list) and len(shape) >= 2 and all(type(length) is int and length >= 0 for length in shape)
    )
    has_names = (
        isinstance(names, list) and all(isinstance(name, str) and name in ARRAYS for name in names) and "codes" in names
    )
    return has_shape and has_names and isinstance(header["type"], str) and header["type"] in _BITS


@composite
def from_record(version: Any, header: Any, arrays: Any) -> PackedWeights:
    check_version(version)
    if not _is_header(header):
        raise ValueError(f"the header {header!r:.200} does not describe packed weights")
    if not isinstance(arrays, dict) or set(arrays) != set(header["arrays"]):
        raise ValueError(f"the arrays are not those that the header lists, {header['arrays']}")
    (*batch, k, n), bits = header["shape"], _BITS[header["type"]]
    try:
        codes = unpack_last_axis(checked(arrays["codes"], "codes", ("uint8",), (*batch, n, -(-k * bits // 8))), bits)[
            ..., :k
        ]
        if header["type"] == "int4":
            binary("xor", codes, 8, post_ops=[("sub", 8)], out=codes.view(np.int8))
        codes = codes if header["type"].startswith("u") else codes.view(np.int8)
        return pack_weights(**arrays | {"codes": codes.swapaxes(-1, -2)}, bits=bits, group_size=header["group_size"])
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
