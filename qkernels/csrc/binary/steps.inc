// The exact steps, on one vector. <name>_i takes int32 lanes and <name>_f float32 lanes.

QK_INLINE vi32 limit_toward(vi32 sign) { return sign >> 31 ^ INT32_MAX; }

// The `small` forms are for values known not to overflow, and for counts from 0 to 31.
QK_INLINE vi32 add_small_i(vi32 a, vi32 b) { return v_add_small(a, b); }
QK_INLINE vi32 sub_small_i(vi32 a, vi32 b) { return (vi32)((vu32)a - (vu32)b); }
QK_INLINE vi32 mul_small_i(vi32 a, vi32 b) { return (vi32)((vu32)a * (vu32)b); }
QK_INLINE vi32 shl_small_i(vi32 a, vi32 n) { return (vi32)((vu32)a << (vu32)n); }
QK_INLINE vi32 shr_small_i(vi32 a, vi32 n) { return a >> n; }
QK_INLINE vi32 round_small_f(vf32 a) { return v_round_small(a); }

QK_INLINE vi32 add_wrapped_i(vi32 a, vi32 b) { return (vi32)((vu32)a + (vu32)b); }
QK_INLINE vi32 wrap_i(vi32 a, vi32 bits) { return shl_small_i(a, (32 - bits) & 31) >> ((32 - bits) & 31); }

QK_INLINE vi32 add_i(vi32 a, vi32 b) { return v_add_saturated(a, b); }
QK_INLINE vi32 sub_i(vi32 a, vi32 b) { return v_sub_saturated(a, b); }
QK_INLINE vi32 rsub_i(vi32 a, vi32 b) { return v_sub_saturated(b, a); }

// A wrapped product is a multiple of 2^32 away from the true one, which a float estimate cannot miss.
QK_INLINE vi32 mul_i(vi32 a, vi32 b) {
  const vi32 wrapped = mul_small_i(a, b);
  const vf32 estimate = v_to_float(a) * v_to_float(b);
  return v_select(v_abs(estimate - v_to_float(wrapped)) < 0x1p30f, wrapped, limit_toward((vi32)estimate));
}

QK_INLINE vi32 min_i(vi32 a, vi32 b) { return v_min(a, b); }
QK_INLINE vi32 max_i(vi32 a, vi32 b) { return v_max(a, b); }
QK_INLINE vi32 and_i(vi32 a, vi32 b) { return a & b; }
QK_INLINE vi32 or_i(vi32 a, vi32 b) { return a | b; }
QK_INLINE vi32 xor_i(vi32 a, vi32 b) { return a ^ b; }
QK_INLINE vi32 prelu_i(vi32 a, vi32 b) { return v_select(a < 0, mul_i(a, b), a); }
QK_INLINE vi32 relu_i(vi32 a) { return v_max(a, v_int(0)); }
QK_INLINE vi32 neg_i(vi32 a) { return -v_max(a, v_int(-INT32_MAX)); }
QK_INLINE vi32 abs_i(vi32 a) { return v_max(a, neg_i(a)); }
QK_INLINE vi32 square_i(vi32 a) { return mul_i(a, a); }

QK_INLINE vf32 add_f(vf32 a, vf32 b) { return a + b; }
QK_INLINE vf32 sub_f(vf32 a, vf32 b) { return a - b; }
QK_INLINE vf32 rsub_f(vf32 a, vf32 b) { return b - a; }
QK_INLINE vf32 mul_f(vf32 a, vf32 b) { return a * b; }
QK_INLINE vf32 div_f(vf32 a, vf32 b) { return a / b; }
QK_INLINE vf32 rdiv_f(vf32 a, vf32 b) { return b / a; }
QK_INLINE vf32 min_f(vf32 a, vf32 b) { return v_min_f(a, b); }
QK_INLINE vf32 max_f(vf32 a, vf32 b) { return v_max_f(a, b); }
QK_INLINE vf32 prelu_f(vf32 a, vf32 b) { return v_select_f(a < 0, a * b, a); }
QK_INLINE vf32 relu_f(vf32 a) { return v_at_least(a, v_float(0)); }
QK_INLINE vf32 neg_f(vf32 a) { return -a; }
QK_INLINE vf32 abs_f(vf32 a) { return v_abs(a); }
QK_INLINE vf32 square_f(vf32 a) { return a * a; }
QK_INLINE vf32 sqrt_f(vf32 a) { return v_sqrt(a); }
QK_INLINE vi32 round_f(vf32 a) { return v_round_saturated(a); }

// These round to a whole number that is still a float. From 2^23 on, every float is whole.
QK_INLINE vf32 with_sign_of(vf32 value, vf32 source) { return (vf32)((vi32)v_abs(value) | ((vi32)source & INT32_MIN)); }
QK_INLINE vf32 one_where(vi32 mask) { return (vf32)(mask & (vi32)v_float(1)); }
QK_INLINE vf32 whole_nearest_f(vf32 a) {
  return v_select_f(v_abs(a) < 0x1p23f, with_sign_of((v_abs(a) + 0x1p23f) - 0x1p23f, a), a);
}
QK_INLINE vf32 whole_floor_f(vf32 a) { return v_floor(a); }
QK_INLINE vf32 whole_ceil_f(vf32 a) { return -whole_floor_f(-a); }
QK_INLINE vf32 whole_trunc_f(vf32 a) { return with_sign_of(whole_floor_f(v_abs(a)), a); }
QK_INLINE vf32 whole_half_up_f(vf32 a) { return v_floor(a) + one_where(a - v_floor(a) >= 0.5f); }
// With a full half, the float just below a tie could round up as it is added.
QK_INLINE vf32 whole_half_away_f(vf32 a) { return with_sign_of(v_floor(v_abs(a) + 0x1.fffffep-2f), a); }

QK_INLINE vf32 whole(vf32 a, qk_rounding rounding) {
  switch (rounding) {
    case QK_HALF_AWAY: return whole_half_away_f(a);
    case QK_HALF_UP: return whole_half_up_f(a);
    case QK_FLOOR: return whole_floor_f(a);
    case QK_CEIL: return whole_ceil_f(a);
    case QK_TRUNC: return whole_trunc_f(a);
    default: return whole_nearest_f(a);
  }
}

#define X(type, ...) \
  QK_INLINE vi32 encode_##type##_f(vf32 a) { return encode_small_float(a, QK_##type); } \
  QK_INLINE vf32 through_##type##_f(vf32 a) { return decode_small_float(encode_##type##_f(a), QK_##type); }
QK_SMALL_FLOATS(X, )
#undef X

QK_INLINE vf32 through(vf32 a, qk_type type) {
  const vi32 packed = pack_lanes((const vi32[]){(vi32)a, (vi32)a}, type);
  return (vf32)load_lanes(&packed, type);
}
QK_INLINE vf32 through_float16_f(vf32 a) { return through(a, QK_F16); }
QK_INLINE vf32 through_bfloat16_f(vf32 a) { return through(a, QK_BF16); }

#define COMPARISON(name, operator) \
  QK_INLINE vi32 name##_i(vi32 a, vi32 b) { return (a operator b) & 1; } \
  QK_INLINE vi32 name##_f(vf32 a, vf32 b) { return (a operator b) & 1; } \
  QK_INLINE vi32 v_##name##_S8(vi32 a, vi32 b) { return (vi32)(((vi8)a operator(vi8) b) & 1); } \
  QK_INLINE vi32 v_##name##_U8(vi32 a, vi32 b) { return (vi32)(((vu8)a operator(vu8) b) & 1); }
COMPARISON(eq, ==)
COMPARISON(ne, !=)
COMPARISON(lt, <)
COMPARISON(le, <=)
COMPARISON(gt, >)
COMPARISON(ge, >=)

#define X(name, type) \
  QK_INLINE vi32 v_##name##_##type(vi32 a, vi32 b) { return name##_i(a, b); }
QK_NARROW_LOGIC(X, U8)
QK_NARROW_LOGIC(X, U16)
#undef X

// Any byte but 0 is true.
QK_INLINE vi32 truth(vi32 bytes) { return v_min_U8(bytes, v_int(0x01010101)); }
QK_INLINE vi32 v_and_BOOL(vi32 a, vi32 b) { return truth(v_min_U8(a, b)); }
QK_INLINE vi32 v_or_BOOL(vi32 a, vi32 b) { return truth(a | b); }
QK_INLINE vi32 v_xor_BOOL(vi32 a, vi32 b) { return truth(a) ^ truth(b); }

// A selection is made of these: flip the bits that the other value has, clear where it is wanted, and flip them again.
QK_INLINE vi32 flip_f(vf32 a, vf32 b) { return (vi32)a ^ (vi32)b; }
QK_INLINE vi32 where_i(vi32 a, vi32 condition) { return a & (condition != 0); }
QK_INLINE vi32 where_f(vf32 a, vf32 condition) { return (vi32)a & (condition != 0); }
QK_INLINE vi32 v_where_U8(vi32 a, vi32 condition) { return a & (vi32)((vu8)condition != 0); }

// Halves convert exactly, so a sum or difference beyond int32 is still rounded only once.
QK_INLINE vf32 to_float_i(vi32 a) { return v_to_float(a); }
QK_INLINE vf32 join_halves(vi32 high, vi32 low) { return v_to_float(high) * 0x1p16f + v_to_float(low); }
QK_INLINE vf32 add_to_float_i(vi32 a, vi32 b) {
  return join_halves((a >> 16) + (b >> 16), (a & 0xffff) + (b & 0xffff));
}
QK_INLINE vf32 sub_to_float_i(vi32 a, vi32 b) {
  return join_halves((a >> 16) - (b >> 16), (a & 0xffff) - (b & 0xffff));
}

// Rounding to odd takes, of the two floats around an inexact value, the one whose last bit is set. That is never a tie
// of a narrower type, so a second rounding gives what a single one would.
// The masks say where the value lies above and below the float that is nearest to it.
QK_INLINE vf32 round_to_odd(vf32 nearest, vi32 is_above, vi32 is_below) {
  const vi32 bits = (vi32)nearest;
  const vi32 is_nearer_zero = v_select(bits < 0, is_above, is_below);
  return (vf32)((bits + is_nearer_zero) | ((is_above | is_below) & 1));
}

// Exactly a - float32(a).
QK_INLINE vf32 conversion_error(vi32 a) { return (v_to_float(a & ~0xff) - v_to_float(a)) + v_to_float(a & 0xff); }

QK_INLINE vf32 to_odd_float_i(vi32 a) {
  const vf32 error = conversion_error(a);
  return round_to_odd(v_to_float(a), error > 0, error < 0);
}

// A float with the sign of a - b. The error is under half the gap to the next float, so it only breaks a tie.
QK_INLINE vf32 compare_float_i(vi32 a, vi32 float_bits) {
  return (v_to_float(a) - (vf32)float_bits) + conversion_error(a);
}

// A zero point can bring a value from beyond int32 back into it, so the value is added in parts that fit.
QK_INLINE vi32 round_and_add_f(vf32 a, vf32 zero_point_bits) {
  vi32 sum = (vi32)zero_point_bits;
  QK_UNROLL for (int i = 0; i < 4; i++) {
    const vf32 part = v_at_most(v_at_least(a, v_float(-0x1p30f)), v_float(0x1p30f));
    sum = add_i(sum, round_f(part));
    a -= part;
  }
  return sum;
}

// Shifts take any count, and a negative one turns them round.
QK_INLINE vi32 forward_count(vi32 n) { return v_clamp(n, 0, 31); }
QK_INLINE vi32 backward_count(vi32 n) { return -v_clamp(n, -31, 0); }

QK_INLINE vi32 shift_up(vi32 a, vi32 count) {
  const vi32 shifted = shl_small_i(a, count);
  return v_select(shifted >> count == a, shifted, limit_toward(a));
}

QK_INLINE vi32 shl_forward_i(vi32 a, vi32 n) { return shift_up(a, n); }  // for counts from 0 to 31
QK_INLINE vi32 shl_i(vi32 a, vi32 n) { return shift_up(a, forward_count(n)) >> backward_count(n); }
QK_INLINE vi32 shr_i(vi32 a, vi32 n) { return shift_up(a, backward_count(n)) >> forward_count(n); }

// The quotient rounded down, the first bit that was dropped, and whether any later one was set.
typedef struct {
  vi32 floor, half, beyond_half;
} shifted_down;

QK_INLINE shifted_down shift_down(vi32 a, vi32 n) {
  const vi32 count = v_clamp(n, 1, 32) - 1, doubled = a >> count;
  return (shifted_down){shr_i(a, n), doubled & 1 & (n > 0), (shl_small_i(doubled, count) != a) | (n > 32)};
}

QK_INLINE vi32 shr_half_up_i(vi32 a, vi32 n) {
  const shifted_down s = shift_down(a, n);
  return s.floor + s.half;
}

QK_INLINE vi32 shr_half_away_i(vi32 a, vi32 n) {
  const shifted_down s = shift_down(a, n);
  return s.floor + (s.half & (s.beyond_half | (a > 0)));
}

QK_INLINE vi32 shr_half_even_i(vi32 a, vi32 n) {
  const shifted_down s = shift_down(a, n);
  return s.floor + (s.half & (s.beyond_half | s.floor));
}

// Fixed point in 64 bits, on the even lanes. `nudge` is what the double roundings add when the shift is over 31.
QK_INLINE vi64 widen_even(vi32 a) { return v_mul_even(a, v_int(1)); }
QK_INLINE vi64 rescale_even(vi32 a, vi32 multiplier, vi32 shift, vi32 zero_point, vi32 nudge,
                            qk_fixed_rounding rounding) {
  const vi64 count = (vi64)shift & 63;
  const vi64 half = (vi64)(((vu64){0} + 1) << ((vu64)(shift - 1) & 63));
  vi64 product = v_mul_even(a, multiplier);
  if (rounding == QK_EXACT_HALF_EVEN) {
    product += half - 1 + (vi64)((vu64)product >> (vu64)count & 1);
  } else if (rounding != QK_EXACT_FLOOR) {
    product += half + widen_even(nudge);
  }
  return (product >> count) + widen_even(zero_point);
}

QK_INLINE vi32 join_lanes(vu64 even, vu64 odd) { return (vi32)(odd ^ ((odd ^ even) & UINT32_MAX)); }
QK_INLINE vi32 odd_lanes(vi32 a) { return (vi32)((vu64)a >> 32); }

QK_INLINE vi32 rescale(vi32 a, vi32 multiplier, vi32 shift, vi32 zero_point, vi32 nudge, qk_fixed_rounding rounding) {
  nudge &= shift > 31;
  const vu64 even = (vu64)rescale_even(a, multiplier, shift, zero_point, nudge, rounding);
  const vu64 odd = (vu64)rescale_even(odd_lanes(a), odd_lanes(multiplier), odd_lanes(shift), odd_lanes(zero_point),
                                      odd_lanes(nudge), rounding);
  const vi32 low = join_lanes(even, odd << 32), high = join_lanes(even >> 32, odd);
  return v_select(high == low >> 31, low, limit_toward(high));
}

// With the usual shifts, of 32 and over, only the product's top 32 bits count, and `finish_shift` does the rest.
QK_INLINE vi32 high_product(vi32 a, vi32 multiplier, vi32 nudge, bool varies) {
  const vi64 same = (vi64){0} + nudge[0];
  const vu64 even = (vu64)(v_mul_even(a, multiplier) + (varies ? widen_even(nudge) : same));
  const vu64 odd =
      (vu64)(v_mul_even(odd_lanes(a), odd_lanes(multiplier)) + (varies ? widen_even(odd_lanes(nudge)) : same));
  return join_lanes(even >> 31, odd + odd);
}
QK_INLINE vi32 finish_shift_i(vi32 high, vi32 shift) { return ((high >> (shift - 32)) + 1) >> 1; }

#define RESCALE(name, nudge, rounding) \
  QK_INLINE vi32 rescale_##name##_i(vi32 a, vi32 multiplier, vi32 shift, vi32 zero_point) { \
    return rescale(a, multiplier, shift, zero_point, nudge, rounding); \
  }
#define NUDGED(name, nudge, rounding) \
  RESCALE(name, nudge, rounding) \
  QK_INLINE vi32 high_##name##_i(vi32 a, vi32 multiplier) { \
    return high_product(a, multiplier, nudge, rounding == QK_DOUBLE); \
  }
NUDGED(single, v_int(0), QK_SINGLE)
NUDGED(double, (a & INT32_MIN) | 1 << 30, QK_DOUBLE)  // -2^30 where negative
NUDGED(double_up, v_int(1 << 30), QK_DOUBLE_UP)
RESCALE(half_even, v_int(0), QK_EXACT_HALF_EVEN)
RESCALE(floor, v_int(0), QK_EXACT_FLOOR)
#undef NUDGED
#undef RESCALE
