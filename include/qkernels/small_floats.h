// The floats of 8 bits or fewer. Each takes a byte, in which the bits above its own are 0.
#pragma once
#include "qkernels/array.h"

// Name, exponent bits, mantissa bits, the code of the largest finite value, and that of NaN or else 0. The sign bit
// comes above the exponent, and any code beyond the largest is infinite or NaN. E8M0 has neither a sign nor a zero.
#define QK_SMALL_FLOATS(X, ...) \
  X(E4M3, 4, 3, 0x7e, 0x7f, __VA_ARGS__) \
  X(E5M2, 5, 2, 0x7b, 0x7e, __VA_ARGS__) \
  X(E2M3, 2, 3, 0x1f, 0, __VA_ARGS__) \
  X(E3M2, 3, 2, 0x1f, 0, __VA_ARGS__) \
  X(E2M1, 2, 1, 0x07, 0, __VA_ARGS__) \
  X(E8M0, 8, 0, 0xfe, 0xff, __VA_ARGS__)

enum { QK_FLOAT32_MANTISSA_BITS = 23, QK_FLOAT32_BIAS = 127, QK_FLOAT32_EXPONENT_MASK = 0x7f800000 };

typedef struct {
  int exponent_bits, mantissa_bits;
  int largest_code, nan_code;
} qk_small_float;

QK_INLINE qk_small_float qk_small_float_of(qk_type type) {
#define X(name, exponent_bits, mantissa_bits, largest_code, nan_code, ...) \
  {exponent_bits, mantissa_bits, largest_code, nan_code},
  static const qk_small_float rows[] = {QK_SMALL_FLOATS(X, )};
#undef X
  return rows[type - QK_E4M3];
}

QK_INLINE int qk_magnitude_bits(qk_small_float format) { return format.exponent_bits + format.mantissa_bits; }
QK_INLINE int qk_dropped_bits(qk_small_float format) { return QK_FLOAT32_MANTISSA_BITS - format.mantissa_bits; }

// What turns the format's exponent field into float32's, at its place in a float32.
QK_INLINE int32_t qk_exponent_offset(qk_small_float format) {
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  return (QK_FLOAT32_BIAS - bias) << QK_FLOAT32_MANTISSA_BITS;
}

QK_INLINE float qk_largest_small_float(qk_small_float format) {
  const int32_t bits = (format.largest_code << qk_dropped_bits(format)) + qk_exponent_offset(format);
  float largest;
  __builtin_memcpy(&largest, &bits, sizeof largest);
  return largest;
}
