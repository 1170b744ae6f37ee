// Which integers a step can give, from those that its value and its operand can be.
#include "nodes.h"

static const qk_range ZERO = {0, 0};
static const qk_range PLAIN_COUNTS = {0, 31};

static qk_range negated(qk_range a) { return (qk_range){-a.high, -a.low}; }
static qk_range sum(qk_range a, qk_range b) { return (qk_range){a.low + b.low, a.high + b.high}; }
static qk_range smaller(qk_range a, qk_range b) { return (qk_range){QK_MIN(a.low, b.low), QK_MIN(a.high, b.high)}; }
static qk_range larger(qk_range a, qk_range b) { return (qk_range){QK_MAX(a.low, b.low), QK_MAX(a.high, b.high)}; }
static qk_range magnitude(qk_range a) { return larger(larger(a, negated(a)), ZERO); }

static qk_range scaled(qk_range a, int64_t factor) {
  const qk_range ends = {a.low * factor, a.high * factor};
  return factor < 0 ? (qk_range){ends.high, ends.low} : ends;
}

static qk_range product(qk_range a, qk_range b) { return qk_union(scaled(a, b.low), scaled(a, b.high)); }

// All integers that take no more bits than these do.
static qk_range same_width(qk_range a) {
  int64_t mask = 0;
  while (mask < a.high || ~mask > a.low) mask = 2 * mask + 1;
  return (qk_range){a.low < 0 ? ~mask : 0, mask};
}

static qk_range signed_integers(int64_t bits) {
  const int64_t half = INT64_C(1) << (QK_MAX(QK_MIN(bits, 32), 1) - 1);
  return (qk_range){-half, half - 1};
}

// An operand that is not negative is a mask, which the result cannot exceed.
static qk_range common_bits(qk_range a, qk_range b) {
  if (a.low >= 0 && b.low >= 0) return (qk_range){0, QK_MIN(a.high, b.high)};
  if (a.low >= 0) return (qk_range){0, a.high};
  if (b.low >= 0) return (qk_range){0, b.high};
  return same_width(qk_union(a, b));
}

static qk_range shifted_up(qk_range a, qk_range counts) {
  return product(a, (qk_range){1ll << QK_MIN(counts.low, 31), 1ll << QK_MIN(counts.high, 31)});
}

static qk_range shifted_down(qk_range a, qk_range counts, bool rounds) {
  const int64_t fewest = QK_MIN(counts.low, 32);
  const int64_t most = QK_MIN(counts.high, 32);
  const qk_range floors = {QK_MIN(a.low >> fewest, a.low >> most), QK_MAX(a.high >> fewest, a.high >> most)};
  if (!rounds) return floors;
  return (qk_range){floors.low, QK_MIN(floors.high + 1, QK_MAX(a.high, 0))};
}

// A negative count turns a shift round.
static qk_range shifted(qk_range a, qk_range counts_down, bool rounds) {
  const qk_range down = shifted_down(a, larger(counts_down, ZERO), rounds);
  const qk_range up = shifted_up(a, larger(negated(counts_down), ZERO));
  if (counts_down.low >= 0) return down;
  return counts_down.high <= 0 ? up : qk_union(up, down);
}

static qk_range before_saturation(qk_step step, qk_range a, qk_range b) {
  switch (step) {
    case QK_STEP_add: return sum(a, b);
    case QK_STEP_sub: return sum(a, negated(b));
    case QK_STEP_rsub: return sum(b, negated(a));
    case QK_STEP_mul: return product(a, b);
    case QK_STEP_prelu: return qk_union(a, product(smaller(a, ZERO), b));
    case QK_STEP_min: return smaller(a, b);
    case QK_STEP_max: return larger(a, b);
    case QK_STEP_relu: return larger(a, ZERO);
    case QK_STEP_abs: return magnitude(a);
    case QK_STEP_neg: return negated(a);
    case QK_STEP_square: return product(magnitude(a), magnitude(a));
    case QK_STEP_and: return common_bits(a, b);
    case QK_STEP_or:
    case QK_STEP_xor: return same_width(qk_union(a, b));
    case QK_STEP_shl: return shifted(a, negated(b), false);
    case QK_STEP_shr: return shifted(a, b, false);
    case QK_STEP_shr_half_up:
    case QK_STEP_shr_half_away:
    case QK_STEP_shr_half_even: return shifted(a, b, true);
    case QK_STEP_wrap: return signed_integers(b.high);
    case QK_STEP_finish_shift: return (qk_range){-(1 << 30), 1 << 30};
    default: return ANY_INT32;
  }
}

static qk_step without_saturation(qk_step step, qk_range operand) {
  switch (step) {
    case QK_STEP_add: return QK_STEP_add_small;
    case QK_STEP_sub: return QK_STEP_sub_small;
    case QK_STEP_mul: return QK_STEP_mul_small;
    case QK_STEP_shl: return qk_within(operand, PLAIN_COUNTS) ? QK_STEP_shl_small : step;
    case QK_STEP_shr: return qk_within(operand, PLAIN_COUNTS) ? QK_STEP_shr_small : step;
    default: return step;
  }
}

qk_step qk_bound_step(qk_step step, qk_range *value, qk_range operand) {
  const qk_range exact = before_saturation(step, *value, operand);
  *value = larger(smaller(exact, (qk_range){INT32_MAX, INT32_MAX}), (qk_range){INT32_MIN, INT32_MIN});
  if (qk_within(exact, ANY_INT32)) return without_saturation(step, operand);
  return step == QK_STEP_shl && qk_within(operand, PLAIN_COUNTS) ? QK_STEP_shl_forward : step;
}
