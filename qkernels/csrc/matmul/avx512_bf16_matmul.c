// A code less its zero point has at most 8 significant bits, so it is exact in bfloat16.
#include "qkernels/simd/avx512.h"

#define REGISTERS 32
#define HAS_BF16

QK_INLINE vi32 split_bf16(vi32 quad, int odd, vi32 zero, vf32 *earlier) {
  const vf32 first = v_byte_as_float(quad, odd, earlier) - (vf32)zero,
             second = v_byte_as_float(quad, odd + 2, earlier) - (vf32)zero;
  const vi32 top_halves = each_16_bytes(0x0302, 0x0706, 0x0b0a, 0x0f0e);
  return (vi32)_mm512_mask_shuffle_epi8((native)second, 0x3333333333333333, (native)first, (native)top_halves);
}

QK_INLINE vi32 pair_bf16(vf32 a, vf32 b) {
  const vi32 halves = v_pack_bf16(a, b);
  return MM2(permutexvar_epi16, lane_numbers() * 0x10001 + (LANES << 16), halves);
}

QK_INLINE vf32 dot_bf16(vf32 sum, vi32 w, const int32_t *x) {
  return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)v_int(*x));
}

#include "kernel.inc"

ENGINE(qk_avx512_bf16_pairs, BF16)
