#include "qkernels/simd/neon.h"

#define FIND_FUSED qk_neon_find_fused
#include "fused.inc"
