#include "numbers.h"

#include <math.h>
#include <string.h>

#include "qkernels/small_floats.h"

// One member for each way in which an element is stored.
typedef union {
  int8_t s8;
  uint8_t u8;
  int16_t s16;
  uint16_t u16;
  int32_t s32;
  uint32_t u32;
  int64_t s64;
  float f32;
  double f64;
} element;

typedef struct {
  int fraction_bits;
  int bias;  // of the exponent
} half_format;

static const half_format FLOAT16 = {.fraction_bits = 10, .bias = 15};
static const half_format BFLOAT16 = {.fraction_bits = 7, .bias = 127};
enum { HALF_SIGN = 0x8000, NIBBLE = 0xf, NIBBLE_SIGN = 8 };

const char *type_name(qk_type type) {
#define X(name, ...) #name,
  static const char *const NAMES[] = {QK_TYPES(X) "none"};
#undef X
  return NAMES[type];
}

uint32_t bits_of(float value) { return (element){.f32 = value}.u32; }
float float_of(uint32_t bits) { return (element){.u32 = bits}.f32; }

static int infinity_bits(half_format format) { return (2 * format.bias + 1) << format.fraction_bits; }

// Subnormals have the exponent of the smallest normals, without the leading one.
static double finite_magnitude(int magnitude, half_format format) {
  const int exponent = QK_MAX(magnitude >> format.fraction_bits, 1);
  const int significand = magnitude - ((exponent - 1) << format.fraction_bits);
  return ldexp(significand, exponent - format.bias - format.fraction_bits);
}

static double decode_half(uint16_t bits, half_format format) {
  const int magnitude = bits & ~HALF_SIGN;
  const double sign = bits & HALF_SIGN ? -1 : 1;
  if (magnitude >= infinity_bits(format)) return copysign(magnitude == infinity_bits(format) ? INFINITY : NAN, sign);
  return sign * finite_magnitude(magnitude, format);
}

static uint16_t encode_half(double value, half_format format) {
  const int sign = signbit(value) ? HALF_SIGN : 0;
  if (isnan(value)) return sign | infinity_bits(format) | 1 << (format.fraction_bits - 1);
  if (isinf(value)) return sign | infinity_bits(format);
  const int exponent = value == 0 ? 1 : QK_MAX(ilogb(value) + format.bias, 1);
  const int significand = (int)rint(ldexp(fabs(value), format.fraction_bits + format.bias - exponent));
  const int magnitude = ((exponent - 1) << format.fraction_bits) + significand;  // rounding up carries by itself
  return sign | QK_MIN(magnitude, infinity_bits(format));
}

static double decode_small(int code, qk_type type) {
  if (type == QK_E8M0) return code == UINT8_MAX ? NAN : ldexp(1, code - 127);
  const qk_small_float format = qk_small_float_of(type);
  const int sign_bit = 1 << qk_magnitude_bits(format);
  const int magnitude = code & (sign_bit - 1);
  const double sign = code & sign_bit ? -1 : 1;
  if (magnitude > format.largest_code) return copysign(magnitude % (1 << format.mantissa_bits) ? NAN : INFINITY, sign);
  const half_format as_half = {format.mantissa_bits, (1 << (format.exponent_bits - 1)) - 1};
  return sign * finite_magnitude(magnitude, as_half);
}

// By trying every code. A tie goes to the even one or, among powers of two, up.
static int encode_small(double value, qk_type type) {
  const qk_small_float format = qk_small_float_of(type);
  if (isnan(value)) return format.nan_code;
  const bool is_power = type == QK_E8M0;
  const double magnitude = is_power ? value : fabs(value);
  int code = 0;
  for (; code < format.largest_code; code++) {
    const double tie = (decode_small(code, type) + decode_small(code + 1, type)) / 2;
    if (magnitude < tie || (magnitude == tie && code % 2 == 0 && !is_power)) break;
  }
  return code | (!is_power && signbit(value)) << qk_magnitude_bits(format);
}

double load_element(const void *from, qk_type type) {
  element e;
  memcpy(&e, from, qk_size(type));
  switch (type) {
    case QK_F32: return e.f32;
    case QK_F16: return decode_half(e.u16, FLOAT16);
    case QK_BF16: return decode_half(e.u16, BFLOAT16);
    case QK_F64: return e.f64;
    case QK_S8: return e.s8;
    case QK_U8: return e.u8;
    case QK_S16: return e.s16;
    case QK_U16: return e.u16;
    case QK_S4: return ((e.u8 & NIBBLE) ^ NIBBLE_SIGN) - NIBBLE_SIGN;
    case QK_U4: return e.u8 & NIBBLE;
    case QK_S32: return e.s32;
    case QK_S64: return (double)e.s64;
    case QK_BOOL: return e.u8 != 0;
    case QK_S2: return ((e.u8 & 3) ^ 2) - 2;
    case QK_U2: return e.u8 & 3;
    default: return decode_small(e.u8, type);
  }
}

static int64_t saturate(double value, qk_type type) {
  const qk_range range = qk_type_range(type);
  if (isnan(value)) return 0;
  if (value <= range.low) return range.low;
  if (value >= range.high) return range.high;
  return (int64_t)rint(value);
}

void store_element(void *to, qk_type type, double value) {
  element e;
  switch (type) {
    case QK_F32: e.f32 = (float)value; break;
    case QK_F16: e.u16 = encode_half(value, FLOAT16); break;
    case QK_BF16: e.u16 = encode_half(value, BFLOAT16); break;
    case QK_F64: e.f64 = value; break;
    case QK_S4: e.s64 = saturate(value, type) & NIBBLE; break;
    case QK_S2: e.s64 = saturate(value, type) & 3; break;
    default:
      e.s64 = qk_is_small_float(type) ? encode_small(value, type) : saturate(value, type);
      break;  // whose low bytes come first
  }
  memcpy(to, &e, qk_size(type));
}

double converted(double value, qk_type type) {
  element e;
  store_element(&e, type, value);
  return load_element(&e, type);
}

double load_lane(const void *from, qk_type type) {
  const double value = load_element(from, type);
  return qk_is_float(type) ? (float)value : value;
}

double quantized(float value, float scale, double zero_point) {
  const float quotient = value / scale;
  return isnan(quotient) ? zero_point : rintf(quotient) + zero_point;
}

bool is_same(double a, double b) {
  if (isnan(a) || isnan(b)) return isnan(a) && isnan(b);
  return a == b && !signbit(a) == !signbit(b);
}

bool holds(const void *got, qk_type type, double want) {
  if (isnan(want) && isnan(converted(want, type))) return isnan(load_element(got, type));
  element e;
  store_element(&e, type, want);
  return memcmp(got, &e, qk_size(type)) == 0;
}
