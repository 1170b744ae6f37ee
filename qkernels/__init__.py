"""Quantized operations on NumPy arrays, with exact results and no slow path."""

from qkernels._convert import dequantize, quantize, quantize_multiplier, reorder, requantize
from qkernels._elementwise import binary, select, unary
from qkernels._matmul import matmul
from qkernels._qmul import ele_qadd, ele_qmul, ele_qsub
from qkernels._qparams import choose_qparams
from qkernels._quantize_weights import quantize_weights
from qkernels._records import CpuInfo, TraceRecord
from qkernels._runtime import backends, cpuinfo, get_backend, get_num_threads, set_backend, set_num_threads, trace
from qkernels._weights import PackedWeights, pack_weights
