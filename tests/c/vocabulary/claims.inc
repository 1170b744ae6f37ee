// What ops.h claims of a lane, where that is too long for its line.

// The sign of a zero does not count.
static bool is_equal(double got, double want) { return got == want || is_same(got, want); }

static bool is_rounded(double got, float a) {
  const bool fits = a >= -0x1p31f && a < 0x1p31f;
  if (fits) return got == rintf(a);
#ifdef ROUND_FAILS_TO_LOWEST
  return got == INT32_MIN;
#else
  // Without that promise, it may still happen.
  return got == INT32_MIN || got == 0 || got == converted(a, QK_S32);
#endif
}

static bool is_rounded_if_small(double got, float a) {
  const float limit = 0x1p22f;
  const bool has_stopped = fabsf(a) > limit && got == copysignf(limit, a);
  return has_stopped || got == converted(a, QK_S32);
}

static bool estimates_quotient(double got, float a, float b) {
  const double exact = (double)a / b;
  const bool is_ordinary = fabsf(a) < 0x1p50f && fabsf(b) < 0x1p50f && fabsf(b) > 0x1p-50f;
  if (!isfinite(got)) return !is_ordinary;  // or else an op that only gave NaN would pass
  return fabs(got - exact) <= fmax(0x1p-23 * fabs(exact), 0x1p-18);
}
