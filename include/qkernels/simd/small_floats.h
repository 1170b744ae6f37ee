// Between the codes of small floats, one in each lane, and float32. Include a vocabulary first.
#pragma once
#include "qkernels/small_floats.h"

enum { ONE_EXPONENT = 1 << QK_FLOAT32_MANTISSA_BITS };

// The lowest power, 2^-127, is subnormal in float32.
QK_INLINE vf32 decode_power(vi32 codes) {
  return (vf32)(v_max(codes << QK_FLOAT32_MANTISSA_BITS, (vi32)v_float(0x1p-127f)) |
                ((codes == UINT8_MAX) & INT32_MAX));
}

// A tie goes up, because that makes the significand 2.
QK_INLINE vi32 encode_power(vf32 value) {
  const vi32 bits = (vi32)v_at_most(value, v_float(0x1p127f));
  const vi32 nearest = (vi32)(((vu32)bits + ONE_EXPONENT / 2) >> QK_FLOAT32_MANTISSA_BITS);
  return ((nearest & (value >= 0x1.8p-127f)) | (value != value)) & UINT8_MAX;
}

QK_INLINE vf32 decode_small_float(vi32 codes, qk_type type) {
  if (type == QK_E8M0) return decode_power(codes);
  const qk_small_float format = qk_small_float_of(type);
  const vi32 magnitude = codes & ((1 << qk_magnitude_bits(format)) - 1);
  const vf32 normal = (vf32)((magnitude << qk_dropped_bits(format)) + qk_exponent_offset(format));
  // A subnormal has been given a leading one, and an exponent one too low. Undoing both lowers only a subnormal.
  const vf32 smallest_normal = (vf32)v_int(qk_exponent_offset(format) + ONE_EXPONENT);
  const vi32 finite = v_min((vi32)normal, (vi32)v_fma(normal, v_float(2), -smallest_normal));
  const vi32 special = (magnitude > format.largest_code) & QK_FLOAT32_EXPONENT_MASK;
  const vi32 sign = (vi32)((vu32)codes << (31 - qk_magnitude_bits(format))) & INT32_MIN;
  return (vf32)(finite | special | sign);
}

// To nearest even, and saturated. The rounder's last place is as large as the format's at this value, so adding it
// rounds the value, and leaves the significand in the sum's low bits.
QK_INLINE vi32 encode_small_float(vf32 value, qk_type type) {
  if (type == QK_E8M0) return encode_power(value);
  const qk_small_float format = qk_small_float_of(type);
  const int32_t smallest_normal = qk_exponent_offset(format) + ONE_EXPONENT;
  const vi32 magnitude = v_min((vi32)v_abs(value), (vi32)v_float(qk_largest_small_float(format)));
  const vi32 exponent = v_max(magnitude & QK_FLOAT32_EXPONENT_MASK, v_int(smallest_normal));
  const vi32 rounder = exponent + qk_dropped_bits(format) * ONE_EXPONENT;
  const vi32 significand = (vi32)((vf32)magnitude + (vf32)rounder) - rounder;
  const vi32 code = ((exponent - smallest_normal) >> qk_dropped_bits(format)) + significand;
  const vi32 sign = (vi32)value >> 31 & 1 << qk_magnitude_bits(format);
  return v_select(value != value, v_int(format.nan_code), code | sign);
}
