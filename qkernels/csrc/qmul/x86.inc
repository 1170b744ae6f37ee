// The parts of the qmul kernel that AVX2 and AVX-512 share. Bytes are split in place, with masks and shifts
// that any vector port runs: vector i holds byte i of each 32-bit lane. One shuffle after the packs undoes that.
// The including file has defined, on the 16-bit halves of each lane:
//   subtract_in_half(a, b, high)  a - b in one half, and 0 in the other
//   join_low_halves(a, b)         that of a, and above it that of b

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

#define REORDERS
QK_INLINE void load_like_centred(const char *floats, vi32 to[4]) {
  QK_UNROLL for (int i = 0; i < 4; i++) to[i] = v_load_apart(floats + 16 * i, 64);
  v_transpose_squares(4, to);
}

QK_INLINE void centre(vi32 bytes, const side *s, vf32 to[4], bool plain) {
  vf32 earlier = v_float(0x1p23f);
  QK_UNROLL for (int i = 0; i < 4; i++) to[i] = v_byte_as_float(bytes ^ s->flip, i, &earlier) - s->biased_zero_point;
}

QK_INLINE vi32 split_words(vi32 bytes, const side *s, int odd) {
  const vu16 words = (vu16)(bytes ^ s->flip);
  return (vi32)(odd ? words >> 8 : words & 0xff);
}

QK_INLINE vi32 centre_words(vi32 bytes, const side *s, int odd, bool plain) {
  if (plain) return odd ? (vi32)((vi16)bytes >> 8) : MM2(maddubs_epi16, v_int(0x00010001), bytes);
  return (vi32)((vi16)split_words(bytes, s, odd) - s->zero_point);
}

// The multiply-add of two words, with one of them cleared, is a widening multiplication.
QK_INLINE void multiply_centred(vi32 a, vi32 b, const side *a_side, const side *b_side, vf32 to[4], bool plain) {
  QK_UNROLL for (int odd = 0; odd < 2; odd++) {
    const vi32 y = centre_words(b, b_side, odd, plain), x = split_words(a, a_side, odd);
    const vi32 words = MM2(mullo_epi16, centre_words(a, a_side, odd, plain), y);  // plain products fit
    QK_UNROLL for (int high = 0; high < 2; high++) to[odd + 2 * high] =
        v_to_float(!plain ? MM2(madd_epi16, subtract_in_half(x, (vi32)a_side->zero_point, high), y)
                   : high ? words >> 16
                          : MM2(madd_epi16, words, v_int(1)));
  }
}

QK_INLINE vi32 pack_result(const vi32 v[4], const side *s, bool plain) {
  const vi32 low = MM2(packs_epi32, v[0], v[1]), high = MM2(packs_epi32, v[2], v[3]), zero_point = (vi32)s->zero_point;
  if (plain) return transpose_bytes(MM2(packs_epi16, low, high));
  return transpose_bytes(MM2(packus_epi16, v_add_S16(low, zero_point), v_add_S16(high, zero_point)) ^ s->flip);
}

#define ROUNDS_BY_FMA
QK_INLINE vi32 pack_low_halves(const vi32 v[4], const side *s, bool plain) {
  const vi32 even = join_low_halves(v[0], v[2]), odd = join_low_halves(v[1], v[3]);
  const vi32 bytes = plain ? MM2(packs_epi16, even, odd) : MM2(packus_epi16, even, odd) ^ s->flip;
  return MM2(shuffle_epi8, bytes, each_16_bytes(0x09010800, 0x0b030a02, 0x0d050c04, 0x0f070e06));
}
