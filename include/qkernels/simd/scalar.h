// The portable vocabulary, and the description of each op. It compiles to the baseline CPU's own vectors.
#pragma once
#define VBYTES 16
#include "qkernels/simd/types.h"

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) (vi32) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) (vi32) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

// Compilers do not find these instructions from portable code, though every x86-64 CPU has them.
#ifdef __SSE2__
#include <emmintrin.h>
#define BASELINE(sse2, portable) (sse2)
#else
#define BASELINE(sse2, portable) (portable)
#endif

// A store to a multiple of QK_STREAMED_PIECE that may go around the caches, and the fence that must follow such stores.
QK_INLINE void v_stream(void *to, vi32 v) { BASELINE(_mm_stream_si128(to, (__m128i)v), v_store(to, v)); }
QK_INLINE void v_fence(void) { BASELINE(_mm_sfence(), (void)0); }

// Masks have lanes of 0 or -1.
QK_INLINE vi32 v_select(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }
QK_INLINE bool v_all(vi32 mask) { return (((vi64)mask)[0] & ((vi64)mask)[1]) == -1; }

QK_INLINE vi32 v_min(vi32 a, vi32 b) { return v_select(a < b, a, b); }
QK_INLINE vi32 v_max(vi32 a, vi32 b) { return v_select(a > b, a, b); }
QK_INLINE vi32 v_max_unsigned(vi32 a, vi32 b) { return v_select((vu32)a > (vu32)b, a, b); }

// Across the lanes of one vector.
QK_INLINE int32_t v_largest(vi32 v) { return QK_MAX(QK_MAX(v[0], v[1]), QK_MAX(v[2], v[3])); }
QK_INLINE int32_t v_sum(vi32 v) { return v[0] + v[1] + v[2] + v[3]; }
QK_INLINE float v_sum_f(vf32 v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// The 64-bit products of lanes 0, 2, ...
QK_INLINE vi64 v_mul_even(vi32 a, vi32 b) { return (vi64){(int64_t)a[0] * b[0], (int64_t)a[2] * b[2]}; }

// a * b + c, rounded once or twice: only for results that are specified by a bound.
QK_INLINE vf32 v_fma(vf32 a, vf32 b, vf32 c) { return a * b + c; }

QK_INLINE vf32 v_sqrt(vf32 v) {
  for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// A NaN in `v` stays.
QK_INLINE vf32 v_at_least(vf32 v, vf32 low) {
  return BASELINE(_mm_max_ps(low, v), (vf32)v_select(v < low, (vi32)low, (vi32)v));
}
QK_INLINE vf32 v_at_most(vf32 v, vf32 high) {
  return BASELINE(_mm_min_ps(high, v), (vf32)v_select(v > high, (vi32)high, (vi32)v));
}

// Half to even. NaN and values outside int32 give 0, the nearer limit or, if ROUND_FAILS_TO_LOWEST, INT32_MIN.
QK_INLINE vi32 v_round(vf32 v) {
#ifdef __SSE2__
  return (vi32)_mm_cvtps_epi32(v);
#else
  vi32 rounded;
  for (int i = 0; i < LANES; i++) rounded[i] = v[i] >= -0x1p31f && v[i] < 0x1p31f ? (int32_t)__builtin_rintf(v[i]) : 0;
  return rounded;
#endif
}

// Half to even, saturated, and NaN to 0.
QK_INLINE vi32 v_round_saturated(vf32 v) {
  return v_select(v_abs(v) < 0x1p31f, v_round(v), ((vi32)v >> 31 ^ INT32_MAX) & (v == v));
}

// Interleaves the low or the high halves of each 16 bytes, in elements of `size` bytes.
QK_INLINE vi32 v_zip_low(vi32 a, vi32 b, int size) {
  if (size == 1) return SHUFFLE(vi8, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  if (size == 2) return SHUFFLE(vi16, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
  return size == 4 ? SHUFFLE(vi32, a, b, 0, 4, 1, 5) : SHUFFLE(vi64, a, b, 0, 2);
}
QK_INLINE vi32 v_zip_high(vi32 a, vi32 b, int size) {
  if (size == 1) return SHUFFLE(vi8, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  if (size == 2) return SHUFFLE(vi16, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
  return size == 4 ? SHUFFLE(vi32, a, b, 2, 6, 3, 7) : SHUFFLE(vi64, a, b, 1, 3);
}

// The first or second half of the sequence in which the pieces of 16 bytes of `a` and `b` take turns.
QK_INLINE vi32 v_zip_pieces(vi32 a, vi32 b, int half) { return half ? b : a; }

// Each lane of `from`, which is below LANES, as an index into the lanes of `v`.
QK_INLINE vi32 v_permute(vi32 v, vi32 from) { return (vi32){v[from[0]], v[from[1]], v[from[2]], v[from[3]]}; }

// Each 16 bytes of the vector lie `stride` bytes after the previous.
QK_INLINE vi32 v_load_apart(const char *from, ptrdiff_t stride) { return v_load(from); }
QK_INLINE void v_store_apart(char *to, ptrdiff_t stride, vi32 v) { v_store(to, v); }

// LANES elements, widened. Each starts at the top of its lane and is shifted down.
QK_INLINE vi32 load_to_top(const void *from, int size) {
  int64_t bits = 0;
  memcpy(&bits, from, LANES * size);
  const vi32 v = (vi32)(vi64){bits, 0};
  return v_zip_low(v_int(0), size == 1 ? v_zip_low(v_int(0), v, 1) : v, 2);
}
QK_INLINE vi32 v_load_s8(const void *from) { return load_to_top(from, 1) >> 24; }
QK_INLINE vi32 v_load_u8(const void *from) { return (vi32)((vu32)load_to_top(from, 1) >> 24); }
QK_INLINE vi32 v_load_s16(const void *from) { return load_to_top(from, 2) >> 16; }
QK_INLINE vi32 v_load_u16(const void *from) { return (vi32)((vu32)load_to_top(from, 2) >> 16); }

QK_INLINE vf32 v_load_f16(const void *from) {
  const vi32 half = v_load_s16(from), magnitude = (half & 0x7fff) << 13;
  const vi32 normal = magnitude + (112 << 23) + ((magnitude >= 31 << 23) & 112 << 23);
  const vi32 subnormal = (vi32)(v_to_float(magnitude) * 0x1p-37f);
  return (vf32)(v_select(magnitude < 1 << 23, subnormal, normal) | (half & INT32_MIN));
}

// Saturating packs of consecutive vectors into one, in order.
QK_INLINE vi32 pack_clamped(const vi32 *v, qk_type type) {
  const qk_range range = qk_type_range(type);
  vi8 bytes = {0};
  vi16 words = {0};
  for (int i = 0; i < VBYTES / qk_size(type); i++) {
    const int32_t value = (int32_t)QK_MIN(QK_MAX(v[i / LANES][i % LANES], range.low), range.high);
    if (qk_size(type) == 1) bytes[i] = (int8_t)value;
    if (qk_size(type) == 2) words[i] = (int16_t)value;
  }
  return qk_size(type) == 1 ? (vi32)bytes : (vi32)words;
}
QK_INLINE vi32 v_pack_s16(vi32 a, vi32 b) {
  return BASELINE((vi32)_mm_packs_epi32((__m128i)a, (__m128i)b), pack_clamped((vi32[]){a, b}, QK_S16));
}
QK_INLINE vi32 v_pack_u16(vi32 a, vi32 b) {
  return (vi32)((vu16)v_pack_s16((a & a > 0) - 0x8000, (b & b > 0) - 0x8000) ^ 0x8000);
}
QK_INLINE vi32 v_pack_s8(const vi32 v[4]) {
  return BASELINE((vi32)_mm_packs_epi16((__m128i)v_pack_s16(v[0], v[1]), (__m128i)v_pack_s16(v[2], v[3])),
                  pack_clamped(v, QK_S8));
}
QK_INLINE vi32 v_pack_u8(const vi32 v[4]) {
  return BASELINE((vi32)_mm_packus_epi16((__m128i)v_pack_s16(v[0], v[1]), (__m128i)v_pack_s16(v[2], v[3])),
                  pack_clamped(v, QK_U8));
}

QK_INLINE vi32 round_to_f16(vf32 v) {
  const vi32 bits = (vi32)v_at_most(v_abs(v), v_float(0x1p16f));
  const vi32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const vi32 subnormal = (vi32)((vf32)bits + 0.5f) - (vi32)v_float(0.5f);  // the addition rounds to 2^-24
  return v_select(bits < 113 << 23, subnormal, normal) | ((vi32)v >> 31 & -0x8000) | (v != v);
}
QK_INLINE vi32 v_pack_f16(vf32 a, vf32 b) { return v_pack_s16(round_to_f16(a), round_to_f16(b)); }

// v_<add, sub, min or max>_<S8, U8, S16 or U16>: in narrow lanes, saturated.
#define NARROW(name, vector, unsigned_vector, highest) \
  QK_INLINE vi32 v_min_##name(vi32 a, vi32 b) { return v_select((vi32)((vector)a < (vector)b), a, b); } \
  QK_INLINE vi32 v_max_##name(vi32 a, vi32 b) { return v_select((vi32)((vector)a > (vector)b), a, b); } \
  QK_INLINE vi32 v_add_##name(vi32 a, vi32 b) { \
    const vector sum = (vector)((unsigned_vector)a + (unsigned_vector)b), down = (vector)((vector)b < 0); \
    return v_select((vi32)(sum < (vector)a) ^ (vi32)down, (vi32)(down ^ highest), (vi32)sum); \
  } \
  QK_INLINE vi32 v_sub_##name(vi32 a, vi32 b) { \
    const vector difference = (vector)((unsigned_vector)a - (unsigned_vector)b), up = (vector)((vector)b < 0); \
    return v_select((vi32)(difference > (vector)a) ^ (vi32)up, (vi32)(~up ^ highest), (vi32)difference); \
  }
NARROW(S8, vi8, vu8, INT8_MAX)
NARROW(U8, vu8, vu8, UINT8_MAX)
NARROW(S16, vi16, vu16, INT16_MAX)
NARROW(U16, vu16, vu16, UINT16_MAX)
#undef NARROW

// Each byte, as an index into a table of 256.
QK_INLINE vi32 v_lookup(const uint8_t *table, vi32 index) {
  uint8_t bytes[VBYTES];
  v_store(bytes, index);
  for (int i = 0; i < VBYTES; i++) bytes[i] = table[bytes[i]];
  return v_load(bytes);
}

// Each byte, which is below 16, as an index into the same 16 bytes of `table`.
QK_INLINE vi32 v_shuffle_bytes(vi32 table, vi32 index) { return v_lookup((const uint8_t *)&table, index); }

// The low four bits of each lane, as an index into a table of 16 lanes.
QK_INLINE vi32 v_look_up_lanes(const void *table, vi32 index) {
  int32_t lanes[LANES];
  for (int i = 0; i < LANES; i++) memcpy(&lanes[i], (const int32_t *)table + (index[i] & 15), sizeof(int32_t));
  return v_load(lanes);
}

// Byte `which` of each lane, plus 2^23. `earlier` starts as 2^23; an ISA may overwrite its low bytes to save a copy.
QK_INLINE vf32 v_byte_as_float(vi32 v, int which, vf32 *earlier) {
  return (vf32)((v >> 8 * which & 0xff) | 0x4b000000);
}

// Optional, for CPUs that shuffle bytes by a variable:
//   PICK_BYTES             the size of a window of memory
//   PICK_READS_GAPS        1 if the whole window is read, 0 if only the bytes that are picked
//   v_prepare_pick(index)  a vpick that takes byte index[i] of the window to byte i, or 0 where that is negative
//   v_pick(window, pick, in_pairs)  does so; `in_pairs` promises that bytes move in aligned pairs

#include "qkernels/simd/defaults.h"
