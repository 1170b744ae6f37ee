// The float functions. Each polynomial is a minimax fit, weighted by its effect on the result.

#define POLYNOMIAL(x, ...) polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

// Coefficients from the constant term up.
QK_INLINE vf32 polynomial(vf32 x, const float *coefficients, int count) {
  vf32 sum = v_float(coefficients[count - 1]);
  QK_UNROLL for (int i = count - 2; i >= 0; i--) sum = v_fma(sum, x, v_float(coefficients[i]));
  return sum;
}

// LN2_HIGH has so few bits that its product with an exponent is exact.
static const float LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

QK_INLINE vf32 at_least(vf32 x, float low) { return v_at_least(x, v_float(low)); }
QK_INLINE vf32 at_most(vf32 x, float high) { return v_at_most(x, v_float(high)); }

// x = n ln 2 + the value returned, which is within ln 2 / 2 of zero.
QK_INLINE vf32 reduce(vf32 x, vf32 *n) {
  *n = v_fma(x, v_float(LOG2_E), v_float(ROUNDER)) - ROUNDER;
  return v_fma(*n, v_float(-LN2_LOW), v_fma(*n, v_float(-LN2_HIGH), x));
}

QK_INLINE vf32 exp_up_to_89(vf32 x) {
  vf32 n;
  const vf32 r = reduce(at_least(x, -120), &n);
  return v_scale(POLYNOMIAL(r, 1, 0.999999702f, 0.499991477f, 0.166676372f, 0.0418981202f, 0.0082902927f), n);
}

QK_INLINE vf32 exp_f(vf32 x) { return exp_up_to_89(at_most(x, 89)); }

// For x within +-80.
QK_INLINE vf32 exp_minus_one(vf32 x) {
  vf32 n;
  const vf32 r = reduce(x, &n), power = (vf32)(((vu32)(n + ROUNDER) + 127) << 23);
  const vf32 tail = POLYNOMIAL(r, 0.49999997f, 0.166665435f, 0.0416672006f, 0.00836654101f, 0.0013882526f);
  return v_fma(v_fma(r * r, tail, r), power, power - 1);
}

// For f from -0.3 to 1. With s = f / (2 + f), the logarithm is 2 atanh(s), and 2s = f - s f.
QK_INLINE vf32 log_one_plus(vf32 f) {
  const vf32 s = f / (f + 2), z = s * s;
  return v_fma(s, v_fma(z, POLYNOMIAL(z, 0.666664124f, 0.400217026f, 0.279991001f, 0.280246764f), -f), f);
}

QK_INLINE vf32 log_f(vf32 x) {
  const vi32 subnormal = x < 0x1p-126f, root_half = (vi32)v_float(0.70710678f);
  const vi32 bits = sub_small_i((vi32)v_select_f(subnormal, x * 0x1p23f, x), root_half);
  const vf32 n = v_to_float((bits >> 23) - (subnormal & 23)), mantissa = (vf32)((bits & 0x7fffff) + root_half);
  const vf32 result = v_fma(n, v_float(LN2_HIGH), v_fma(n, v_float(LN2_LOW), log_one_plus(mantissa - 1)));
  const vf32 special = v_select_f(x == 0, v_float(-__builtin_inff()), (vf32)((vi32)x | (x < 0)));
  return v_select_f((x > 0) & (x < __builtin_inff()), result, special);
}

QK_INLINE vf32 tanh_f(vf32 x) {
  const vf32 grown = exp_minus_one(at_most(v_abs(x + x), 20));
  return (vf32)((vi32)(grown / (grown + 2)) | ((vi32)x & INT32_MIN));
}

// Below 1 it is an odd polynomial. From there on, the fit is of the logarithm of what it lacks of 1.
QK_INLINE vf32 erf_f(vf32 x) {
  const vf32 a = at_most(v_abs(x), 4);
  const vf32 excess = POLYNOMIAL(a * a, 0.128379166f, -0.37612626f, 0.112835854f, -0.026853811f, 0.00518832635f,
                                 -0.000801017974f, 7.85381126e-05f);
  const vf32 exponent = POLYNOMIAL(a - 1, -1.84960556f, -2.6389668f, -0.84311831f, -0.041500695f, 0.00989090372f,
                                   -0.0018261706f, 0.000185575744f);
  return with_sign_of(v_select_f(a < 1, v_fma(a, excess, a), 1 - exp_up_to_89(exponent)), x);
}

// Past 88.7 the exponential is infinite, and the true quotient is below the smallest normal float.
QK_INLINE vf32 sigmoid_f(vf32 x) { return 1 / (1 + exp_f(-x)); }

// The floor on the first factor keeps -inf from meeting the gate's zero, here and below.
QK_INLINE vf32 gated(vf32 x, vf32 minus_gate) { return at_least(x, -100) / (1 + exp_f(minus_gate)); }
QK_INLINE vf32 silu_f(vf32 x) { return gated(x, -x); }
QK_INLINE vf32 gelu_tanh_f(vf32 x) { return gated(x, x * POLYNOMIAL(x * x, -1.59576912f, -0.0713548163f)); }

// relu(x) - |x| Q(|x|), with a fit of the base-2 logarithm of the normal tail Q.
QK_INLINE vf32 gelu_f(vf32 x) {
  const vf32 a = at_most(v_abs(x), 14);
  const vf32 exponent =
      POLYNOMIAL(a, -1, -1.15113378f, -0.458971024f, -0.0531561375f, 0.00792235974f, -0.000722887169f, 2.79811702e-05f);
  const vf32 n = (exponent + ROUNDER) - ROUNDER;
  const vf32 power =
      POLYNOMIAL(exponent - n, 1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151765f, 0.00132647424f);
  return v_fma((vf32)((vi32)-a & (a < 14)), v_scale(power, n), relu_f(x));
}

QK_INLINE vf32 elu_f(vf32 x) { return v_select_f(x > 0, x, exp_minus_one(at_most(at_least(x, -20), 0))); }
QK_INLINE vf32 softplus_f(vf32 x) { return relu_f(x) + log_one_plus(exp_up_to_89(-v_abs(x))); }

// tanh(softplus(x)) = t / (t + 2), where t = e^x (e^x + 2).
QK_INLINE vf32 mish_f(vf32 x) {
  const vf32 e = exp_up_to_89(at_most(x, 20)), t = e * (e + 2);
  return at_least(x, -120) * (t / (t + 2));
}

QK_INLINE vf32 hardsigmoid_f(vf32 x) { return at_most(relu_f(x + 3), 6) * (1.0f / 6); }
QK_INLINE vf32 hardswish_f(vf32 x) { return at_least(x, -3) * hardsigmoid_f(x); }
