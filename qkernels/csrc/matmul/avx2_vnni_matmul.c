#include "qkernels/simd/avx2.h"

#define VNNI(op) _mm256_##op##_avx_epi32
#include "x86.inc"
#include "kernel.inc"

ENGINE(qk_avx2_vnni_words, WORDS)
ENGINE(qk_avx2_vnni_bytes, BYTES)
