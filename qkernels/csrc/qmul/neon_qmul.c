// Widen, multiply, scale, round to nearest and saturate, 16 elements at a time.
#include "qkernels/simd/neon.h"

// Flipping the top bit makes int8 into uint8, with a zero point 128 higher.
typedef struct {
  uint8x16_t flip, zero_point;
} side;

QK_INLINE side prepare_side(bool is_signed, int zero_point) {
  return (side){vdupq_n_u8(is_signed ? 128 : 0), vdupq_n_u8((uint8_t)(zero_point + (is_signed ? 128 : 0)))};
}

QK_INLINE int16x8_t centre_words(vi32 bytes, const side *s, int half, bool plain) {
  if (plain) return half ? vmovl_high_s8((int8x16_t)bytes) : vmovl_s8(vget_low_s8((int8x16_t)bytes));
  const uint8x16_t flipped = (uint8x16_t)bytes ^ s->flip;
  return (int16x8_t)(half ? vsubl_high_u8(flipped, s->zero_point)
                          : vsubl_u8(vget_low_u8(flipped), vget_low_u8(s->zero_point)));
}

QK_INLINE void words_to_floats(int16x8_t words, vf32 to[2]) {
  to[0] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(words)));
  to[1] = vcvtq_f32_s32(vmovl_high_s16(words));
}

QK_INLINE void centre(vi32 bytes, const side *s, vf32 to[4], bool plain) {
  QK_UNROLL for (int half = 0; half < 2; half++) words_to_floats(centre_words(bytes, s, half, plain), to + 2 * half);
}

QK_INLINE void multiply_centred(vi32 a, vi32 b, const side *a_side, const side *b_side, vf32 to[4], bool plain) {
  if (plain) {  // the products fit 16 bits
    words_to_floats(vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b)), to);
    words_to_floats(vmull_high_s8((int8x16_t)a, (int8x16_t)b), to + 2);
    return;
  }
  QK_UNROLL for (int half = 0; half < 2; half++) {
    const int16x8_t x = centre_words(a, a_side, half, false), y = centre_words(b, b_side, half, false);
    to[2 * half] = vcvtq_f32_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)));
    to[2 * half + 1] = vcvtq_f32_s32(vmull_high_s16(x, y));
  }
}

QK_INLINE vi32 pack_result(const vi32 v[4], const side *s, bool plain) {
  if (plain) return v_pack_s8(v);
  const vi32 zero_point = (vi32)vmovl_high_u8(s->zero_point);
  const int16x8_t low = (int16x8_t)v_add_S16(v_pack_s16(v[0], v[1]), zero_point);
  const int16x8_t high = (int16x8_t)v_add_S16(v_pack_s16(v[2], v[3]), zero_point);
  return (vi32)(vqmovun_high_s16(vqmovun_s16(low), high) ^ s->flip);
}

#define KERNELS qk_neon_qmul
#include "kernel.inc"
