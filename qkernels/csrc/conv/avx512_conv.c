#include "qkernels/simd/avx512.h"
#include "../matmul/x86.inc"
#include "kernel.inc"

CONV_ENGINE(qk_avx512_conv_floats, FLOATS)
CONV_ENGINE(qk_avx512_conv_words, WORDS)
