// The qmul kernel in float lanes, which hold the differences and their products exactly.
#include "qkernels/simd/scalar.h"

// Flipping the top bit makes int8 into uint8, with a zero point 128 higher.
typedef struct {
  vi32 flip, zero_point;
} side;

QK_INLINE side prepare_side(bool is_signed, int zero_point) {
  return (side){v_int(is_signed ? (int32_t)0x80808080 : 0), v_int(zero_point + (is_signed ? 128 : 0))};
}

QK_INLINE void centre(vi32 bytes, const side *s, vf32 to[4], bool plain) {
  const vi32 zero = v_int(0), words[2] = {v_zip_low(bytes ^ s->flip, zero, 1), v_zip_high(bytes ^ s->flip, zero, 1)};
  QK_UNROLL for (int i = 0; i < 4; i++) to[i] =
      v_to_float((i % 2 ? v_zip_high(words[i / 2], zero, 2) : v_zip_low(words[i / 2], zero, 2)) - s->zero_point);
}

QK_INLINE void multiply_centred(vi32 a, vi32 b, const side *a_side, const side *b_side, vf32 to[4], bool plain) {
  vf32 other[4];
  centre(a, a_side, to, plain);
  centre(b, b_side, other, plain);
  QK_UNROLL for (int i = 0; i < 4; i++) to[i] *= other[i];
}

QK_INLINE vi32 pack_result(const vi32 v[4], const side *s, bool plain) {
  return v_pack_u8((vi32[]){v[0] + s->zero_point, v[1] + s->zero_point, v[2] + s->zero_point, v[3] + s->zero_point}) ^
         s->flip;
}

#define KERNELS qk_scalar_qmul
#include "kernel.inc"
