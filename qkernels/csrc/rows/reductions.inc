// Sums and extremes, along rows and across them.
#include "totals.h"

// A lane adds so many floats before its sum moves to a float64 total. That bounds the error for any length.
enum { LONGEST_SUM = QK_SHORT_REDUCTION, PARTIALS = 4, PIECE = LONGEST_SUM * PARTIALS * LANES };

// An integer sum is kept in two halves, which cannot overflow so soon.
typedef struct {
  vi32 lanes, high_halves;
} partial;

QK_INLINE vi32 neutral_lanes(qk_row_op op, bool is_float) {
  const qk_total first = first_total(op, is_float);
  return is_float ? (vi32)v_float((float)first.real) : v_int((int32_t)first.integer);
}

// For lanes that have been through `fold` already.
QK_INLINE vi32 merge_lanes(qk_row_op op, bool is_float, vi32 a, vi32 b) {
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
  into->lanes = merge_lanes(op, is_float, into->lanes, x);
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

// The partials of up to LANES rows. Reducing them together takes a fraction of the time that one by one would.
typedef struct {
  vi32 lanes[LANES], high_halves[LANES];
  int count;
} row_partials;

// Flipping bits turns each order into that of integers, with any NaN at the top.
QK_INLINE vi32 flip_negative_floats(vi32 bits) { return bits ^ (bits >> 31 & INT32_MAX); }
QK_INLINE int32_t turn_of(qk_row_op op) { return op == QK_MINIMUM ? -1 : 0; }

QK_INLINE void add_row(qk_row_op op, bool is_float, row_partials *all, partial p) {
  vi32 keys = (is_float ? flip_negative_floats(p.lanes) : p.lanes) ^ turn_of(op);
  if (is_float && op != QK_SOFTMAX) keys = v_select((vf32)p.lanes == (vf32)p.lanes, keys, v_int(INT32_MAX));
  if (adds(op) && !is_float) all->high_halves[all->count] = p.high_halves;
  all->lanes[all->count++] = adds(op) ? p.lanes : keys;
}

QK_INLINE void merge_rows(qk_row_op op, bool is_float, row_partials *all, qk_total *totals) {
  const int count = all->count;
  while (all->count % 4) add_row(op, is_float, all, (partial){0});
  vi32 lanes = reduce_across(!adds(op) ? LARGEST : is_float ? FLOAT_SUM : INTEGER_SUM, all->lanes, count);
  const vi32 high_halves = adds(op) && !is_float ? reduce_across(INTEGER_SUM, all->high_halves, count) : v_int(0);
  if (!adds(op)) lanes = is_float ? flip_negative_floats(lanes ^ turn_of(op)) : lanes ^ turn_of(op);
  for (int i = 0; i < count; i++)
    totals[i] = merge_totals(op, is_float, totals[i], total_of_lane(op, is_float, lanes[i], high_halves[i]));
}

// What a reduction takes from each vector of a row.
typedef enum { VALUES, SQUARES, CENTRED_SQUARES } term;

QK_INLINE void fold_term(qk_row_op op, bool is_float, term term, partial *into, vi32 x, vf32 centre) {
  if (term == VALUES) return fold(op, is_float, into, x);
  const vf32 distance = term == SQUARES ? (vf32)x : (vf32)x - centre;
  into->lanes = (vi32)v_fma(distance, distance, (vf32)into->lanes);
}

QK_INLINE partial reduce_piece(qk_row_op op, bool is_float, term term, const char *x, ptrdiff_t length, vf32 centre) {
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
  return (partial){
      merge_lanes(op, is_float, merge_lanes(op, is_float, p[0].lanes, p[1].lanes),
                  merge_lanes(op, is_float, p[2].lanes, p[3].lanes)),
      p[0].high_halves + p[1].high_halves + p[2].high_halves + p[3].high_halves,
  };
}

QK_INLINE void reduce_rows(qk_row_op op, bool is_float, term term, qk_block x, const float *centres, qk_total *totals) {
  for (ptrdiff_t first = 0; first < x.count; first += LANES) {
    for (ptrdiff_t start = 0; start < x.length; start += PIECE) {
      row_partials all;
      all.count = 0;
      for (ptrdiff_t row = first; row < QK_MIN(first + LANES, x.count); row++) {
        const vf32 centre = v_float(term == CENTRED_SQUARES ? centres[row] : 0);
        const char *from = x.rows[row] + start * sizeof(int32_t);
        add_row(op, is_float, &all, reduce_piece(op, is_float, term, from, QK_MIN(PIECE, x.length - start), centre));
      }
      merge_rows(op, is_float, &all, totals + first);
    }
  }
}

QK_INLINE void reduce_values(qk_row_op op, bool is_float, qk_block x, qk_total *totals) {
  reduce_rows(op, is_float, VALUES, x, NULL, totals);
}

// Where a reduction across rows goes: into totals or, if it is short, straight into the lanes of its result.
typedef struct {
  qk_total *totals;
  char *finished;
  bool is_mean;
} destination;

QK_INLINE vi32 finish_lanes(qk_row_op op, bool is_float, partial p, bool is_mean, ptrdiff_t count) {
  if (!adds(op)) return p.lanes;
  if (is_mean) return (vi32)((is_float ? (vf32)p.lanes : join_halves(p.high_halves, p.lanes)) / (float)count);
  if (is_float) return p.lanes;
  const vi32 high = p.high_halves + (p.lanes >> 16);
  const vi32 sum = shl_small_i(high, v_int(16)) | (p.lanes & 0xffff);
  return v_select(sum >> 16 == high, sum, limit_toward(high));
}

// For `vectors` of columns from `start` on; the last vector has `last_lanes` of them.
QK_INLINE void reduce_some_columns(qk_row_op op, bool is_float, int vectors, qk_block x, ptrdiff_t start,
                                   ptrdiff_t last_lanes, destination to) {
  partial p[PARTIALS];
  EACH(v) p[v] = (partial){neutral_lanes(op, is_float)};
  for (ptrdiff_t row = 0; row < x.count; row++) {
    const char *from = x.rows[row] + start * sizeof(int32_t);
    EACH(v) fold(op, is_float, &p[v], load_some_lanes(from + v * VBYTES, QK_S32, v + 1 < vectors ? LANES : last_lanes));
  }
  if (to.finished) {
    EACH(v)
      store_some_lanes(to.finished + start * sizeof(int32_t) + v * VBYTES,
                       finish_lanes(op, is_float, p[v], to.is_mean, x.count), sizeof(int32_t),
                       v + 1 < vectors ? LANES : last_lanes);
    return;
  }
  qk_total *totals = to.totals;
  int32_t lanes[PARTIALS * LANES];
  int32_t high_halves[PARTIALS * LANES];
  EACH(v) v_store(lanes + v * LANES, p[v].lanes);
  EACH(v) v_store(high_halves + v * LANES, p[v].high_halves);
  for (ptrdiff_t i = 0; i < (vectors - 1) * LANES + last_lanes; i++)
    totals[start + i] =
        merge_totals(op, is_float, totals[start + i], total_of_lane(op, is_float, lanes[i], high_halves[i]));
}

QK_INLINE void reduce_columns(qk_row_op op, bool is_float, qk_block x, destination to) {
  for (ptrdiff_t first = 0; first < x.count; first += LONGEST_SUM) {
    const qk_block some = {x.rows + first, QK_MIN(LONGEST_SUM, x.count - first), x.length};
    ptrdiff_t start = 0;
    for (; start + PARTIALS * LANES <= x.length; start += PARTIALS * LANES)
      reduce_some_columns(op, is_float, PARTIALS, some, start, LANES, to);
    for (; start < x.length; start += LANES)
      reduce_some_columns(op, is_float, 1, some, start, QK_MIN(LANES, x.length - start), to);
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

static void reduce_any_columns(qk_row_op op, bool is_float, qk_block x, destination to) {
  WITH_OPERATION(reduce_columns, x, to)
}

static void reduce_across_rows(qk_row_op op, bool is_float, qk_block x, qk_total *by_column) {
  reduce_any_columns(op, is_float, x, (destination){.totals = by_column});
}

static void reduce_few_rows(qk_row_op op, bool is_float, qk_block x, char *to) {
  reduce_any_columns(op, is_float, x, (destination){.finished = to, .is_mean = op == QK_MEAN});
}

static void sum_squares(qk_block x, const float *centres, qk_total *by_row) {
  if (centres) return reduce_rows(QK_SUM, true, CENTRED_SQUARES, x, centres, by_row);
  reduce_rows(QK_SUM, true, SQUARES, x, NULL, by_row);
}
