// The parts of the qmul kernel that AVX2 and AVX-512 share. Bytes are split in place, with masks and shifts
// that any vector port runs: vector i holds byte i of each 32-bit lane. One shuffle after the packs undoes that.

// Flipping the top bit makes int8 into uint8, with a zero point 128 higher.
typedef struct {
  vi32 flip;
  vi16 zero_point;
  vf32 biased_zero_point;
} side;

QK_INLINE side prepare_side(bool is_signed, int zero_point) {
  const int16_t flipped = (int16_t)(zero_point + (is_signed ? 128 : 0));
  return (side){v_int(is_signed ? (int32_t)0x80808080 : 0), (vi16){0} + flipped, v_float(0x1p23f + flipped)};
}

// Transposes each 16 bytes as a 4 x 4 matrix.
QK_INLINE vi32 transpose_bytes(vi32 v) {
  return MM2(shuffle_epi8, v, each_16_bytes(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703));
}
QK_INLINE vi32 in_order(vi32 bytes) { return transpose_bytes(unorder_four(bytes)); }

QK_INLINE void centre(vi32 bytes, const side *s, vf32 to[4], bool plain) {
  vf32 earlier = v_float(0x1p23f);
  QK_UNROLL for (int i = 0; i < 4; i++) to[i] = v_byte_as_float(bytes ^ s->flip, i, &earlier) - s->biased_zero_point;
}

QK_INLINE vi32 centre_words(vi32 bytes, const side *s, int odd, bool plain) {
  if (plain) return odd ? (vi32)((vi16)bytes >> 8) : MM2(maddubs_epi16, v_int(0x00010001), bytes);
  const vu16 words = (vu16)(bytes ^ s->flip);
  return (vi32)((vi16)(odd ? words >> 8 : words & 0xff) - s->zero_point);
}

// The multiply-add of two words, with one of them cleared, is a widening multiplication.
QK_INLINE void multiply_centred(vi32 a, vi32 b, const side *a_side, const side *b_side, vf32 to[4], bool plain) {
  QK_UNROLL for (int odd = 0; odd < 2; odd++) {
    const vi32 x = centre_words(a, a_side, odd, plain), y = centre_words(b, b_side, odd, plain);
    const vi32 words = MM2(mullo_epi16, x, y);  // plain products fit
    to[odd] = v_to_float(plain ? MM2(madd_epi16, words, v_int(1)) : MM2(madd_epi16, x & 0xffff, y));
    to[odd + 2] = v_to_float(plain ? words >> 16 : MM2(madd_epi16, x & ~0xffff, y));
  }
}

QK_INLINE vi32 pack_result(const vi32 v[4], const side *s, bool plain, bool ordered) {
  vi32 low = MM2(packs_epi32, v[0], v[1]), high = MM2(packs_epi32, v[2], v[3]), bytes;
  if (plain)
    bytes = MM2(packs_epi16, low, high);
  else
    bytes = MM2(packus_epi16, v_add_S16(low, (vi32)s->zero_point), v_add_S16(high, (vi32)s->zero_point)) ^ s->flip;
  return ordered ? order_four(bytes) : transpose_bytes(bytes);
}
