"""pack_weights: the checks on codes that come as an array."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from qkernels.core._arrays import checked_index
from qkernels.core._interop import Array, distinct_values, to_array, to_codes
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.weights._assemble import assemble_weights, checked_codebook
from qkernels.weights._code_types import CODE_TYPES, CodeType, integer_type
from qkernels.weights._fields import Factored, converted, integer_zero_points, widen_part_bytes
from qkernels.weights._weights import PackedWeights

MOST_AXES = 32
INDEX_BITS = 4  # are enough for any codebook
_DEFAULT_BITS = 8


def check_group_size(group_size: Any) -> int | None:
    return None if group_size is None else checked_index(group_size, "group_size", 1, sys.maxsize)


def check_bits_and_groups(bits: Any, group_size: Any) -> tuple[int, int | None]:
    return checked_index(bits, "bits", 2, 8), check_group_size(group_size)


def _as_codes(given: Any, bits: Any, zero_point: Array) -> Array:
    """Python integers are unsigned if they or their zero point need that."""
    is_unsigned = distinct_values(zero_point).max(initial=0) > np.iinfo(np.int8).max
    if isinstance(given, list | tuple) and bits in range(2, 8):
        is_unsigned |= to_array(given, "codes").max(initial=0) >= 1 << bits - 1
    codes = widen_part_bytes(to_codes(given, "codes", ("uint8", "int8") if is_unsigned else ("int8", "uint8")))
    if not 2 <= codes.ndim <= MOST_AXES:
        raise ValueError(f"codes has shape {codes.shape}; it must be (..., K, N), with at most {MOST_AXES} axes")
    if codes.dtype.name.startswith("float6_"):  # E4M3 holds each of their values
        return reorder(codes, out_dtype="float8_e4m3fn")
    return codes if codes.dtype.isnative else converted(codes, codes.dtype.newbyteorder("="))


def _float_type(codes: Array, bits: Any) -> CodeType:
    name = codes.dtype.names[0] if codes.dtype.names else codes.dtype.name
    if name not in CODE_TYPES:
        raise TypeError(f"codes has dtype {codes.dtype}; it must be an integer of up to 8 bits, or a float of up to 16")
    code_type = CODE_TYPES[name]
    if bits not in (_DEFAULT_BITS, code_type.bits):
        raise ValueError(f"bits is {bits}, but codes of {name} have {code_type.bits}")
    return code_type


def _index_type(codes: Array, bits: int, codebook: Any) -> CodeType:
    entries = len(checked_codebook(codebook))
    code_type = integer_type(min(bits, INDEX_BITS), False)
    _, highest = code_type.check_range(codes, "codes")
    if highest >= entries:
        raise ValueError(f"codes holds {highest}, but the codebook has only {entries} values")
    return code_type


def _code_type(codes: Array, bits: Any, codebook: Any) -> CodeType:
    if codes.dtype not in (np.int8, np.uint8):
        return _float_type(codes, bits)
    bits, _ = check_bits_and_groups(bits, None)
    if codebook is not None:
        return _index_type(codes, bits, codebook)
    code_type = integer_type(bits, codes.dtype == np.int8)
    if bits < 8:
        code_type.check_range(codes, "codes")
    return code_type


def _smallest_form(values: Any, factored: Any) -> Any:
    """The factors, unless the values have been changed since `unpack` gave both."""
    return factored if isinstance(factored, Factored) and np.array_equal(factored.product(), values) else values


@composite
def pack_weights(
    codes: Any,
    scale: Any = None,
    zero_point: Any = 0,
    *,
    bits: int = 8,
    group_size: int | None = None,
    offset: Any = None,
    group_index: Any = None,
    codebook: Any = None,
    factored: Mapping[str, Any] | None = None,
) -> PackedWeights:
    """Pack `codes` of shape `(..., K, N)`, which stand for `(codes - zero_point) * scale + offset`.

    The codes are int8 or uint8 values that fit `bits`, from 2 to 8; or indices into a `codebook` of up to 16 floats;
    or floats of 4, 8 or 16 bits. Each parameter is a scalar, `(N,)`, or `(..., groups, N)` with a group per
    `group_size` rows. If the rows of a group are not adjacent, `group_index` gives each row's group. `factored` comes
    from `PackedWeights.unpack`, and lets scales on two levels keep their size.

    >>> qk.pack_weights(np.zeros((64, 32), np.int8), np.ones((2, 32)), bits=4, group_size=32)
    <PackedWeights int4[64, 32], group_size=32, scale[2, 32], 1152 bytes>
    """
    group_size = check_group_size(group_size)
    zeros = integer_zero_points(zero_point)
    codes = _as_codes(codes, bits, zeros)
    return assemble_weights(
        codes.shape,
        codes,
        code_type=_code_type(codes, bits, codebook).name,
        group_size=group_size,
        scale=_smallest_form(scale, factored and factored.get("scale")),
        zero_point=zeros,
        offset=_smallest_form(offset, factored and factored.get("offset")),
        codebook=codebook,
        group_index=group_index,
    )
