#include "qkernels/simd/avx512.h"

#define VNNI(op) _mm512_##op##_epi32
#include "x86.inc"
#include "kernel.inc"

ENGINE(qk_avx512_vnni_words, WORDS)
ENGINE(qk_avx512_vnni_bytes, BYTES)
