// The AVX2 vocabulary; scalar.h describes the ops. It has no masked loads: on AMD those may fault on unused lanes.
#pragma once
#include <immintrin.h>
#define VBYTES 32
#include "qkernels/simd/types.h"

#define MM(op) _mm256_##op
typedef __m256i native;

QK_INLINE vi32 v_permute(vi32 v, vi32 from) { return (vi32)_mm256_permutevar8x32_epi32((native)v, (native)from); }
QK_INLINE vi32 lane_numbers(void) { return (vi32){0, 1, 2, 3, 4, 5, 6, 7}; }
QK_INLINE vi32 order_two(vi32 v) { return (vi32)_mm256_permute4x64_epi64((native)v, 0xd8); }
QK_INLINE vi32 order_four(vi32 v) { return v_permute(v, (vi32){0, 4, 1, 5, 2, 6, 3, 7}); }
QK_INLINE vi32 each_16_bytes(int a, int b, int c, int d) { return (vi32){a, b, c, d, a, b, c, d}; }
QK_INLINE vi32 load_twice(const void *from) { return (vi32)_mm256_broadcastsi128_si256(_mm_loadu_si128(from)); }

#include "qkernels/simd/x86.h"

QK_INLINE void v_stream(void *to, vi32 v) {
  _mm_stream_si128(to, _mm256_castsi256_si128((native)v));
  _mm_stream_si128((__m128i *)to + 1, _mm256_extracti128_si256((native)v, 1));
}
QK_INLINE vi32 v_select(vi32 mask, vi32 yes, vi32 no) {
  return (vi32)_mm256_blendv_ps((vf32)no, (vf32)yes, (vf32)mask);
}
QK_INLINE bool v_all(vi32 mask) { return _mm256_movemask_ps((vf32)mask) == 0xff; }
QK_INLINE vi32 v_round_saturated(vf32 v) { return (v_round(v) ^ (v >= 0x1p31f)) & (v == v); }

#define ACROSS(v, combine) \
  v = combine(v, (__typeof__(v))_mm256_permute2x128_si256((native)v, (native)v, 1)); \
  v = combine(v, (__typeof__(v))_mm256_shuffle_epi32((native)v, 0x4e)); \
  v = combine(v, (__typeof__(v))_mm256_shuffle_epi32((native)v, 0xb1)); \
  return v[0];
#define PLUS(a, b) ((a) + (b))
QK_INLINE int32_t v_largest(vi32 v) { ACROSS(v, v_max) }
QK_INLINE int32_t v_sum(vi32 v) { ACROSS(v, PLUS) }
QK_INLINE float v_sum_f(vf32 v) { ACROSS(v, PLUS) }
#undef PLUS
#undef ACROSS

QK_INLINE vi32 v_zip_pieces(vi32 a, vi32 b, int half) {
  if (half) return (vi32)_mm256_permute2x128_si256((native)a, (native)b, 0x31);
  return (vi32)_mm256_permute2x128_si256((native)a, (native)b, 0x20);
}

// Not vinserti128 from memory, for which QEMU 7.2 reads 32 bytes.
QK_INLINE vi32 v_load_apart(const char *from, ptrdiff_t stride) {
  return (vi32)_mm256_blend_epi32((native)load_twice(from), (native)load_twice(from + stride), 0xf0);
}
QK_INLINE void v_store_apart(char *to, ptrdiff_t stride, vi32 v) {
  _mm256_storeu2_m128i((void *)(to + stride), (void *)to, (native)v);
}

QK_INLINE vi32 v_load_s8(const void *from) { return (vi32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
QK_INLINE vi32 v_load_u8(const void *from) { return (vi32)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
QK_INLINE vi32 v_load_s16(const void *from) { return (vi32)_mm256_cvtepi16_epi32(_mm_loadu_si128(from)); }
QK_INLINE vi32 v_load_u16(const void *from) { return (vi32)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
QK_INLINE vf32 v_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

#define OWN_LOAD_AS_F16
QK_INLINE vf32 v_load_as_f16(const void *from, int shift, uint16_t mask) {
  typedef VECTOR(uint16_t, LANES) halves;
  return _mm256_cvtph_ps((__m128i)((halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from)) << shift & mask));
}

#define OWN_FLOOR
QK_INLINE vf32 v_floor(vf32 v) { return _mm256_floor_ps(v); }

QK_INLINE vi32 v_pack_f16(vf32 a, vf32 b) {
  return (vi32)_mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

// The saturating addition sets the top bit, which makes the shuffle give 0, unless the index is in this row of 16.
QK_INLINE vi32 v_lookup(const uint8_t *table, vi32 index) {
  vi32 found = {0};
  QK_UNROLL for (int row = 0; row < 16; row++, index = (vi32)((vu8)index - 16)) found |=
      MM2(shuffle_epi8, load_twice(table + 16 * row), v_add_U8(index, v_int(0x70707070)));
  return found;
}

// A selection looks only at the top bit of its mask.
QK_INLINE vi32 v_look_up_lanes(const void *table, vi32 index) {
  const vi32 low = v_permute(v_load(table), index);
  const vi32 high = v_permute(v_load((const char *)table + VBYTES), index);
  return v_select((vi32)((vu32)index << 28), high, low);
}

// Half of each lane makes way for the exponent, so that one shuffle finishes each byte.
QK_INLINE vf32 v_byte_as_float(vi32 v, int which, vf32 *earlier) {
  const native exponents = (native)v_int(0x4b004b00);
  const vi32 lane = each_16_bytes(0, 0x04040404, 0x08080808, 0x0c0c0c0c);
  if (which < 2)
    return (vf32)MM2(shuffle_epi8, _mm256_blend_epi16((native)v, exponents, 0xaa), lane + 0x03020200 + which);
  return (vf32)MM2(shuffle_epi8, _mm256_blend_epi16((native)v, exponents, 0x55), lane + 0x01000000 + which);
}

#define PICK_BYTES 16
#define PICK_READS_GAPS 1
typedef vi32 vpick;
QK_INLINE vpick v_prepare_pick(vi8 index) { return (vi32)index; }
QK_INLINE vi32 v_pick(const char *window, const vpick *pick, bool in_pairs) {
  return MM2(shuffle_epi8, load_twice(window), *pick);
}

#include "qkernels/simd/defaults.h"
