// The products of 16-bit words, in portable C or with SSE2.

#define REGISTERS 16
#define HAS_WORDS

QK_INLINE vi32 split_words(vi32 quad, int odd) { return (vi32)(odd ? (vu16)quad >> 8 : (vu16)quad & 0xff); }
QK_INLINE vi32 pair_words(vi32 a, vi32 b) { return (a & 0xffff) | (vi32)((vu32)b << 16); }

QK_INLINE vi32 low_words(vi32 pairs) { return (vi32)((vu32)pairs << 16) >> 16; }

QK_INLINE vi32 multiply_words(vi32 sum, vi32 a, vi32 b) {
  return sum +
         BASELINE((vi32)_mm_madd_epi16((__m128i)a, (__m128i)b), low_words(a) * low_words(b) + (a >> 16) * (b >> 16));
}

QK_INLINE vi32 dot_words(vi32 sum, vi32 w, const int32_t *x) { return multiply_words(sum, w, v_int(*x)); }
