// The parts of the qmul kernel that AVX2 and AVX-512 share. Bytes are split in place, with masks and shifts
// that any vector port runs: vector i holds byte i of each 32-bit lane. One shuffle after the packs undoes that.
#include "qkernels/qmul.h"

// On the 16-bit halves of each lane:
//   subtract_in_half(a, b, high)  a - b in one half, and 0 in the other
//   under_high_half(a, high, b)   one half of a, and above it the high half of b
//   join_low_halves(a, b)         the low half of a, and above it that of b
#if VBYTES == 64
QK_INLINE vi32 subtract_in_half(vi32 a, vi32 b, int high) {
  return (vi32)_mm512_maskz_sub_epi16(0x55555555u << high, (native)a, (native)b);
}
QK_INLINE vi32 under_high_half(vi32 a, int high, vi32 b) {
  if (!high) return (vi32)_mm512_mask_blend_epi16(0xaaaaaaaa, (native)a, (native)b);
  return (vi32)_mm512_mask_shuffle_epi8((native)b, 0x3333333333333333, (native)a,
                                        (native)each_16_bytes(0x0302, 0x0706, 0x0b0a, 0x0f0e));
}
QK_INLINE vi32 join_low_halves(vi32 a, vi32 b) {
  const vi32 low_to_high = each_16_bytes(0x01000000, 0x05040000, 0x09080000, 0x0d0c0000);
  return (vi32)_mm512_mask_shuffle_epi8((native)a, 0xcccccccccccccccc, (native)b, (native)low_to_high);
}
#else
QK_INLINE vi32 subtract_in_half(vi32 a, vi32 b, int high) { return MM2(sub_epi16, a, b) & (high ? ~0xffff : 0xffff); }
QK_INLINE vi32 under_high_half(vi32 a, int high, vi32 b) {
  return (vi32)_mm256_blend_epi16((native)((vu32)a >> 16 * high), (native)b, 0xaa);
}
QK_INLINE vi32 join_low_halves(vi32 a, vi32 b) { return under_high_half(a, 0, (vi32)((vu32)b << 16)); }
#endif

#if VBYTES == 64 && defined(__AVX512VNNI__)  // CFLAGS may enable it for the AVX2 file too
#define HAS_VNNI 1
QK_INLINE vi32 add_word_products(vi32 sum, vi32 a, vi32 b) {
  return (vi32)_mm512_dpwssd_epi32((native)sum, (native)a, (native)b);
}
#else
#define HAS_VNNI 0
QK_INLINE vi32 add_word_products(vi32 sum, vi32 a, vi32 b) { return sum + MM2(madd_epi16, a, b); }
#endif

#define TOP_BITS ((int32_t)0x80808080)

// Flipping the top bit makes int8 into uint8, with a zero point 128 higher.
typedef struct {
  vi32 flip;
  vi16 zero_point;
  vf32 biased_zero_point;
} side;

QK_INLINE side prepare_side(bool is_signed, int zero_point) {
  const int16_t flipped = (int16_t)(zero_point + (is_signed ? 128 : 0));
  return (side){v_int(is_signed ? TOP_BITS : 0), (vi16){0} + flipped, v_float(0x1p23f + flipped)};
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

QK_INLINE vi32 undo_order(vi32 bytes) {
  const vi32 lane = lane_numbers();
  return transpose_bytes(v_permute(bytes, lane % 4 * (LANES / 4) + lane / 4));
}

QK_INLINE vi32 restore_order(vi32 packed, bool undone) { return undone ? order_four(packed) : transpose_bytes(packed); }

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

// The words include the zero point.
QK_INLINE vi32 pack_words(vi32 low, vi32 high, const side *s, bool plain) {
  return plain ? MM2(packs_epi16, low, high) : MM2(packus_epi16, low, high) ^ s->flip;
}

QK_INLINE vi32 pack_result(const vi32 v[4], const side *s, bool plain) {
  vi32 low = MM2(packs_epi32, v[0], v[1]), high = MM2(packs_epi32, v[2], v[3]);
  if (!plain) low = v_add_S16(low, (vi32)s->zero_point), high = v_add_S16(high, (vi32)s->zero_point);
  return pack_words(low, high, s, plain);
}

#include "shortcuts.inc"
