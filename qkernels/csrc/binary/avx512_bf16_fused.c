// The loops between bfloat16 arrays, with the CPU's own rounding.
#include "qkernels/simd/avx512.h"

#define LOOPS qk_avx512_bf16_loops
#define ONLY_BF16
#include "fused.inc"
