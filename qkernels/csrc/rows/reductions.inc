// Sums and extremes, along rows and across them.
#include "totals.h"

// A lane adds so many floats before its sum moves to a float64 total. That bounds the error for any length.
enum { LONGEST_SUM = 32, PARTIALS = 4 };

// An integer sum is kept in two halves, which cannot overflow so soon.
typedef struct {
  vi32 lanes, high_halves;
} partial;

QK_INLINE vi32 neutral_lanes(qk_row_op op, bool is_float) {
  const qk_total first = first_total(op, is_float);
  return is_float ? (vi32)v_float((float)first.real) : v_int((int32_t)first.integer);
}

// For lanes that have been through `fold` already.
QK_INLINE vi32 combine(qk_row_op op, bool is_float, vi32 a, vi32 b) {
  if (adds(op)) return is_float ? (vi32)((vf32)a + (vf32)b) : a + b;
  if (op == QK_ABSMAX) return v_max(a, b);  // the bits of magnitudes have their order, and a NaN's are highest
  if (op == QK_SOFTMAX) return (vi32)v_at_least((vf32)a, (vf32)b);  // it may miss a NaN, which the sum will not
  if (op == QK_MINIMUM) return is_float ? (vi32)min_f((vf32)a, (vf32)b) : v_min(a, b);
  return is_float ? (vi32)max_f((vf32)a, (vf32)b) : v_max(a, b);
}

QK_INLINE void fold(qk_row_op op, bool is_float, partial *into, vi32 x) {
  if (op == QK_ABSMAX) x = is_float ? x & INT32_MAX : abs_i(x);
  if (adds(op) && !is_float) {
    into->high_halves += x >> 16;
    x &= 0xffff;
  }
  into->lanes = combine(op, is_float, into->lanes, x);
}

// The last lanes of a row, and then `filler`.
QK_INLINE vi32 load_last(const char *from, ptrdiff_t count, vi32 filler) {
  static const int32_t masks[2 * 16] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  return v_select(v_load(masks + 16 - count), v_load_short(from, count * sizeof(int32_t)), filler);
}

QK_INLINE qk_total total_of_lane(qk_row_op op, bool is_float, int32_t lane, int32_t high_half) {
  if (is_float) return (qk_total){.real = (qk_constant){.integer = lane}.real};
  return (qk_total){.integer = lane + (adds(op) ? high_half * (int64_t)0x10000 : 0)};
}

QK_INLINE qk_total total_of_lanes(qk_row_op op, bool is_float, partial p) {
  if (adds(op) && is_float) return (qk_total){.real = v_sum_f((vf32)p.lanes)};
  if (adds(op)) return total_of_lane(op, false, v_sum(p.lanes), v_sum(p.high_halves));
  // Flipping bits turns each order into that of integers, with any NaN at the top.
  const int32_t turn = op == QK_MINIMUM ? -1 : 0;
  vi32 keys = p.lanes ^ turn;
  if (is_float) keys = v_select((vf32)p.lanes == (vf32)p.lanes, keys ^ (p.lanes >> 31 & INT32_MAX), v_int(INT32_MAX));
  const int32_t key = v_largest(keys) ^ turn;
  return total_of_lane(op, is_float, is_float ? key ^ (key >> 31 & INT32_MAX) : key, 0);
}

// What a reduction takes from each vector of a row.
typedef enum { VALUES, SQUARES, CENTRED_SQUARES } term;

QK_INLINE void fold_term(qk_row_op op, bool is_float, term term, partial *into, vi32 x, vf32 centre) {
  if (term == VALUES) return fold(op, is_float, into, x);
  const vf32 distance = term == SQUARES ? (vf32)x : (vf32)x - centre;
  into->lanes = (vi32)v_fma(distance, distance, (vf32)into->lanes);
}

QK_INLINE qk_total reduce_piece(qk_row_op op, bool is_float, term term, const char *x, ptrdiff_t length, vf32 centre) {
  enum { vectors = PARTIALS };
  const vi32 neutral = neutral_lanes(op, is_float);
  partial p[PARTIALS];
  EACH(v) p[v] = (partial){neutral};
  for (; length >= PARTIALS * LANES; length -= PARTIALS * LANES, x += PARTIALS * VBYTES) {
    EACH(v) fold_term(op, is_float, term, &p[v], v_load(x + v * VBYTES), centre);
  }
  for (; length >= LANES; length -= LANES, x += VBYTES) fold_term(op, is_float, term, &p[0], v_load(x), centre);
  if (length)
    fold_term(op, is_float, term, &p[1], load_last(x, length, term == CENTRED_SQUARES ? (vi32)centre : neutral),
              centre);
  const partial all = {
      combine(op, is_float, combine(op, is_float, p[0].lanes, p[1].lanes),
              combine(op, is_float, p[2].lanes, p[3].lanes)),
      p[0].high_halves + p[1].high_halves + p[2].high_halves + p[3].high_halves,
  };
  return total_of_lanes(op, is_float, all);
}

QK_INLINE void reduce_rows(qk_row_op op, bool is_float, term term, qk_block x, const float *centres, qk_total *totals) {
  const ptrdiff_t piece = LONGEST_SUM * PARTIALS * LANES;
  for (ptrdiff_t row = 0; row < x.count; row++) {
    const vf32 centre = v_float(term == CENTRED_SQUARES ? centres[row] : 0);
    for (ptrdiff_t start = 0; start < x.length; start += piece) {
      const char *from = x.rows[row] + start * sizeof(int32_t);
      const qk_total found = reduce_piece(op, is_float, term, from, QK_MIN(piece, x.length - start), centre);
      totals[row] = merge_totals(op, is_float, totals[row], found);
    }
  }
}

QK_INLINE void reduce_values(qk_row_op op, bool is_float, qk_block x, qk_total *totals) {
  reduce_rows(op, is_float, VALUES, x, NULL, totals);
}

// For `vectors` of columns from `start` on; the last vector has `last_lanes` of them.
QK_INLINE void reduce_some_columns(qk_row_op op, bool is_float, int vectors, qk_block x, ptrdiff_t start,
                                   ptrdiff_t last_lanes, qk_total *totals) {
  partial p[PARTIALS];
  EACH(v) p[v] = (partial){neutral_lanes(op, is_float)};
  for (ptrdiff_t row = 0; row < x.count; row++) {
    const char *from = x.rows[row] + start * sizeof(int32_t);
    EACH(v) fold(op, is_float, &p[v], load_some_lanes(from + v * VBYTES, QK_S32, v + 1 < vectors ? LANES : last_lanes));
  }
  int32_t lanes[PARTIALS * LANES];
  int32_t high_halves[PARTIALS * LANES];
  EACH(v) v_store(lanes + v * LANES, p[v].lanes);
  EACH(v) v_store(high_halves + v * LANES, p[v].high_halves);
  for (ptrdiff_t i = 0; i < (vectors - 1) * LANES + last_lanes; i++)
    totals[start + i] =
        merge_totals(op, is_float, totals[start + i], total_of_lane(op, is_float, lanes[i], high_halves[i]));
}

QK_INLINE void reduce_columns(qk_row_op op, bool is_float, qk_block x, qk_total *totals) {
  for (ptrdiff_t first = 0; first < x.count; first += LONGEST_SUM) {
    const qk_block some = {x.rows + first, QK_MIN(LONGEST_SUM, x.count - first), x.length};
    ptrdiff_t start = 0;
    for (; start + PARTIALS * LANES <= x.length; start += PARTIALS * LANES)
      reduce_some_columns(op, is_float, PARTIALS, some, start, LANES, totals);
    for (; start < x.length; start += LANES)
      reduce_some_columns(op, is_float, 1, some, start, QK_MIN(LANES, x.length - start), totals);
  }
}

// Calls `function` with the operation and the type as constants.
#define WITH_TYPE(function, op, ...) return is_float ? function(op, true, __VA_ARGS__) : function(op, false, __VA_ARGS__)
#define WITH_OPERATION(function, ...) \
  switch (op) { \
    case QK_MINIMUM: WITH_TYPE(function, QK_MINIMUM, __VA_ARGS__); \
    case QK_MAXIMUM: WITH_TYPE(function, QK_MAXIMUM, __VA_ARGS__); \
    case QK_ABSMAX: WITH_TYPE(function, QK_ABSMAX, __VA_ARGS__); \
    default: WITH_TYPE(function, QK_SUM, __VA_ARGS__); \
  }

static void reduce_along(qk_row_op op, bool is_float, qk_block x, qk_total *by_row) {
  if (op == QK_SOFTMAX) return reduce_values(QK_SOFTMAX, true, x, by_row);
  WITH_OPERATION(reduce_values, x, by_row)
}

static void reduce_across(qk_row_op op, bool is_float, qk_block x, qk_total *by_column) {
  WITH_OPERATION(reduce_columns, x, by_column)
}

static void sum_squares(qk_block x, const float *centres, qk_total *by_row) {
  if (centres) return reduce_rows(QK_SUM, true, CENTRED_SQUARES, x, centres, by_row);
  reduce_rows(QK_SUM, true, SQUARES, x, NULL, by_row);
}
