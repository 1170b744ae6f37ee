// The ops that AVX2 and AVX-512 spell alike. The including header defines MM, `native`, order_two and order_four.
#pragma once

#define MM2(op, a, b) (vi32) MM(op)((native)(a), (native)(b))

QK_INLINE void v_fence(void) { _mm_sfence(); }
QK_INLINE vi32 v_min(vi32 a, vi32 b) { return MM2(min_epi32, a, b); }
QK_INLINE vi32 v_max(vi32 a, vi32 b) { return MM2(max_epi32, a, b); }
QK_INLINE vi32 v_max_unsigned(vi32 a, vi32 b) { return MM2(max_epu32, a, b); }
QK_INLINE vi64 v_mul_even(vi32 a, vi32 b) { return (vi64)MM2(mul_epi32, a, b); }
QK_INLINE vf32 v_fma(vf32 a, vf32 b, vf32 c) { return MM(fmadd_ps)(a, b, c); }
QK_INLINE vf32 v_sqrt(vf32 v) { return MM(sqrt_ps)(v); }

// With a NaN, these instructions return their second operand.
QK_INLINE vf32 v_at_least(vf32 v, vf32 low) { return MM(max_ps)(low, v); }
QK_INLINE vf32 v_at_most(vf32 v, vf32 high) { return MM(min_ps)(high, v); }

#define ROUND_FAILS_TO_LOWEST
QK_INLINE vi32 v_round(vf32 v) { return (vi32)MM(cvtps_epi32)(v); }

QK_INLINE vi32 v_shuffle_bytes(vi32 table, vi32 index) { return MM2(shuffle_epi8, table, index); }

QK_INLINE vi32 v_zip_low(vi32 a, vi32 b, int size) {
  if (size == 1) return MM2(unpacklo_epi8, a, b);
  if (size == 2) return MM2(unpacklo_epi16, a, b);
  return size == 4 ? MM2(unpacklo_epi32, a, b) : MM2(unpacklo_epi64, a, b);
}
QK_INLINE vi32 v_zip_high(vi32 a, vi32 b, int size) {
  if (size == 1) return MM2(unpackhi_epi8, a, b);
  if (size == 2) return MM2(unpackhi_epi16, a, b);
  return size == 4 ? MM2(unpackhi_epi32, a, b) : MM2(unpackhi_epi64, a, b);
}

// Packs work within each 16 bytes; one permutation afterwards restores the order.
QK_INLINE vi32 v_pack_s16(vi32 a, vi32 b) { return order_two(MM2(packs_epi32, a, b)); }
QK_INLINE vi32 v_pack_u16(vi32 a, vi32 b) { return order_two(MM2(packus_epi32, a, b)); }
QK_INLINE vi32 v_pack_s8(const vi32 v[4]) {
  return order_four(MM2(packs_epi16, MM2(packs_epi32, v[0], v[1]), MM2(packs_epi32, v[2], v[3])));
}
QK_INLINE vi32 v_pack_u8(const vi32 v[4]) {
  return order_four(MM2(packus_epi16, MM2(packs_epi32, v[0], v[1]), MM2(packs_epi32, v[2], v[3])));
}

#define NARROW(name, suffix) \
  QK_INLINE vi32 v_add_##name(vi32 a, vi32 b) { return MM2(adds_##suffix, a, b); } \
  QK_INLINE vi32 v_sub_##name(vi32 a, vi32 b) { return MM2(subs_##suffix, a, b); } \
  QK_INLINE vi32 v_min_##name(vi32 a, vi32 b) { return MM2(min_##suffix, a, b); } \
  QK_INLINE vi32 v_max_##name(vi32 a, vi32 b) { return MM2(max_##suffix, a, b); }
NARROW(S8, epi8)
NARROW(U8, epu8)
NARROW(S16, epi16)
NARROW(U16, epu16)
#undef NARROW
