#include "qkernels/simd/scalar.h"
#include "scalar.inc"
#include "kernel.inc"

ENGINE(qk_scalar_floats, FLOATS)
ENGINE(qk_scalar_words, WORDS)
