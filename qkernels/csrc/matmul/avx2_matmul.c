#include "qkernels/simd/avx2.h"
#include "x86.inc"
#include "kernel.inc"

ENGINE(qk_avx2_floats, FLOATS)
ENGINE(qk_avx2_words, WORDS)
ENGINE(qk_avx2_bytes, BYTES)
