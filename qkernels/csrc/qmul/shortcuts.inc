// Ways to the specified results in fewer instructions, where the multipliers are the same for many elements.
// A `shortcut` holds the constants of one. `find_` functions return false if there is none that is worth taking.
#include <math.h>

#define HAS_SHORTCUTS

typedef struct {
  float multiplier, rounder;  // of products
  int32_t bias;
  int32_t high_digits, low_digits, shift;  // of sums, with `bias`
} shortcut;

QK_INLINE int32_t unsigned_zero_point(const qk_qmul_program *program, int which) {
  return program->zero_point[which] + 128 * program->is_signed[which];
}

QK_INLINE vi32 zip_bytes(vi32 a, vi32 b, int half) { return half ? v_zip_high(a, b, 1) : v_zip_low(a, b, 1); }

// A product that is added to the bits of a float with a step of 1 needs no conversion. If that float times the
// multiplier is all but a whole number, one fused multiply-add can then take it away again, scale the product, round it
// and add the zero point.
QK_INLINE vi32 scale_biased(const shortcut *s, vi32 biased) {
  return (vi32)v_fma((vf32)biased, v_float(s->multiplier), v_float(s->rounder));
}

QK_INLINE vi32 multiply_by_shortcut(const shortcut *s, vi32 a, vi32 b, const side sides[3], bool plain) {
  const vi32 zero = v_int(0), bias = v_int(s->bias);
  const side *a_side = &sides[QK_QMUL_LHS], *b_side = &sides[QK_QMUL_RHS];
  vi32 halves[2], biased[2];
  QK_UNROLL for (int half = 0; half < 2; half++) {
    if (plain) {  // the products fit 16 bits
      const vi32 words =
          (vi32)((vu16)MM2(mulhi_epi16, zip_bytes(zero, a, half), zip_bytes(zero, b, half)) + (uint16_t)s->bias);
      biased[0] = under_high_half(words, 0, bias), biased[1] = under_high_half(words, 1, bias);
    } else {
      const vi32 x = zip_bytes(a ^ a_side->flip, zero, half);
      const vi32 y = (vi32)((vi16)zip_bytes(b ^ b_side->flip, zero, half) - b_side->zero_point);
      QK_UNROLL for (int high = 0; high < 2; high++) biased[high] =
          add_word_products(bias, subtract_in_half(x, (vi32)a_side->zero_point, high), y);
    }
    halves[half] = join_low_halves(scale_biased(s, biased[0]), scale_biased(s, biased[1]));
  }
  return pack_words(halves[0], halves[1], &sides[QK_QMUL_RESULT], plain);
}

// Errors under a quarter of a product's step, and the specified rounding to float32, matter only nearest to a tie.
static bool rounds_as_specified(const shortcut *s, float multiplier, int32_t zero_point) {
  vi32 agree = v_int(-1);
  vf32 tie;
  for (int i = 0; i < LANES; i++) tie[i] = (float)i - 255.5f;
  for (int i = 0; i < 512; i += LANES, tie += (float)LANES) {
    const vi32 product = v_round(tie * (1 / multiplier)), got = scale_biased(s, product + s->bias) - ROUNDER_BITS;
    agree &= (got == v_round(v_to_float(product) * multiplier) + zero_point) | (v_abs(v_to_float(product)) > 255 * 255);
  }
  return v_all_differ(agree, 0);
}

// The count up to 2^22 that brings `factor` nearest to a whole number: a denominator of its continued fraction.
static int32_t best_denominator(float factor) {
  double counts[2] = {0, 1}, errors[2] = {1, fabsf(factor)};
  while (errors[1] > 0) {
    const double times = floor(errors[0] / errors[1]);
    const double count = counts[0] + times * counts[1], error = errors[0] - times * errors[1];
    if (count > 0x1p22) break;
    counts[0] = counts[1], counts[1] = count, errors[0] = errors[1], errors[1] = error;
  }
  return (int32_t)counts[1];
}

enum { LARGEST_PLAIN = 128 * 128 };

// Plain products are added to the low half of the bias alone.
static bool could_carry(int32_t bias) { return (uint16_t)(bias - LARGEST_PLAIN) >= 2 * LARGEST_PLAIN; }

// Some multipliers need a neighbour to round as specified, and for about one in twenty none does.
static bool find_product_shortcut(shortcut *s, const qk_qmul_program *program, const float *multipliers, bool plain) {
  enum { LOWEST = (1 << 23) + (1 << 16), HIGHEST = (1 << 24) - (1 << 16) };
  const float multiplier = multipliers[0];
  const int32_t zero_point = plain ? 0 : unsigned_zero_point(program, QK_QMUL_RESULT);
  if (!(fabsf(multiplier) < 0.49f)) return false;  // the result must fit 16 bits
  for (int attempt = 0; attempt < 5; attempt++) {
    s->multiplier = ((vf32)((vi32)v_float(multiplier) + (attempt % 2 ? attempt / 2 + 1 : -attempt / 2)))[0];
    const int32_t step = best_denominator(s->multiplier);
    int32_t bias = (int32_t)qk_round_up(LOWEST, step);
    for (int tries = 0; tries < 8 && plain && could_carry(bias); tries++) bias += step;
    if (bias > HIGHEST || (plain && could_carry(bias))) continue;
    const double scaled = (double)bias * s->multiplier, whole = rint(scaled);
    s->bias = ((vi32)v_float((float)bias))[0], s->rounder = (float)(ROUNDER + zero_point - whole);
    if (fabs(scaled - whole) < fabsf(multiplier) / 8 && rounds_as_specified(s, multiplier, zero_point)) return true;
  }
  return false;
}

#if HAS_VNNI
// A sum in fixed point. Each multiplier has two digits, of 16 and 8 bits, and its rounding moves the sum by up to 64
// units. The specified float32 roundings move it by under 128, since it fits 31 bits. So with half a window added,
// all but a fraction inside the window settles the result.
enum { SUM_WINDOW = 512 };

QK_INLINE bool add_by_shortcut(const shortcut *s, vi32 a, vi32 b, const side sides[3], bool plain, vi32 *result) {
  if (!plain) a ^= sides[QK_QMUL_LHS].flip ^ TOP_BITS, b ^= sides[QK_QMUL_RHS].flip ^ TOP_BITS;
  __mmask16 settled = 0xffff;
  vi32 whole[4];
  QK_UNROLL for (int i = 0; i < 4; i++) {
    const vi32 pairs = zip_bytes(v_int(0), zip_bytes(a, b, i / 2), i % 2);
    const native sum = _mm512_dpbusd_epi32((native)add_word_products(v_int(s->bias), pairs, v_int(s->high_digits)),
                                           (native)v_int(s->low_digits), (native)pairs);
    settled = _mm512_mask_test_epi32_mask(settled, sum, (native)v_int((1 << s->shift) - SUM_WINDOW));
    whole[i] = MM2(srav_epi32, sum, v_int(s->shift));
  }
  *result = pack_words(MM2(packs_epi32, whole[0], whole[1]), MM2(packs_epi32, whole[2], whole[3]),
                       &sides[QK_QMUL_RESULT], plain);
  return _kortestc_mask16_u8(settled, settled);
}

static bool find_sum_shortcut(shortcut *s, const qk_qmul_program *program, const float *multipliers, bool plain) {
  const double largest = 255.0 * ((double)fabsf(multipliers[0]) + fabsf(multipliers[1])) + 257;
  if (largest >= 0x1p12) return false;  // too few bits would be left for the fraction
  *s = (shortcut){.shift = 30 - ilogb(largest)};
  const double one = 1 << s->shift;
  double bias = ((plain ? 0 : unsigned_zero_point(program, QK_QMUL_RESULT)) + 0.5) * one + SUM_WINDOW / 2;
  for (int i = 0; i < 2; i++) {
    const int32_t digits = (int32_t)rint(multipliers[i] * one);
    s->high_digits |= (uint32_t)(uint16_t)(digits >> 8) << 16 * i;
    s->low_digits |= (uint32_t)(uint8_t)digits << (16 * i + 8);
    bias -= (unsigned_zero_point(program, QK_QMUL_LHS + i) - 128) * one * multipliers[i];
  }
  s->bias = (int32_t)rint(bias);
  // Multipliers such as 1/2 make ties common, and then it is faster not to try.
  int unsettled = 0;
  vu32 codes = (vu32)lane_numbers();
  for (int i = 0; i < 16; i++) {
    const vi32 a = (vi32)(codes = (codes + 1) * 0x9e3779b1), b = (vi32)(codes * 0x85ebca6b ^ codes >> 15);
    vi32 ignored;
    unsettled += !add_by_shortcut(s, a, b, NULL, true, &ignored);
  }
  return unsettled < 4;
}
#else  // without fused dot products, it would take as long as floats do
#define add_by_shortcut(...) false
#define find_sum_shortcut NULL
#endif

QK_INLINE bool has_shortcut(bool adds) { return !adds || HAS_VNNI; }

// A job comes here for each of its tiles, so the last answer is kept.
static const shortcut *find_shortcut(bool adds, const qk_qmul_program *program, const qk_stream *multipliers,
                                     bool plain) {
  static _Thread_local struct {
    int32_t question[6];
    shortcut answer;
    bool found;
  } last;
  float values[2] = {0};
  int32_t question[6] = {0, 0, adds};
  for (int i = 0; i <= adds; i++) memcpy(&values[i], multipliers[i].data, 4);
  memcpy(question, values, sizeof values);
  for (int i = 0; i < 3; i++) question[3 + i] = 2 * program->zero_point[i] + program->is_signed[i];
  if (memcmp(question, last.question, sizeof question)) {
    memcpy(last.question, question, sizeof question);
    last.found = (adds ? find_sum_shortcut : find_product_shortcut)(&last.answer, program, values, plain);
  }
  return last.found ? &last.answer : NULL;
}

// Returns false if the result is too close to call.
QK_INLINE bool take_shortcut(bool adds, const shortcut *s, vi32 a, vi32 b, const side sides[3], bool plain,
                             vi32 *result) {
  if (adds) return add_by_shortcut(s, a, b, sides, plain, result);
  return *result = multiply_by_shortcut(s, a, b, sides, plain), true;
}
