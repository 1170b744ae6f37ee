// The totals of reductions, one at a time.
#pragma once
#include <math.h>

#include "qkernels/rows.h"

QK_INLINE bool adds(qk_row_op op) { return op == QK_SUM || op == QK_MEAN; }

QK_INLINE qk_total first_total(qk_row_op op, bool is_float) {
  if (op == QK_MINIMUM) return is_float ? (qk_total){.real = INFINITY} : (qk_total){.integer = INT32_MAX};
  if (op == QK_MAXIMUM || op == QK_SOFTMAX)
    return is_float ? (qk_total){.real = -INFINITY} : (qk_total){.integer = INT32_MIN};
  return (qk_total){0};
}

// A NaN stays.
QK_INLINE qk_total merge_totals(qk_row_op op, bool is_float, qk_total a, qk_total b) {
  if (adds(op)) return is_float ? (qk_total){.real = a.real + b.real} : (qk_total){.integer = a.integer + b.integer};
  if (!is_float)
    return (qk_total){.integer = op == QK_MINIMUM ? QK_MIN(a.integer, b.integer) : QK_MAX(a.integer, b.integer)};
  const double extreme = op == QK_MINIMUM ? QK_MIN(b.real, a.real) : QK_MAX(b.real, a.real);
  return (qk_total){.real = b.real != b.real ? b.real : extreme};
}
