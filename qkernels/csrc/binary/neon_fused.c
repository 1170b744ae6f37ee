#include "qkernels/simd/neon.h"

#define LOOPS qk_neon_loops
#include "fused.inc"
