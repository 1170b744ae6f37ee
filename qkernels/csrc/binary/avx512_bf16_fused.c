// The loops that store bfloat16, with the CPU's own rounding.
#include "qkernels/simd/avx512.h"

#define LOOPS qk_avx512_bf16_loops
#define ONLY_BF16
#include "fused.inc"
