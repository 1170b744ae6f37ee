// A code less its zero point has at most 8 significant bits, so it is exact in bfloat16.
#include "qkernels/simd/avx512.h"

#define REGISTERS 32
#define HAS_BF16

QK_INLINE vi32 bf16_zero(vi32 zero_point) {
  return MM2(shuffle_epi8, zero_point, each_16_bytes(0, 0x04040404, 0x08080808, 0x0c0c0c0c));
}

// 4-bit codes and zero points differ by -15 to 15, and the low five bits of that index a table.
QK_INLINE vi32 split_bf16(vi32 quad, int odd, vi32 zero, bool nibbles, vf32 *earlier) {
  if (nibbles) {
    const vu16 table = {0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120,
                        0x4130, 0x4140, 0x4150, 0x4160, 0x4170, 0xc180, 0xc170, 0xc160, 0xc150, 0xc140, 0xc130,
                        0xc120, 0xc110, 0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};
    return MM2(permutexvar_epi16, (vu16)((vu8)quad - (vu8)zero) >> 8 * odd, table);
  }
  const vf32 first = v_byte_as_float(quad, odd, earlier) - (vf32)zero,
             second = v_byte_as_float(quad, odd + 2, earlier) - (vf32)zero;
  const vi32 top_halves = each_16_bytes(0x0302, 0x0706, 0x0b0a, 0x0f0e);
  return (vi32)_mm512_mask_shuffle_epi8((native)second, 0x3333333333333333, (native)first, (native)top_halves);
}

QK_INLINE vf32 dot_bf16(vf32 sum, vi32 w, const int32_t *x) {
  return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)v_int(*x));
}

#include "tile.inc"

ENGINE(qk_avx512_bf16_pairs, BF16)
