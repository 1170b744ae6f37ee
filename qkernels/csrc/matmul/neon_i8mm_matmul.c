#include "qkernels/simd/neon.h"

#define REGISTERS 32
#define HAS_BYTES
#define BYTES_IN_TWO_ROWS

QK_INLINE vi32 dot_bytes(vi32 sum, vi32 quad, const int32_t *x) {
  return vusdotq_lane_s32(sum, (uint8x16_t)quad, (int8x8_t)load_four_bytes(x), 0);
}

// usmmla multiplies an octet of two columns by one of two rows. So `left` sums columns 0 and 1 of both rows, and
// `right` columns 2 and 3, until they are split.
QK_INLINE void dot_two_rows(vi32 *left, vi32 *right, vi32 first_quad, vi32 second_quad, const int32_t *upper,
                            const int32_t *lower) {
  const int8x16_t x = (int8x16_t)vcombine_s32(vld1_s32(upper), vld1_s32(lower));
  *left = vusmmlaq_s32(*left, (uint8x16_t)v_zip_low(first_quad, second_quad, 4), x);
  *right = vusmmlaq_s32(*right, (uint8x16_t)v_zip_high(first_quad, second_quad, 4), x);
}

QK_INLINE void split_two_rows(vi32 *left, vi32 *right) {
  const vi32 upper = vuzp1q_s32(*left, *right), lower = vuzp2q_s32(*left, *right);
  *left = upper;
  *right = lower;
}

#include "kernel.inc"

ENGINE(qk_neon_i8mm_bytes, BYTES)
