#include "qkernels/simd/scalar.h"

#define REGISTERS 16
#define HAS_WORDS

QK_INLINE vi32 split_words(vi32 quad, int odd) { return (vi32)(odd ? (vu16)quad >> 8 : (vu16)quad & 0xff); }
QK_INLINE vi32 pair_words(vi32 a, vi32 b) { return (a & 0xffff) | (vi32)((vu32)b << 16); }

QK_INLINE vi32 dot_words(vi32 sum, vi32 w, const int32_t *x) {
  return sum + BASELINE((vi32)_mm_madd_epi16((__m128i)w, (__m128i)v_int(*x)),
                        ((vi32)((vu32)w << 16) >> 16) * (int16_t)*x + (w >> 16) * (*x >> 16));
}

#include "kernel.inc"

ENGINE(qk_scalar_floats, FLOATS)
ENGINE(qk_scalar_words, WORDS)
