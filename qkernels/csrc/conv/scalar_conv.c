#include "qkernels/simd/scalar.h"
#include "../matmul/scalar.inc"
#include "kernel.inc"

CONV_ENGINE(qk_scalar_conv_floats, FLOATS)
CONV_ENGINE(qk_scalar_conv_words, WORDS)
