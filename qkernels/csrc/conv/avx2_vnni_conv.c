#include "qkernels/simd/avx2.h"

#define VNNI(op) _mm256_##op##_avx_epi32
#include "../matmul/x86.inc"
#include "kernel.inc"

CONV_ENGINE(qk_avx2_vnni_conv_words, WORDS)
CONV_ENGINE(qk_avx2_vnni_conv_bytes, BYTES)
