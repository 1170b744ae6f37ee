// Between arrays of any element type and 32-bit lanes. Include a vocabulary first.
#pragma once
#include "qkernels/simd/small_floats.h"

#define LOAD_WIDE(element, vector, from) \
  ({ \
    VECTOR(element, LANES) wide; \
    memcpy(&wide, from, sizeof wide); \
    (vi32) __builtin_convertvector(wide, vector); \
  })

// LANES elements as int32 or, for a float type, as the bits of float32.
QK_INLINE vi32 load_lanes(const void *from, qk_type type) {
  if (qk_is_small_float(type)) return (vi32)decode_small_float(v_load_u8(from), type);
  switch (type) {
    case QK_F16: return (vi32)v_load_f16(from);
    case QK_BF16: return (vi32)v_load_bf16(from);
    case QK_F64: return LOAD_WIDE(double, vf32, from);
    case QK_S8: return v_load_s8(from);
    case QK_U8: return v_load_u8(from);
    case QK_S16: return v_load_s16(from);
    case QK_U16: return v_load_u16(from);
    case QK_S4: return (vi32)((vu32)v_load_u8(from) << 28) >> 28;
    case QK_U4: return v_load_u8(from) & 15;
    case QK_S2: return (vi32)((vu32)v_load_u8(from) << 30) >> 30;
    case QK_U2: return v_load_u8(from) & 3;
    case QK_S64: return LOAD_WIDE(int64_t, vi32, from);
    case QK_BOOL: return v_min(v_load_u8(from), v_int(1));
    default: return v_load(from);
  }
}

// Up to LANES elements, then those whose bits are 0.
QK_INLINE vi32 load_some_lanes(const char *from, qk_type type, ptrdiff_t count) {
  if (count >= LANES) return load_lanes(from, type);
  vi32 padded[2];
  v_pad(padded, qk_size(type) == 8 ? 2 : 1, from, count * qk_size(type));
  return load_lanes(padded, type);
}

QK_INLINE void store_some_lanes(void *to, vi32 packed, int size, ptrdiff_t count) {
  count == LANES ? (void)memcpy(to, &packed, LANES * size) : v_store_short(to, packed, count * size);
}

// One element in every lane.
QK_INLINE vi32 splat_lanes(const void *from, qk_type type) {
  const vi32 repeated[2] = {v_splat(from, qk_size(type)), v_splat(from, qk_size(type))};
  return load_lanes(repeated, type);
}

QK_INLINE vf32 lanes_as_float(vi32 lanes, qk_type type) { return qk_is_float(type) ? (vf32)lanes : v_to_float(lanes); }

// One vector of elements, saturated, from as many vectors of lanes as it takes.
QK_INLINE vi32 pack_lanes(const vi32 *v, qk_type type) {
  switch (type) {
    case QK_F16: return v_pack_f16((vf32)v[0], (vf32)v[1]);
    case QK_BF16: return v_pack_bf16((vf32)v[0], (vf32)v[1]);
    case QK_S8: return v_pack_s8(v);
    case QK_U8: return v_pack_u8(v);
    case QK_S16: return v_pack_s16(v[0], v[1]);
    case QK_U16: return v_pack_u16(v[0], v[1]);
    default: return v[0];
  }
}
