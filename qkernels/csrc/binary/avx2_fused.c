#include "qkernels/simd/avx2.h"

#define FIND_FUSED qk_avx2_find_fused
#include "fused.inc"
