// The integer products of AVX2 and AVX-512. With VNNI, the including file has defined VNNI(op) as its spelling.

#define REGISTERS (VBYTES / 2)

#define FUSES_MULTIPLY_ADD

#define HAS_WORDS
QK_INLINE vi32 split_words(vi32 quad, int odd) { return (vi32)(odd ? (vu16)quad >> 8 : (vu16)quad & 0xff); }
QK_INLINE vi32 pair_words(vi32 a, vi32 b) { return (a & 0xffff) | (vi32)((vu32)b << 16); }

#define HAS_BYTES

#ifdef VNNI
QK_INLINE vi32 multiply_words(vi32 sum, vi32 a, vi32 b) {
  return (vi32)VNNI(dpwssd)((native)sum, (native)a, (native)b);
}
#define MULTIPLIES_BYTES QK_U8
QK_INLINE vi32 multiply_bytes(vi32 sum, vi32 unsigned_bytes, vi32 signed_bytes) {
  return (vi32)VNNI(dpbusd)((native)sum, (native)unsigned_bytes, (native)signed_bytes);
}
QK_INLINE vi32 dot_bytes(vi32 sum, vi32 quad, const int32_t *x) { return multiply_bytes(sum, quad, v_int(*x)); }
#else
QK_INLINE vi32 multiply_words(vi32 sum, vi32 a, vi32 b) { return sum + MM2(madd_epi16, a, b); }

// vpmaddubsw saturates on codes of 8 bits, so those go to the words engine.
#define BYTES_SUM_IN_WORDS
QK_INLINE vi32 dot_bytes_in_words(vi32 sum, vi32 quad, const int32_t *x) {
  return MM2(add_epi16, sum, MM2(maddubs_epi16, quad, v_int(*x)));
}
QK_INLINE vi32 widen_sum(vi32 sum) { return MM2(madd_epi16, sum, v_int(0x00010001)); }
QK_INLINE vi32 dot_bytes(vi32 sum, vi32 quad, const int32_t *x) {
  return sum + widen_sum(MM2(maddubs_epi16, quad, v_int(*x)));
}
#endif

QK_INLINE vi32 dot_words(vi32 sum, vi32 w, const int32_t *x) { return multiply_words(sum, w, v_int(*x)); }
