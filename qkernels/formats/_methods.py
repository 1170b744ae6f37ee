"""The layers of GPTQ, AWQ, bitsandbytes, FP8 and MXFP4 checkpoints."""

import json
import math
from functools import partial
from typing import Any

import numpy as np

from qkernels.core._interop import Array
from qkernels.formats._bits import unpack_rows
from qkernels.formats._layer import (
    Config,
    Layer,
    Method,
    as_powers,
    float4_codes,
    group_size_of,
    positive,
    require,
    spread_over_columns,
)
from qkernels.formats._linear import from_awq, from_gptq
from qkernels.weights._pack_weights import pack_weights
from qkernels.weights._weights import PackedWeights

_WORD_BITS = 32


def _read_gptq(config: Config, version: int, layer: Layer) -> PackedWeights:
    qweight, scales = layer.take("qweight", 2), layer.take("scales", 2)
    qzeros, g_idx = layer.take_if_there("qzeros"), layer.take_if_there("g_idx")
    bits = positive(config.get("bits"), "bits")
    if config.get("dynamic"):  # then each layer may have its own width, which only its shapes tell
        if g_idx is None:
            raise ValueError("its settings are 'dynamic', and it has no g_idx to tell its width")
        bits = positive(len(qweight) * _WORD_BITS // g_idx.size, "bits")
    group_size = group_size_of(len(qweight) * _WORD_BITS // bits, len(scales), config.get("group_size"))
    return from_gptq(qweight, qzeros, scales, g_idx, bits=bits, group_size=group_size, version=version)


def gptq(config: Config) -> Method:
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    version = 1 if require(config, key, "gptq", "gptq_v2") == "gptq" else 2
    require(config, "is_marlin_format", False)
    return Method({"qweight": "weight"}, partial(_read_gptq, config, version))


def _read_awq(config: Config, layer: Layer) -> PackedWeights:
    qweight, scales = layer.take("qweight", 2), layer.take("scales", 2)
    group_size = group_size_of(len(qweight), len(scales), config.get("group_size"))
    return from_awq(qweight, layer.take("qzeros"), scales, group_size=group_size)


def awq(config: Config) -> Method:
    require(config, "bits", 4)
    require(config, "version", "gemm")
    require(config, "format", "gemm")
    require(config, "zero_point", True)
    return Method({"qweight": "weight"}, partial(_read_awq, config))


def _block_scales(layer: Layer, state: Config) -> Array:
    """With double quantization they are bytes, which index a table of their own."""
    scales = layer.take("weight.absmax", 1)
    if not layer.has("weight.nested_absmax"):
        return scales
    table, outer = layer.take("weight.nested_quant_map", 1), layer.take("weight.nested_absmax", 1)
    blocks = np.arange(len(scales)) // positive(state.get("nested_blocksize"), "nested_blocksize")
    if scales.dtype != np.uint8 or len(table) != 256 or len(outer) != blocks[-1] + 1:
        raise ValueError("its nested scales do not fit its absmax")
    restored: Array = table[scales] * outer[blocks] + np.float32(state.get("nested_offset", math.nan))
    return restored


def _read_bitsandbytes(layer: Layer) -> PackedWeights:
    kind = "nf4" if layer.has("weight.quant_state.bitsandbytes__nf4") else "fp4"
    state = json.loads(layer.take(f"weight.quant_state.bitsandbytes__{kind}").tobytes())
    if not isinstance(state, dict) or not isinstance(shape := state.get("shape"), list) or len(shape) != 2:
        raise ValueError("its quant_state does not give the shape of a matrix")
    n, k = (positive(length, "a length") for length in shape)
    block = positive(state.get("blocksize"), "blocksize")
    packed = layer.take("weight").reshape(-1).view(np.uint8)
    scales = _block_scales(layer, state)
    if len(packed) != math.ceil(n * k / 2) or len(scales) != math.ceil(n * k / block):
        raise ValueError(f"it has {len(packed)} bytes and {len(scales)} scales, which do not fit its shape {shape}")
    earlier_code_low = packed << 4 | packed >> 4
    codes = unpack_rows(earlier_code_low[None], 4, n * k).reshape(n, k)
    # Blocks run on from one row into the next, so a group is what divides both.
    group_size = math.gcd(k, block)
    by_group = scales[np.arange(0, n * k, group_size) // block].reshape(n, -1)
    return pack_weights(codes.T, by_group.T, bits=4, group_size=group_size, codebook=layer.take("weight.quant_map", 1))


def bitsandbytes(config: Config) -> Method:
    require(config, "load_in_8bit", False)
    return Method({"weight.absmax": "weight"}, _read_bitsandbytes)


def _read_fp8(block: Any, layer: Layer) -> PackedWeights:
    stem = "weight" if layer.has("weight_scale_inv") or layer.has("weight_scale") else "proj"
    codes = layer.take(stem)
    if not codes.dtype.name.startswith("float8_") or codes.ndim < 2:
        raise ValueError(f"its weight has dtype {codes.dtype} and shape {codes.shape}; it must be a matrix of float8")
    scale = as_powers(layer.take(f"{stem}_scale_inv" if layer.has(f"{stem}_scale_inv") else f"{stem}_scale"))
    scale = scale.reshape(scale.shape + (1,) * (codes.ndim - scale.ndim))
    n, k = codes.shape[-2:]
    block_rows, block_columns = block or (None, None)
    groups = np.size(scale, -1)
    group_size = None if groups == 1 else group_size_of(k, groups, block_columns)
    return pack_weights(codes.mT, spread_over_columns(scale, n, block_rows), group_size=group_size)


def fp8(config: Config) -> Method:
    """Despite its name, `scale_inv` multiplies. The tensors of all experts together end in "proj"."""
    markers = {"weight_scale_inv": "weight", "weight_scale": "weight", "proj_scale_inv": "proj"}
    return Method(markers, partial(_read_fp8, config.get("weight_block_size")))


def _read_mxfp4(layer: Layer) -> PackedWeights:
    blocks, scales = layer.take("proj_blocks"), layer.take("proj_scales")
    if blocks.ndim < 3 or blocks.shape[:-1] != scales.shape:
        raise ValueError(f"its blocks have shape {blocks.shape}, which does not fit its scales, {scales.shape}")
    codes = float4_codes(blocks.reshape(*blocks.shape[:-2], -1))
    return pack_weights(codes, as_powers(scales).mT, group_size=2 * blocks.shape[-1])


def mxfp4(config: Config) -> Method:
    return Method({"proj_blocks": "proj"}, _read_mxfp4)
