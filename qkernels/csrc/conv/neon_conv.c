#include "qkernels/simd/neon.h"
#include "../matmul/neon.inc"
#include "kernel.inc"

CONV_ENGINE(qk_neon_conv_floats, FLOATS)
CONV_ENGINE(qk_neon_conv_words, WORDS)
