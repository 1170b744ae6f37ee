"""Quantized operations on NumPy arrays, with exact results and no slow path."""

import contextlib as _contextlib

from qkernels.core._moved import give_public_homes as _give_public_homes
from qkernels.core._records import CpuInfo, TraceRecord
from qkernels.core._runtime import backends, cpuinfo, get_backend, get_num_threads, set_backend, set_num_threads, trace
from qkernels.formats._checkpoint import load_checkpoint
from qkernels.formats._files import load, save
from qkernels.formats._gguf import from_gguf
from qkernels.formats._linear import from_awq, from_gptq, from_matmul_nbits
from qkernels.formats._torch import from_torch
from qkernels.fusion._fuse import fuse
from qkernels.ops._attention import attention
from qkernels.ops._conv import conv
from qkernels.ops._convert import dequantize, fake_quantize, quantize, quantize_multiplier, reorder, requantize
from qkernels.ops._elementwise import binary, select, unary
from qkernels.ops._matmul import matmul
from qkernels.ops._pool import pool
from qkernels.ops._qmul import ele_qadd, ele_qmul, ele_qsub
from qkernels.ops._qparams import choose_qparams
from qkernels.ops._rows import layer_norm, reduce, rms_norm, rope, softmax
from qkernels.ops._top_k import matmul_top_k
from qkernels.weights._balance import balance_weights
from qkernels.weights._columns import concatenate
from qkernels.weights._filters import PackedFilters, pack_filters, quantize_filters
from qkernels.weights._pack_weights import pack_weights
from qkernels.weights._quantize_weights import quantize_weights
from qkernels.weights._weights import PackedWeights

with _contextlib.suppress(ImportError):
    from qkernels.core import _threadpoolctl  # noqa: F401

__version__ = "0.1.0"
__all__ = [
    "CpuInfo", "PackedFilters", "PackedWeights", "TraceRecord", "attention", "backends", "balance_weights", "binary",
    "choose_qparams", "concatenate", "conv", "cpuinfo", "dequantize", "ele_qadd", "ele_qmul", "ele_qsub",
    "fake_quantize", "from_awq", "from_gguf", "from_gptq", "from_matmul_nbits", "from_torch", "fuse", "get_backend",
    "get_num_threads", "layer_norm", "load", "load_checkpoint", "matmul", "matmul_top_k", "pack_filters",
    "pack_weights", "pool", "quantize", "quantize_filters", "quantize_multiplier", "quantize_weights", "reduce",
    "reorder", "requantize", "rms_norm", "rope", "save", "select", "set_backend", "set_num_threads", "softmax", "trace",
    "unary",
]  # fmt: skip

_give_public_homes({name: globals()[name] for name in __all__})
