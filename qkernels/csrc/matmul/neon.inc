// The products of 16-bit words on NEON.

#define REGISTERS 32
#define FUSES_MULTIPLY_ADD
#define HAS_WORDS
#define SPLITS_WORDS

// One k of four columns in each half, because NEON multiplies by an element but does not add neighbours.
QK_INLINE vi32 split_words(vi32 quad, int odd) {
  return NEON2(vqtbl1q_u8, uint8x16_t, quad, ((vu16){0, 4, 8, 12, 2, 6, 10, 14} + (uint16_t)(0xff00 + odd)));
}

QK_INLINE vi32 pair_words(vi32 a, vi32 b) { return NEON2(vuzp1q_s16, int16x8_t, a, b); }

QK_INLINE vi32 dot_words(vi32 sum, vi32 w, const int32_t *x) {
  const int16x4_t pair = (int16x4_t)load_four_bytes(x);
  return vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16((int16x8_t)w), pair, 0), (int16x8_t)w, pair, 1);
}

// For pairs that lie within their lanes. It takes twice as long as `dot_words`.
QK_INLINE vi32 multiply_words(vi32 sum, vi32 a, vi32 b) {
  const vi32 low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return sum + vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}
