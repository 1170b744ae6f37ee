#include "qkernels/simd/avx512.h"

#define FIND_FUSED qk_avx512_find_fused
#include "fused.inc"
