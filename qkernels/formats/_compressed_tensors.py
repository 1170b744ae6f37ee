"""The layers of compressed-tensors checkpoints."""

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
from qkernels.weights._fields import Factored
from qkernels.weights._pack_weights import pack_weights
from qkernels.weights._weights import PackedWeights

_FORMATS: tuple[str, ...] = ("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision", "float-quantized")
_FORMATS += ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")
_WORD_BITS = 32


def _fitting_scheme(schemes: list[Config], k: int, groups: int, words: int | None) -> Config:
    """A configuration assigns its schemes by the classes of modules, which no file records. The shapes tell as well."""

    def fits(scheme: Config) -> bool:
        size = scheme.get("group_size") or (scheme.get("block_structure") or [k])[-1]
        has_groups = groups == (1 if size == -1 else math.ceil(k / positive(size, "group_size")))
        return has_groups and words in (None, math.ceil(k * positive(scheme.get("num_bits"), "num_bits") / _WORD_BITS))

    fitting = [scheme for scheme in schemes if fits(scheme)]
    forms = {(words and scheme["num_bits"], groups > 1 and scheme.get("group_size")) for scheme in fitting}
    if len(forms) != 1:
        raise ValueError(f"{len(forms)} of the config_groups fit the shapes of its tensors; just one must")
    return fitting[0]


def _group_index(layer: Layer) -> Array | None:
    index = layer.take_if_there("weight_g_idx")
    return None if index is None or (index < 0).all() else index  # -1 stands for the usual order


def _read_float4(layer: Layer, scale: Array) -> PackedWeights:
    """NVFP4 has a global scale, which divides."""
    codes = float4_codes(layer.take("weight_packed", 2))
    by_group: Any = scale.T
    if (divisor := layer.take_if_there("weight_global_scale")) is not None:
        if divisor.size != 1 or not divisor.item():
            raise ValueError("its weight_global_scale must be one number other than 0")
        factor = np.float32(1 / divisor.item())
        is_e4m3 = scale.dtype.name == "float8_e4m3fn"
        by_group = Factored(factor, scale.T.view(np.uint8), "e4m3") if is_e4m3 else scale.T.astype(np.float32) * factor
    return pack_weights(codes, by_group, group_size=group_size_of(len(codes), scale.shape[-1], None))


def _read_layer(schemes: list[Config], layer: Layer) -> PackedWeights:
    scale = as_powers(np.atleast_2d(layer.take("weight_scale").T).T)
    zeros: Any = layer.take_if_there("weight_zero_point")
    shape = layer.take_if_there("weight_shape")
    if layer.has("weight_packed") and layer.dtype_of("weight_packed") == np.uint8:
        return _read_float4(layer, scale)
    if layer.has("weight_packed"):
        words = layer.take("weight_packed", 2)
        if words.dtype != np.int32 or shape is None or shape.shape != (2,) or shape[0] != len(words):
            raise ValueError("its weight_packed is not int32 with the rows of its weight_shape")
        n, k = (positive(length, "weight_shape") for length in shape.tolist())
        scheme = _fitting_scheme(schemes, k, scale.shape[-1], words.shape[1])
        bits = scheme["num_bits"]
        codes = unpack_rows(words, bits, k)
        middle = 1 << bits - 1  # has been added to codes and packed zero points
        if zeros is None or zeros.dtype != np.int32:
            zeros = middle + (np.zeros((1, 1), int) if zeros is None else zeros.astype(int))
        else:
            zeros = unpack_rows(zeros.T, bits, n).T
        bits = max(bits, 2)
    else:
        codes = layer.take("weight", 2)
        n, k = codes.shape
        if codes.dtype != np.int8 and not codes.dtype.name.startswith("float8_"):
            raise ValueError(f"its weight has dtype {codes.dtype}, and a weight_scale; it must be int8 or float8")
        scheme = _fitting_scheme(schemes, k, scale.shape[-1], None)
        bits = 8
    block_rows, block_size = scheme.get("block_structure") or (1, scheme.get("group_size"))
    return pack_weights(
        codes.T,
        spread_over_columns(scale, n, block_rows),
        0 if zeros is None else spread_over_columns(np.atleast_2d(zeros.T).T, n, block_rows),
        bits=bits,
        group_size=None if scale.shape[-1] == 1 else group_size_of(k, scale.shape[-1], block_size),
        group_index=_group_index(layer),
    )


def compressed_tensors(config: Config) -> Method:
    require(config, "format", *_FORMATS)
    require(config, "transform_config", None, {})  # those rotate a layer's inputs at run time
    require(config.get("sparsity_config") or {}, "format", "dense")
    groups = list(config.get("config_groups", {}).values())
    for group in groups:
        require(group, "format", None, *_FORMATS)
    schemes = [group["weights"] for group in groups if group.get("weights")]
    return Method({"weight_scale": "weight"}, partial(_read_layer, schemes))
