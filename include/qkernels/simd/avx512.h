// The AVX-512 (F, BW, DQ, VL) vocabulary; scalar.h describes the ops.
#pragma once
#include <immintrin.h>
#define VBYTES 64
#include "qkernels/simd/types.h"

#define MM(op) _mm512_##op
typedef __m512i native;

QK_INLINE vi32 order_two(vi32 v) {
  return (vi32)_mm512_permutexvar_epi64((native)(vi64){0, 2, 4, 6, 1, 3, 5, 7}, (native)v);
}
QK_INLINE vi32 v_permute(vi32 v, vi32 from) { return (vi32)_mm512_permutexvar_epi32((native)from, (native)v); }
QK_INLINE vi32 order_four(vi32 v) { return v_permute(v, (vi32){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}); }
QK_INLINE vi32 each_16_bytes(int a, int b, int c, int d) { return (vi32)_mm512_set4_epi32(d, c, b, a); }
QK_INLINE __mmask16 not_nan(vf32 v) { return _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q); }

#include "qkernels/simd/x86.h"

QK_INLINE void v_stream(void *to, vi32 v) {
  _mm_stream_si128(to, _mm512_castsi512_si128((native)v));
  _mm_stream_si128((__m128i *)to + 1, _mm512_extracti32x4_epi32((native)v, 1));
  _mm_stream_si128((__m128i *)to + 2, _mm512_extracti32x4_epi32((native)v, 2));
  _mm_stream_si128((__m128i *)to + 3, _mm512_extracti32x4_epi32((native)v, 3));
}
QK_INLINE vi32 v_select(vi32 mask, vi32 yes, vi32 no) {
  return (vi32)_mm512_ternarylogic_epi32((native)mask, (native)yes, (native)no, 0xca);
}
QK_INLINE int32_t v_largest(vi32 v) { return _mm512_reduce_max_epi32((native)v); }
QK_INLINE int32_t v_sum(vi32 v) { return _mm512_reduce_add_epi32((native)v); }
QK_INLINE float v_sum_f(vf32 v) { return _mm512_reduce_add_ps(v); }

#define OWN_SHORT_COPIES
QK_INLINE __mmask64 first_bytes(ptrdiff_t bytes) { return bytes >= VBYTES ? ~0ull : (1ull << bytes) - 1; }
QK_INLINE vi32 v_load_short(const void *from, ptrdiff_t bytes) {
  return (vi32)_mm512_maskz_loadu_epi8(first_bytes(bytes), from);
}
QK_INLINE void v_store_short(void *to, vi32 v, ptrdiff_t bytes) {
  _mm512_mask_storeu_epi8(to, first_bytes(bytes), (native)v);
}
QK_INLINE void v_copy_short(void *to, const void *from, ptrdiff_t bytes) {
  v_store_short(to, v_load_short(from, bytes), bytes);
}

#define OWN_FLOAT_EXTREMES
QK_INLINE vf32 v_min_f(vf32 a, vf32 b) { return _mm512_mask_min_ps(a, not_nan(a), a, b); }
QK_INLINE vf32 v_max_f(vf32 a, vf32 b) { return _mm512_mask_max_ps(a, not_nan(a), a, b); }

#define OWN_ROUND_SMALL
// Control 2 takes the smaller magnitude, with the first operand's sign.
QK_INLINE vi32 v_round_small(vf32 v) { return v_round(_mm512_maskz_range_ps(not_nan(v), v, v_float(0x1p22f), 2)); }

QK_INLINE vi32 v_round_saturated(vf32 v) {
  const __mmask16 too_large = _mm512_cmp_ps_mask(v, v_float(0x1p31f), _CMP_GE_OQ);
  return (vi32)_mm512_mask_mov_epi32(_mm512_maskz_cvtps_epi32(not_nan(v), v), too_large, (native)v_int(INT32_MAX));
}

#define OWN_QUOTIENT
QK_INLINE vf32 v_estimate_quotient(vf32 a, vf32 b) {
  const vf32 reciprocal = _mm512_rcp14_ps(b), rough = a * reciprocal;
  return v_fma(rough, _mm512_fnmadd_ps(b, reciprocal, v_float(1)), rough);
}

#define OWN_FLOOR
QK_INLINE vf32 v_floor(vf32 v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }

#define OWN_LOAD_AS_F16
QK_INLINE vf32 v_load_as_f16(const void *from, int shift, uint16_t mask) {
  typedef VECTOR(uint16_t, LANES) halves;
  return _mm512_cvtph_ps((__m256i)((halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)) << shift & mask));
}

#define OWN_SCALE
QK_INLINE vf32 v_scale(vf32 v, vf32 n) { return _mm512_scalef_ps(v, n); }

#define OWN_TESTS
QK_INLINE bool v_all_differ(vi32 v, int32_t from) { return !_mm512_cmpeq_epi32_mask((native)v, (native)v_int(from)); }
QK_INLINE bool v_all_have(vi32 v, int32_t bits) { return !_mm512_testn_epi32_mask((native)v, (native)v_int(bits)); }

QK_INLINE vi32 v_zip_pieces(vi32 a, vi32 b, int half) {
  return (vi32)_mm512_permutex2var_epi64((native)a, (native)((vi64){0, 1, 8, 9, 2, 3, 10, 11} + 4 * half), (native)b);
}

QK_INLINE vi32 v_load_apart(const char *from, ptrdiff_t stride) {
  native v = _mm512_castsi128_si512(_mm_loadu_si128((const void *)from));
  v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + stride)), 1);
  v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 2 * stride)), 2);
  return (vi32)_mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 3 * stride)), 3);
}
QK_INLINE void v_store_apart(char *to, ptrdiff_t stride, vi32 v) {
  _mm_storeu_si128((void *)to, _mm512_castsi512_si128((native)v));
  _mm_storeu_si128((void *)(to + stride), _mm512_extracti32x4_epi32((native)v, 1));
  _mm_storeu_si128((void *)(to + 2 * stride), _mm512_extracti32x4_epi32((native)v, 2));
  _mm_storeu_si128((void *)(to + 3 * stride), _mm512_extracti32x4_epi32((native)v, 3));
}

QK_INLINE vi32 v_load_s8(const void *from) { return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
QK_INLINE vi32 v_load_u8(const void *from) { return (vi32)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
QK_INLINE vi32 v_load_s16(const void *from) { return (vi32)_mm512_cvtepi16_epi32(_mm256_loadu_si256(from)); }
QK_INLINE vi32 v_load_u16(const void *from) { return (vi32)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
QK_INLINE vf32 v_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

QK_INLINE vi32 v_pack_f16(vf32 a, vf32 b) {
  const native low = _mm512_castsi256_si512(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  return (vi32)_mm512_inserti64x4(low, _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT), 1);
}

QK_INLINE vi32 lane_numbers(void) { return (vi32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }

QK_INLINE vi32 top_halves(native a, native b) {
  return (vi32)_mm512_permutex2var_epi16(a, (native)(lane_numbers() * 0x40004 + 0x30001), b);
}

// Both vectors round at once, in 16-bit lanes, or by the CPU's instruction unless that would flush a subnormal.
#define OWN_PACK_BF16
QK_INLINE vi32 v_pack_bf16(vf32 a, vf32 b) {
#ifdef __AVX512BF16__
  enum { SUBNORMAL = 0x20 };
  if (__builtin_expect(_kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, SUBNORMAL), _mm512_fpclass_ps_mask(b, SUBNORMAL)),
                       1))
    return (vi32)_mm512_cvtne2ps_pbh(b, a);
#endif
  const native plain_nans = (native)v_int(0x11111133);  // the payload of a NaN must not carry, or be cut off
  a = _mm512_fixupimm_ps(a, a, plain_nans, 0), b = _mm512_fixupimm_ps(b, b, plain_nans, 0);
  const vi32 top = top_halves((native)a, (native)b);
  const vi32 low = (vi32)_mm512_permutex2var_epi16((native)a, (native)(lane_numbers() * 0x40004 + 0x20000), (native)b);
  const __mmask32 up = _mm512_cmpgt_epu16_mask((native)(low | (top & 0x10001)), _mm512_set1_epi16(INT16_MIN));
  return (vi32)_mm512_mask_add_epi16((native)top, up, (native)top, _mm512_set1_epi16(1));
}

#define OWN_PACK_TOP_HALVES
QK_INLINE vi32 v_pack_top_halves(const vi32 v[4], bool is_signed) {
  const vi32 low = top_halves((native)v[0], (native)v[1]), high = top_halves((native)v[2], (native)v[3]);
  return order_two(is_signed ? MM2(packs_epi16, low, high) : MM2(packus_epi16, low, high));
}

#define OWN_LOAD_BF16
QK_INLINE vf32 v_load_bf16(const void *from) {
  return (vf32)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (native)(lane_numbers() << 16),
                                              _mm512_castsi256_si512(_mm256_loadu_si256(from)));
}

#ifdef __AVX512VBMI__
QK_INLINE vi32 v_lookup(const uint8_t *table, vi32 index) {
  const native low = _mm512_permutex2var_epi8((native)v_load(table), (native)index, (native)v_load(table + 64));
  const native high = _mm512_permutex2var_epi8((native)v_load(table + 128), (native)index, (native)v_load(table + 192));
  return (vi32)_mm512_mask_blend_epi8(_mm512_movepi8_mask((native)index), low, high);
}
#else
// The table as 128 words: bits 1 to 7 of an index choose the word, and bit 0 its half.
QK_INLINE vu16 lookup_low_bytes(const uint8_t *table, vu16 index) {
  const native word = (native)(index >> 1);
  const native low = _mm512_permutex2var_epi16((native)v_load(table), word, (native)v_load(table + 64));
  const native high = _mm512_permutex2var_epi16((native)v_load(table + 128), word, (native)v_load(table + 192));
  const native found =
      _mm512_mask_blend_epi16(_mm512_test_epi16_mask((native)index, _mm512_set1_epi16(128)), low, high);
  return (vu16)_mm512_mask_srli_epi16(found, _mm512_test_epi16_mask((native)index, _mm512_set1_epi16(1)), found, 8);
}

QK_INLINE vi32 v_lookup(const uint8_t *table, vi32 index) {
  return (vi32)((lookup_low_bytes(table, (vu16)index) & 0xff) | lookup_low_bytes(table, (vu16)index >> 8) << 8);
}
#endif

QK_INLINE vi32 v_look_up_lanes(const void *table, vi32 index) { return v_permute(v_load(table), index); }

QK_INLINE vf32 v_byte_as_float(vi32 v, int which, vf32 *earlier) {
  const vi32 from = each_16_bytes(which, which + 4, which + 8, which + 12);
  if (which == 0) return (vf32)_mm512_mask_blend_epi8(0x1111111111111111, (native)v_float(0x1p23f), (native)v);
  // A shift leaves the shuffling ports, one of which also multiplies, to the other two bytes.
  if (which == 1) return *earlier = (vf32)_mm512_mask_srli_epi16((native)*earlier, 0x55555555, (native)v, 8);
  return *earlier = (vf32)_mm512_mask_shuffle_epi8((native)*earlier, 0x1111111111111111, (native)v, (native)from);
}

// Without VBMI only words cross the vector, so even and odd bytes each fetch their word and then their half of it.
#define PICK_BYTES 64
#define PICK_READS_GAPS 0
typedef struct {
  vi32 word[2], half[2];
  __mmask64 read;
  __mmask32 written;
} vpick;

QK_INLINE vpick v_prepare_pick(vi8 index) {
  vpick pick = {.written = ~_mm512_movepi16_mask((native)index)};
  for (int i = 0; i < VBYTES; i++) pick.read |= (uint64_t)(index[i] >= 0) << (index[i] & 63);
  const vi32 own_word = each_16_bytes(0x02020000, 0x06060404, 0x0a0a0808, 0x0e0e0c0c);
  for (int odd = 0; odd < 2; odd++) {
    pick.word[odd] = (vi32)((vu16)index >> (8 * odd + 1));
    pick.half[odd] = (vi32)((vu16)(own_word | (vi32)((vu8)index & 0x81)) | (uint16_t)(odd ? 0x0080 : 0x8000));
  }
  return pick;
}

QK_INLINE vi32 v_pick(const char *window, const vpick *pick, bool in_pairs) {
  const native bytes = _mm512_maskz_loadu_epi8(pick->read, window);
  if (in_pairs) return (vi32)_mm512_maskz_permutexvar_epi16(pick->written, (native)pick->word[0], bytes);
  return MM2(shuffle_epi8, MM2(permutexvar_epi16, pick->word[0], bytes), pick->half[0]) |
         MM2(shuffle_epi8, MM2(permutexvar_epi16, pick->word[1], bytes), pick->half[1]);
}

#include "qkernels/simd/defaults.h"
