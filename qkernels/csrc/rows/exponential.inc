// The exponential of a softmax. Only its error beside the row's largest value counts, so it can be quicker than `exp`.

// 2^x, for x up to 0, minus infinity or NaN.
QK_INLINE vf32 power_of_two(vf32 x) {
#if VBYTES == 64
  const vf32 whole = x;  // scaling rounds it down
  const vf32 fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return v_scale(POLYNOMIAL(fraction, 1, 0.693151312f, 0.240164446f, 0.0557999184f, 0.00901702960f, 0.00186712983f),
                 whole);
#else
  // The exponent's bits are 0 from -126.5 down, which flushes what would be a subnormal.
  const vf32 bounded = at_least(x, -127);
  const vf32 shifted = bounded + (ROUNDER + 127);
  const vf32 fraction = bounded - (shifted - (ROUNDER + 127));
  const vf32 power = POLYNOMIAL(fraction, 1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151765f, 0.00132647424f);
  return power * (vf32)((vu32)shifted << 23);
#endif
}
