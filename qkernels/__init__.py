"""Quantized operations on NumPy arrays, with exact results and no slow path."""

import contextlib as _contextlib

from qkernels._convert import dequantize, quantize, quantize_multiplier, reorder, requantize
from qkernels._elementwise import binary, select, unary
from qkernels._matmul import matmul
from qkernels._pack_weights import pack_weights
from qkernels._qmul import ele_qadd, ele_qmul, ele_qsub
from qkernels._qparams import choose_qparams
from qkernels._quantize_weights import quantize_weights
from qkernels._records import CpuInfo, TraceRecord
from qkernels._runtime import backends, cpuinfo, get_backend, get_num_threads, set_backend, set_num_threads, trace
from qkernels._weights import PackedWeights
from qkernels.formats._files import load, save
from qkernels.formats._gguf import from_gguf
from qkernels.formats._linear import from_awq, from_gptq, from_matmul_nbits
from qkernels.formats._torch import from_torch

with _contextlib.suppress(ImportError):
    from qkernels import _threadpoolctl  # noqa: F401

__version__ = "0.1.0"
__all__ = [
    "CpuInfo", "PackedWeights", "TraceRecord", "backends", "binary", "choose_qparams", "cpuinfo", "dequantize",
    "ele_qadd", "ele_qmul", "ele_qsub", "from_awq", "from_gguf", "from_gptq", "from_matmul_nbits", "from_torch",
    "get_backend", "get_num_threads", "load", "matmul", "pack_weights", "quantize", "quantize_multiplier",
    "quantize_weights", "reorder", "requantize", "save", "select", "set_backend", "set_num_threads", "trace", "unary",
]  # fmt: skip
