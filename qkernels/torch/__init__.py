"""Quantized layers for PyTorch models. `import qkernels` alone never imports torch."""

from qkernels.torch._layers import Embedding, Linear
from qkernels.torch._quantize import quantize

__all__ = ["Embedding", "Linear", "quantize"]

for _public in (Embedding, Linear, quantize):
    _public.__module__ = __name__  # so that pickles do not name private modules
