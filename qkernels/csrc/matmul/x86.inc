// The integer products of AVX2 and AVX-512. With VNNI, the including file has defined VNNI(op) as its spelling.

#define REGISTERS (VBYTES / 2)

#define HAS_WORDS
QK_INLINE vi32 split_words(vi32 quad, int odd) { return (vi32)(odd ? (vu16)quad >> 8 : (vu16)quad & 0xff); }
QK_INLINE vi32 word_zero(vi32 zero_point) {
  return MM2(shuffle_epi8, zero_point, each_16_bytes(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c));
}

#define HAS_BYTES
enum { CODE_OFFSET = 0 };

#ifdef VNNI
QK_INLINE vi32 dot_words(vi32 sum, vi32 w, const int32_t *x) {
  return (vi32)VNNI(dpwssd)((native)sum, (native)w, (native)v_int(*x));
}
QK_INLINE vi32 dot_bytes(vi32 sum, vi32 quad, const int32_t *x) {
  return (vi32)VNNI(dpbusd)((native)sum, (native)quad, (native)v_int(*x));
}
#else
QK_INLINE vi32 dot_words(vi32 sum, vi32 w, const int32_t *x) { return sum + MM2(madd_epi16, w, v_int(*x)); }

// vpmaddubsw saturates on 8-bit codes, so those go to the words engine.
#define BYTES_SUM_IN_WORDS
QK_INLINE vi32 dot_bytes(vi32 sum, vi32 quad, const int32_t *x) {
  return MM2(add_epi16, sum, MM2(maddubs_epi16, quad, v_int(*x)));
}
QK_INLINE vi32 widen_sum(vi32 sum) { return MM2(madd_epi16, sum, v_int(0x00010001)); }
#endif
