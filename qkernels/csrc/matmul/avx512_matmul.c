#include "qkernels/simd/avx512.h"
#include "x86.inc"
#include "kernel.inc"

ENGINE(qk_avx512_floats, FLOATS)
ENGINE(qk_avx512_words, WORDS)
ENGINE(qk_avx512_bytes, BYTES)
