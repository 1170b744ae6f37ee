#include "qkernels/simd/avx2.h"
#include "../matmul/x86.inc"
#include "kernel.inc"

CONV_ENGINE(qk_avx2_conv_floats, FLOATS)
CONV_ENGINE(qk_avx2_conv_words, WORDS)
