#include "qkernels/simd/neon.h"
#include "neon.inc"
#include "kernel.inc"

ENGINE(qk_neon_floats, FLOATS)
ENGINE(qk_neon_words, WORDS)
