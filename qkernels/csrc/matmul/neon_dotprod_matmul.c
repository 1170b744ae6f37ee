#include "qkernels/simd/neon.h"

#define REGISTERS 32
#define HAS_BYTES
#define SIGNED_BYTES  // sdot is signed on both sides

QK_INLINE vi32 dot_bytes(vi32 sum, vi32 quad, const int32_t *x) {
  return vdotq_lane_s32(sum, (int8x16_t)quad, (int8x8_t)load_four_bytes(x), 0);
}

#include "kernel.inc"

ENGINE(qk_neon_dotprod_bytes, BYTES)
