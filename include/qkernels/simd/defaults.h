// Ops built from the rest of the vocabulary. A vocabulary that can do better defines OWN_<OP> and its own.
#pragma once

#ifdef OWN_SHORT_COPIES
enum { MASKS_LOADS = true };
#else
enum { MASKS_LOADS = false };

// Copies up to VBYTES bytes, touching no others, as two pieces that may overlap.
QK_INLINE void v_copy_short(void *to, const void *from, ptrdiff_t bytes) {
  QK_UNROLL for (int piece = VBYTES / 2; piece; piece /= 2) {
    if (bytes < piece) continue;
    memcpy(to, from, piece);
    memcpy((char *)to + bytes - piece, (const char *)from + bytes - piece, piece);
    return;
  }
}

// The first `bytes` bytes, then zeros.
QK_INLINE vi32 v_load_short(const void *from, ptrdiff_t bytes) {
  vi32 v = {0};
  v_copy_short(&v, from, bytes);
  return v;
}

QK_INLINE void v_store_short(void *to, vi32 v, ptrdiff_t bytes) { v_copy_short(to, &v, bytes); }
#endif

QK_INLINE void v_copy(char *to, const char *from, ptrdiff_t bytes) {
  if (bytes < VBYTES) return v_copy_short(to, from, bytes);
  for (ptrdiff_t i = 0; i < bytes - VBYTES; i += VBYTES) v_store(to + i, v_load(from + i));
  v_store(to + bytes - VBYTES, v_load(from + bytes - VBYTES));
}

// Copies into whole vectors, the last filled up with zeros, and then whole vectors of zeros.
QK_INLINE void v_pad(vi32 *to, int vectors, const char *from, ptrdiff_t bytes) {
  QK_UNROLL_4 for (int i = 0; i < vectors; i++, bytes -= VBYTES) to[i] = bytes >= VBYTES ? v_load(from + i * VBYTES)
                                                                         : bytes > 0
                                                                             ? v_load_short(from + i * VBYTES, bytes)
                                                                             : v_int(0);
}

// Interleaves `count` vectors, a power of two, in elements of `size` bytes, as v_zip_low and v_zip_high do two.
QK_INLINE void v_interleave(int size, int count, vi32 *v) {
  vi32 zipped[16];
  QK_UNROLL for (int round = 1; round < count; round *= 2) {
    QK_UNROLL for (int i = 0; i < count / 2; i++) {
      zipped[2 * i] = size == 16 ? v_zip_pieces(v[i], v[i + count / 2], 0) : v_zip_low(v[i], v[i + count / 2], size);
      zipped[2 * i + 1] =
          size == 16 ? v_zip_pieces(v[i], v[i + count / 2], 1) : v_zip_high(v[i], v[i + count / 2], size);
    }
    QK_UNROLL for (int i = 0; i < count; i++) v[i] = zipped[i];
  }
}

// Transposes the square that each 16 bytes of 16 / size vectors form.
QK_INLINE void v_transpose_squares(int size, vi32 *v) { v_interleave(size, 16 / size, v); }

QK_INLINE vf32 v_select_f(vi32 mask, vf32 yes, vf32 no) { return (vf32)v_select(mask, (vi32)yes, (vi32)no); }
QK_INLINE vi32 v_clamp(vi32 v, int32_t low, int32_t high) { return v_min(v_max(v, v_int(low)), v_int(high)); }

#ifndef OWN_FLOAT_EXTREMES
// NaN on either side gives NaN.
QK_INLINE vf32 v_min_f(vf32 a, vf32 b) { return (vf32)((vi32)v_at_most(a, b) | (b != b)); }
QK_INLINE vf32 v_max_f(vf32 a, vf32 b) { return (vf32)((vi32)v_at_least(a, b) | (b != b)); }
#endif

#ifndef OWN_ROUND_SMALL
// Rounds NaN to 0, and may stop at +-2^22. That saturates any 16-bit type, also after v_add_small of a zero point.
QK_INLINE vi32 v_round_small(vf32 v) {
  return v_round(v_at_most(v_at_least(v, v_float(-0x1p22f)), v_float(0x1p22f))) & (v == v);
}
#endif

#ifndef OWN_FLOOR
// From 2^23 on, every float is whole.
QK_INLINE vf32 v_floor(vf32 v) {
  const vf32 nearest = (vf32)((vi32)((v_abs(v) + 0x1p23f) - 0x1p23f) | ((vi32)v & INT32_MIN));
  return v_select_f(v_abs(v) < 0x1p23f, v_select_f(nearest > v, nearest - 1, nearest), v);
}
#endif

#ifndef OWN_LOAD_AS_F16
// LANES signed bytes, each shifted left by 7 or 8, masked, and read as a float16.
QK_INLINE vf32 v_load_as_f16(const void *from, int shift, uint16_t mask) {
  const vi32 halves = v_pack_u16((vi32)((vu32)v_load_s8(from) << shift) & mask, v_int(0));
  return v_load_f16(&halves);
}
#endif

#ifndef OWN_SATURATION
QK_INLINE vi32 v_add_small(vi32 a, vi32 b) { return (vi32)((vu32)a + (vu32)b); }

QK_INLINE vi32 v_add_saturated(vi32 a, vi32 b) {
  const vi32 sum = (vi32)((vu32)a + (vu32)b);
  return v_select(((sum ^ a) & (sum ^ b)) >> 31, a >> 31 ^ INT32_MAX, sum);
}

QK_INLINE vi32 v_sub_saturated(vi32 a, vi32 b) {
  const vi32 difference = (vi32)((vu32)a - (vu32)b);
  return v_select(((a ^ b) & (a ^ difference)) >> 31, a >> 31 ^ INT32_MAX, difference);
}
#endif

#ifndef OWN_SCALE
// v * 2^n for v near 1 and a whole n within +-250, in two factors so that each is a normal float.
QK_INLINE vf32 v_scale(vf32 v, vf32 n) {
  const vu32 whole = (vu32)(n + ROUNDER), half = whole >> 1;
  return v * (vf32)((half + 127) << 23) * (vf32)((whole - half + 127) << 23);
}
#endif

#ifndef OWN_PACK_BF16
QK_INLINE vi32 round_to_bf16(vf32 v) {
  const vu32 bits = (vu32)v;
  return ((vi32)(bits + 0x7fff + (bits >> 16 & 1)) | (v != v)) >> 16;
}

QK_INLINE vi32 v_pack_bf16(vf32 a, vf32 b) { return v_pack_s16(round_to_bf16(a), round_to_bf16(b)); }
#endif

#ifndef OWN_TESTS
QK_INLINE bool v_all_differ(vi32 v, int32_t from) { return v_all(v != from); }

// Whether each lane has at least one of these bits.
QK_INLINE bool v_all_have(vi32 v, int32_t bits) { return v_all((v & bits) != 0); }
#endif

#ifndef OWN_PACK_TOP_HALVES
// As v_pack_s8 or v_pack_u8, from the top 16 bits of each lane.
QK_INLINE vi32 v_pack_top_halves(const vi32 v[4], bool is_signed) {
  const vi32 shifted[4] = {v[0] >> 16, v[1] >> 16, v[2] >> 16, v[3] >> 16};
  return is_signed ? v_pack_s8(shifted) : v_pack_u8(shifted);
}
#endif

#ifndef OWN_QUOTIENT
// Off by at most 2^-23 of the quotient, or by 2^-18; or else not finite.
QK_INLINE vf32 v_estimate_quotient(vf32 a, vf32 b) { return a / b; }
#endif

#ifndef OWN_LOAD_BF16
QK_INLINE vf32 v_load_bf16(const void *from) { return (vf32)((vu32)v_load_u16(from) << 16); }
#endif
