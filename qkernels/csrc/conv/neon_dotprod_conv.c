#include "qkernels/simd/neon.h"
#include "../matmul/neon.inc"

#define MULTIPLIES_BYTES QK_S8
QK_INLINE vi32 multiply_bytes(vi32 sum, vi32 x, vi32 w) { return vdotq_s32(sum, (int8x16_t)x, (int8x16_t)w); }

#include "kernel.inc"

CONV_ENGINE(qk_neon_dotprod_conv_bytes, BYTES)
