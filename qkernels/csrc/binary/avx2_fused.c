#include "qkernels/simd/avx2.h"

#define LOOPS qk_avx2_loops
#include "fused.inc"
