#include "qkernels/simd/avx512.h"

#define VNNI(op) _mm512_##op##_epi32
#include "../matmul/x86.inc"
#include "kernel.inc"

CONV_ENGINE(qk_avx512_vnni_conv_words, WORDS)
CONV_ENGINE(qk_avx512_vnni_conv_bytes, BYTES)
