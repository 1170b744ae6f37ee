#include "steps.h"

#include <float.h>
#include <math.h>

#include "harness/check.h"
#include "harness/numbers.h"
#include "qkernels/graph.h"

lane integer_lane(double value) { return (lane){.bits = (uint32_t)(int32_t)converted(value, QK_S32)}; }
lane float_lane(float value) { return (lane){.bits = bits_of(value), .is_float = true}; }

double value_of(lane value) {
  if (value.is_float) return float_of(value.bits);
  return (int32_t)value.bits;
}

static lane unknown(qk_step step) {
  fail("tests/c/families/steps.c has no reference for this form of %s", qk_steps[step].name);
  return (lane){.is_unspecified = true};
}

static lane compare(qk_step step, double a, double b) {
  switch (step) {
    case QK_STEP_eq: return integer_lane(a == b);
    case QK_STEP_ne: return integer_lane(a != b);
    case QK_STEP_lt: return integer_lane(a < b);
    case QK_STEP_le: return integer_lane(a <= b);
    case QK_STEP_gt: return integer_lane(a > b);
    default: return integer_lane(a >= b);
  }
}

// The compiler uses a `small` step only where it cannot overflow.
static lane small(int64_t value) {
  lane result = integer_lane(value);
  result.is_unspecified = value < INT32_MIN || value > INT32_MAX;
  return result;
}

static lane high_product(int64_t value, int64_t multiplier, int64_t nudge) {
  enum { FRACTION_BITS = 31 };
  return integer_lane((value * multiplier + nudge) >> FRACTION_BITS);
}

// What a shift has left to do after `high_product`, rounded half up.
static lane finish_shift(int64_t high, int64_t shift) {
  const int64_t remaining = shift - 31;
  return integer_lane((high + (INT64_C(1) << (remaining - 1))) >> remaining);
}

lane integer_step(qk_step step, lane value, lane operand) {
  enum { NUDGE = 1 << 30 };
  const int64_t a = (int32_t)value.bits;
  const int64_t b = (int32_t)operand.bits;
  if (qk_is_comparison(step)) return compare(step, a, b);
  switch (step) {
    case QK_STEP_add: return integer_lane(a + b);
    case QK_STEP_sub: return integer_lane(a - b);
    case QK_STEP_mul: return integer_lane(a * b);
    case QK_STEP_min: return integer_lane(QK_MIN(a, b));
    case QK_STEP_max: return integer_lane(QK_MAX(a, b));
    case QK_STEP_relu: return integer_lane(QK_MAX(a, 0));
    case QK_STEP_and: return integer_lane(a & b);
    case QK_STEP_or: return integer_lane(a | b);
    case QK_STEP_xor: return integer_lane(a ^ b);
    case QK_STEP_where: return integer_lane(b ? a : 0);
    case QK_STEP_to_float: return float_lane((float)a);
    case QK_STEP_add_small: return small(a + b);
    case QK_STEP_sub_small: return small(a - b);
    case QK_STEP_mul_small: return small(a * b);
    case QK_STEP_shl_small: return small(a * (INT64_C(1) << b));
    case QK_STEP_shl_forward: return integer_lane(a * (INT64_C(1) << b));
    case QK_STEP_shr_small: return small(a >> b);
    case QK_STEP_high_single: return high_product(a, b, 0);
    case QK_STEP_high_double: return high_product(a, b, a < 0 ? -NUDGE : NUDGE);
    case QK_STEP_high_double_up: return high_product(a, b, NUDGE);
    case QK_STEP_finish_shift: return finish_shift(a, b);
    default: return unknown(step);
  }
}

// NaN on either side gives NaN.
static lane extreme(float a, float b, bool takes_a) {
  lane result = float_lane(isnan(a) || takes_a ? a : b);
  result.any_sign_of_zero = true;
  return result;
}

// It may stop at 2^22, which saturates any type that may follow.
static lane round_small(float value) {
  const double limit = 0x1p22;
  return integer_lane(isnan(value) ? 0 : fmin(fmax(value, -limit), limit));
}

static lane code_lane(float value, qk_type type) {
  uint8_t code;
  store_element(&code, type, value);
  return integer_lane(code);
}

static lane function(double exact, double least_error) {
  enum { MOST_ULPS = 4 };
  const float magnitude = fminf(fabsf((float)exact), FLT_MAX);
  const double ulp = ldexp(FLT_EPSILON, ilogbf(fmaxf(magnitude, FLT_MIN)));
  lane result = float_lane((float)exact);
  result.exact = exact;
  result.error = fmax(MOST_ULPS * ulp, least_error);
  return result;
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// x times a gate, which closes faster than x grows.
static lane gated(double x, double gate) {
  const double least_error = 5e-7;
  return function(gate == 0 ? 0 : x * gate, least_error);
}

static double gelu_tanh_gate(double x) {
  const double cubic_weight = 0.044715;
  return sigmoid(2 * sqrt(2 / M_PI) * (x + cubic_weight * x * x * x));
}

// A function's error grows by the factor, and the product is rounded once more.
static lane multiply(lane value, float factor) {
  lane result = float_lane(float_of(value.bits) * factor);
  if (!value.error) return result;
  result.exact = value.exact * factor;
  const double carried_error = value.error * fabs(factor);
  const double largest = fabs(result.exact) + carried_error;
  result.error = carried_error + largest * FLT_EPSILON + FLT_TRUE_MIN;
  result.is_unspecified = largest > FLT_MAX;  // the bound says nothing of where it overflows
  return result;
}

lane float_step(qk_step step, lane value, lane operand) {
  const float a = float_of(value.bits);
  const float b = float_of(operand.bits);
  if (qk_is_comparison(step)) return compare(step, a, b);
  switch (step) {
    case QK_STEP_add: return float_lane(a + b);
    case QK_STEP_sub: return float_lane(a - b);
    case QK_STEP_mul: return multiply(value, b);
    case QK_STEP_div: return float_lane(a / b);
    case QK_STEP_min: return extreme(a, b, a < b);
    case QK_STEP_max: return extreme(a, b, a > b);
    case QK_STEP_relu: return extreme(a, 0, a > 0);
    case QK_STEP_round: return integer_lane(a);
    case QK_STEP_round_small: return round_small(a);
    case QK_STEP_flip: return (lane){.bits = value.bits ^ operand.bits, .is_float = true};
    case QK_STEP_where: return (lane){.bits = b != 0 ? value.bits : 0, .is_float = true};
    case QK_STEP_whole_half_away: return float_lane(roundf(a));
    case QK_STEP_whole_half_up: return float_lane((float)floor(a + 0.5));
    case QK_STEP_whole_floor: return float_lane(floorf(a));
    case QK_STEP_whole_ceil: return float_lane(ceilf(a));
    case QK_STEP_whole_trunc: return float_lane(truncf(a));
    case QK_STEP_encode_E4M3: return code_lane(a, QK_E4M3);
    case QK_STEP_encode_E5M2: return code_lane(a, QK_E5M2);
    case QK_STEP_exp: return function(exp(a), FLT_MIN);
    case QK_STEP_tanh: return function(tanh(a), FLT_MIN);
    case QK_STEP_sigmoid: return function(sigmoid(a), FLT_MIN);
    case QK_STEP_silu: return gated(a, sigmoid(a));
    case QK_STEP_gelu: return gated(a, erfc(-a / M_SQRT2) / 2);
    case QK_STEP_gelu_tanh: return gated(a, gelu_tanh_gate(a));
    default: return unknown(step);
  }
}
