#include "qkernels/simd/avx512.h"

#define LOOPS qk_avx512_loops
#include "fused.inc"
