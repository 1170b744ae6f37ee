// The NEON vocabulary for AArch64; scalar.h describes the ops.
#pragma once
#include <arm_neon.h>
#define VBYTES 16
#include "qkernels/simd/types.h"

#define NEON2(op, type, a, b) (vi32) op((type)(a), (type)(b))

// Arm cores notice a run of whole lines and stop allocating them.
QK_INLINE void v_stream(void *to, vi32 v) { v_store(to, v); }
QK_INLINE void v_fence(void) {}

QK_INLINE vi32 v_select(vi32 mask, vi32 yes, vi32 no) { return vbslq_s32((uint32x4_t)mask, yes, no); }
QK_INLINE bool v_all(vi32 mask) { return vmaxvq_s32(mask) < 0; }
QK_INLINE vi32 v_min(vi32 a, vi32 b) { return vminq_s32(a, b); }
QK_INLINE vi32 v_max(vi32 a, vi32 b) { return vmaxq_s32(a, b); }
QK_INLINE vi32 v_max_unsigned(vi32 a, vi32 b) { return NEON2(vmaxq_u32, uint32x4_t, a, b); }
QK_INLINE int32_t v_largest(vi32 v) { return vmaxvq_s32(v); }
QK_INLINE int32_t v_sum(vi32 v) { return vaddvq_s32(v); }
QK_INLINE float v_sum_f(vf32 v) { return vaddvq_f32(v); }
QK_INLINE vi64 v_mul_even(vi32 a, vi32 b) { return (vi64)vmull_s32(vmovn_s64((int64x2_t)a), vmovn_s64((int64x2_t)b)); }
QK_INLINE vf32 v_fma(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }
QK_INLINE vf32 v_sqrt(vf32 v) { return vsqrtq_f32(v); }
QK_INLINE vf32 v_at_least(vf32 v, vf32 low) { return vmaxq_f32(v, low); }
QK_INLINE vf32 v_at_most(vf32 v, vf32 high) { return vminq_f32(v, high); }
QK_INLINE vi32 v_round(vf32 v) { return vcvtnq_s32_f32(v); }
QK_INLINE vi32 v_round_saturated(vf32 v) { return vcvtnq_s32_f32(v); }

#define OWN_FLOAT_EXTREMES
QK_INLINE vf32 v_min_f(vf32 a, vf32 b) { return vminq_f32(a, b); }
QK_INLINE vf32 v_max_f(vf32 a, vf32 b) { return vmaxq_f32(a, b); }

#define OWN_ROUND_SMALL
QK_INLINE vi32 v_round_small(vf32 v) { return vcvtnq_s32_f32(v); }

#define OWN_FLOOR
QK_INLINE vf32 v_floor(vf32 v) { return vrndmq_f32(v); }

#define OWN_LOAD_AS_F16
QK_INLINE vf32 v_load_as_f16(const void *from, int shift, uint16_t mask) {
  const int8x8_t bytes = vcreate_s8((uint32_t)qk_int32_at(from));  // one load, which clears the other four
  const int16x8_t shifted = shift == 8 ? vshll_n_s8(bytes, 8) : vshll_n_s8(bytes, 7);
  return vcvt_f32_f16((float16x4_t)((uint16x4_t)vget_low_s16(shifted) & mask));
}

#define OWN_SATURATION
QK_INLINE vi32 v_add_small(vi32 a, vi32 b) { return vqaddq_s32(a, b); }
QK_INLINE vi32 v_add_saturated(vi32 a, vi32 b) { return vqaddq_s32(a, b); }
QK_INLINE vi32 v_sub_saturated(vi32 a, vi32 b) { return vqsubq_s32(a, b); }

#define ZIP(name, op) \
  QK_INLINE vi32 name(vi32 a, vi32 b, int size) { \
    if (size == 1) return NEON2(op##_s8, int8x16_t, a, b); \
    if (size == 2) return NEON2(op##_s16, int16x8_t, a, b); \
    return size == 4 ? NEON2(op##_s32, int32x4_t, a, b) : NEON2(op##_s64, int64x2_t, a, b); \
  }
ZIP(v_zip_low, vzip1q)
ZIP(v_zip_high, vzip2q)
#undef ZIP

QK_INLINE vi32 v_zip_pieces(vi32 a, vi32 b, int half) { return half ? b : a; }
QK_INLINE vi32 v_permute(vi32 v, vi32 from) { return NEON2(vqtbl1q_u8, uint8x16_t, v, from * 0x04040404 + 0x03020100); }

QK_INLINE vi32 v_load_apart(const char *from, ptrdiff_t stride) { return v_load(from); }
QK_INLINE void v_store_apart(char *to, ptrdiff_t stride, vi32 v) { v_store(to, v); }

QK_INLINE int32x2_t load_four_bytes(const void *from) {
  int32_t bytes;
  memcpy(&bytes, from, sizeof bytes);
  return (int32x2_t){bytes, 0};
}
QK_INLINE vi32 v_load_s8(const void *from) {
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four_bytes(from))));
}
QK_INLINE vi32 v_load_u8(const void *from) {
  return (vi32)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)load_four_bytes(from))));
}
QK_INLINE vi32 v_load_s16(const void *from) { return vmovl_s16((int16x4_t)vld1_u8(from)); }
QK_INLINE vi32 v_load_u16(const void *from) { return (vi32)vmovl_u16((uint16x4_t)vld1_u8(from)); }
QK_INLINE vf32 v_load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }

QK_INLINE vi32 v_pack_s16(vi32 a, vi32 b) { return (vi32)vqmovn_high_s32(vqmovn_s32(a), b); }
QK_INLINE vi32 v_pack_u16(vi32 a, vi32 b) { return (vi32)vqmovun_high_s32(vqmovun_s32(a), b); }
QK_INLINE vi32 v_pack_f16(vf32 a, vf32 b) { return (vi32)vcvt_high_f16_f32(vcvt_f16_f32(a), b); }
QK_INLINE vi32 v_pack_s8(const vi32 v[4]) {
  return (vi32)vqmovn_high_s16(vqmovn_s16((int16x8_t)v_pack_s16(v[0], v[1])), (int16x8_t)v_pack_s16(v[2], v[3]));
}
QK_INLINE vi32 v_pack_u8(const vi32 v[4]) {
  return (vi32)vqmovun_high_s16(vqmovun_s16((int16x8_t)v_pack_s16(v[0], v[1])), (int16x8_t)v_pack_s16(v[2], v[3]));
}

#define OWN_PACK_TOP_HALVES
QK_INLINE vi32 v_pack_top_halves(const vi32 v[4], bool is_signed) {
  const int16x8_t low = vuzp2q_s16((int16x8_t)v[0], (int16x8_t)v[1]),
                  high = vuzp2q_s16((int16x8_t)v[2], (int16x8_t)v[3]);
  return is_signed ? (vi32)vqmovn_high_s16(vqmovn_s16(low), high) : (vi32)vqmovun_high_s16(vqmovun_s16(low), high);
}

#define OWN_LOAD_BF16
QK_INLINE vf32 v_load_bf16(const void *from) { return (vf32)vshll_n_u16((uint16x4_t)vld1_u8(from), 16); }

#define NARROW(name, suffix, type) \
  QK_INLINE vi32 v_add_##name(vi32 a, vi32 b) { return NEON2(vqaddq_##suffix, type, a, b); } \
  QK_INLINE vi32 v_sub_##name(vi32 a, vi32 b) { return NEON2(vqsubq_##suffix, type, a, b); } \
  QK_INLINE vi32 v_min_##name(vi32 a, vi32 b) { return NEON2(vminq_##suffix, type, a, b); } \
  QK_INLINE vi32 v_max_##name(vi32 a, vi32 b) { return NEON2(vmaxq_##suffix, type, a, b); }
NARROW(S8, s8, int8x16_t)
NARROW(U8, u8, uint8x16_t)
NARROW(S16, s16, int16x8_t)
NARROW(U16, u16, uint16x8_t)
#undef NARROW

// An index beyond a table instruction's 64 bytes gives 0.
QK_INLINE vi32 v_lookup(const uint8_t *table, vi32 index) {
  vi32 found = {0};
  QK_UNROLL for (int start = 0; start < 256; start += 64) found |=
      (vi32)vqtbl4q_u8(vld1q_u8_x4(table + start), (uint8x16_t)((vu8)index - (uint8_t)start));
  return found;
}

QK_INLINE vi32 v_shuffle_bytes(vi32 table, vi32 index) { return NEON2(vqtbl1q_u8, uint8x16_t, table, index); }

QK_INLINE vi32 v_look_up_lanes(const void *table, vi32 index) {
  const vi32 byte_indices = (index & 15) * 0x04040404 + 0x03020100;
  return (vi32)vqtbl4q_u8(vld1q_u8_x4(table), (uint8x16_t)byte_indices);
}

QK_INLINE vf32 v_byte_as_float(vi32 v, int which, vf32 *earlier) {
  const vi32 from = (vi32){0, 4, 8, 12} + (which - 256);  // the other three bytes are out of range
  return *earlier = (vf32)vqtbx1q_u8((uint8x16_t)*earlier, (uint8x16_t)v, (uint8x16_t)from);
}

#define PICK_BYTES 16
#define PICK_READS_GAPS 1
typedef vi32 vpick;
QK_INLINE vpick v_prepare_pick(vi8 index) { return (vi32)index; }
QK_INLINE vi32 v_pick(const char *window, const vpick *pick, bool in_pairs) {
  return NEON2(vqtbl1q_u8, uint8x16_t, v_load(window), *pick);
}

#include "qkernels/simd/defaults.h"
