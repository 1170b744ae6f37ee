// The kernels that write rows.

QK_INLINE vf32 load_floats(const void *row, ptrdiff_t column, ptrdiff_t count) {
  const char *from = (const char *)row + column * sizeof(float);
  return (vf32)(count == LANES ? v_load(from) : v_load_short(from, count * sizeof(float)));
}

QK_INLINE void store_floats(void *row, ptrdiff_t column, ptrdiff_t count, vf32 values) {
  store_some_lanes((char *)row + column * sizeof(float), (vi32)values, sizeof(float), count);
}

typedef struct {
  vf32 sum, squares;
} moments;

QK_INLINE void add_moments(moments *into, vf32 x) {
  into->sum += x;
  into->squares = v_fma(x, x, into->squares);
}

QK_INLINE moments moments_of_piece(const char *x, ptrdiff_t start, ptrdiff_t end) {
  enum { vectors = PARTIALS };
  moments m[PARTIALS] = {0};
  ptrdiff_t column = start;
  for (; column + vectors * LANES <= end; column += vectors * LANES) {
    EACH(v) add_moments(&m[v], load_floats(x, column + v * LANES, LANES));
  }
  for (; column + LANES <= end; column += LANES) add_moments(&m[0], load_floats(x, column, LANES));
  if (column < end) add_moments(&m[1], (vf32)load_last(x + column * sizeof(float), end - column, v_int(0)));
  return (moments){(m[0].sum + m[1].sum) + (m[2].sum + m[3].sum),
                   (m[0].squares + m[1].squares) + (m[2].squares + m[3].squares)};
}

static void sum_moments(qk_block x, qk_total *sums, qk_total *squares) {
  for (ptrdiff_t first = 0; first < x.count; first += LANES) {
    for (ptrdiff_t start = 0; start < x.length; start += PIECE) {
      row_partials all_sums, all_squares;
      all_sums.count = all_squares.count = 0;
      for (ptrdiff_t row = first; row < QK_MIN(first + LANES, x.count); row++) {
        const moments m = moments_of_piece(x.rows[row], start, QK_MIN(start + PIECE, x.length));
        add_row(QK_SUM, true, &all_sums, (partial){(vi32)m.sum});
        add_row(QK_SUM, true, &all_squares, (partial){(vi32)m.squares});
      }
      merge_rows(QK_SUM, true, &all_sums, sums + first);
      merge_rows(QK_SUM, true, &all_squares, squares + first);
    }
  }
}

QK_INLINE vf32 write_power(vf32 x, vf32 centre, char *to, ptrdiff_t column, ptrdiff_t count) {
  const vf32 power = power_of_two((x - centre) * LOG2_E);
  store_floats(to, column, count, power);
  return power;
}

QK_INLINE partial sum_some_exponentials(const char *x, char *to, ptrdiff_t start, ptrdiff_t end, vf32 centre) {
  enum { vectors = PARTIALS };
  vf32 sum = v_float(0);
  ptrdiff_t column = start;
  for (; column + vectors * LANES <= end; column += vectors * LANES) {
    vf32 values[vectors];  // all loads come first, lest they wait for a store that looks as if it overlapped
    EACH(v) values[v] = load_floats(x, column + v * LANES, LANES);
    EACH(v) values[v] = write_power(values[v], centre, to, column + v * LANES, LANES);
    sum += (values[0] + values[1]) + (values[2] + values[3]);
  }
  for (; column + LANES <= end; column += LANES)
    sum += write_power(load_floats(x, column, LANES), centre, to, column, LANES);
  if (column < end) {
    const vf32 last = (vf32)load_last(x + column * sizeof(float), end - column, (vi32)v_float(-INFINITY));
    sum += write_power(last, centre, to, column, end - column);
  }
  return (partial){(vi32)sum};
}

static void sum_exponentials(qk_block x, const float *centres, char *const *to, qk_total *by_row) {
  for (ptrdiff_t first = 0; first < x.count; first += LANES) {
    for (ptrdiff_t start = 0; start < x.length; start += PIECE) {
      const ptrdiff_t end = QK_MIN(start + PIECE, x.length);
      row_partials all;
      all.count = 0;
      for (ptrdiff_t row = first; row < QK_MIN(first + LANES, x.count); row++)
        add_row(QK_SUM, true, &all, sum_some_exponentials(x.rows[row], to[row], start, end, v_float(centres[row])));
      merge_rows(QK_SUM, true, &all, by_row + first);
    }
  }
}

// A few rows, which share the loads of the gain and the bias.
enum { ROWS_TOGETHER = 4 };
typedef struct {
  const char *from[ROWS_TOGETHER];
  char *to[ROWS_TOGETHER];
  vf32 centres[ROWS_TOGETHER], factors[ROWS_TOGETHER];
} row_group;

QK_INLINE void normalize_vectors(qk_normalization how, const row_group *rows, int vectors, ptrdiff_t column,
                                 ptrdiff_t count) {
  const vf32 gain = how.gain ? load_floats(how.gain, column, count) : v_float(1);
  const vf32 bias = how.bias ? load_floats(how.bias, column, count) : v_float(0);
  vf32 values[ROWS_TOGETHER];
  EACH(v) values[v] = load_floats(rows->from[v], column, count);
  EACH(v) {
    const vf32 normal = (how.centres ? values[v] - rows->centres[v] : values[v]) * rows->factors[v];
    store_floats(rows->to[v], column, count, how.bias ? v_fma(normal, gain, bias) : how.gain ? normal * gain : normal);
  }
}

enum { SHORTEST_ALIGNED = 16 * LANES };

QK_INLINE void normalize_group(qk_block x, qk_normalization how, char *const *to, ptrdiff_t first, int vectors) {
  row_group rows;
  EACH(v) {
    rows.from[v] = x.rows[first + v];
    rows.to[v] = to[first + v];
    rows.centres[v] = v_float(how.centres ? how.centres[first + v] : 0);
    rows.factors[v] = v_float(how.factors[first + v]);
  }
  ptrdiff_t column = x.length >= SHORTEST_ALIGNED ? -(uintptr_t)rows.to[0] % VBYTES / sizeof(float) : 0;
  if (column) normalize_vectors(how, &rows, vectors, 0, column);
  for (; column + LANES <= x.length; column += LANES) normalize_vectors(how, &rows, vectors, column, LANES);
  if (column < x.length) normalize_vectors(how, &rows, vectors, column, x.length - column);
}

QK_INLINE void normalize_rows(qk_block x, qk_normalization how, char *const *to) {
  ptrdiff_t row = 0;
  for (; how.gain && row + ROWS_TOGETHER <= x.count; row += ROWS_TOGETHER)
    normalize_group(x, how, to, row, ROWS_TOGETHER);
  for (; row < x.count; row++) normalize_group(x, how, to, row, 1);
}

// The usual cases have loops without tests.
static void normalize(qk_block x, const qk_normalization *given, char *const *to) {
  const qk_normalization how = *given;
  if (how.centres && how.gain && how.bias) return normalize_rows(x, how, to);
  if (how.centres || how.bias) return normalize_rows(x, how, to);
  if (how.gain) return normalize_rows(x, (qk_normalization){.factors = how.factors, .gain = how.gain}, to);
  normalize_rows(x, (qk_normalization){.factors = how.factors}, to);
}

// Each of these has the short rows of LANES results, a lane each. It returns the factor that they still need.

QK_INLINE vf32 softmax_lanes(vf32 *values, ptrdiff_t length) {
  vf32 largest = values[0];
  for (ptrdiff_t i = 1; i < length; i++) largest = v_at_least(largest, values[i]);
  vf32 sum = v_float(0);
  for (ptrdiff_t i = 0; i < length; i++) {
    values[i] = power_of_two((values[i] - largest) * LOG2_E);
    sum += values[i];
  }
  return 1 / sum;
}

QK_INLINE vf32 norm_lanes(vf32 *values, ptrdiff_t length, bool centres, float epsilon) {
  vf32 sum = v_float(0);
  for (ptrdiff_t i = 0; centres && i < length; i++) sum += values[i];
  const vf32 mean = sum / (float)length;
  vf32 squares = v_float(0);
  for (ptrdiff_t i = 0; i < length; i++) {
    values[i] -= mean;
    squares = v_fma(values[i], values[i], squares);
  }
  return 1 / v_sqrt(squares / (float)length + epsilon);
}

static void transform_columns(qk_row_op op, qk_block x, const qk_normalization *how, float epsilon, char *const *to) {
  for (ptrdiff_t column = 0; column < x.length; column += LANES) {
    const ptrdiff_t count = QK_MIN(LANES, x.length - column);
    vf32 values[QK_SHORTEST_ALONG];
    values[0] = load_floats(x.rows[0], column, count);
    for (ptrdiff_t i = 1; i < x.count; i++) values[i] = load_floats(x.rows[i], column, count);
    const vf32 factor =
        op == QK_SOFTMAX ? softmax_lanes(values, x.count) : norm_lanes(values, x.count, op == QK_LAYER_NORM, epsilon);
    for (ptrdiff_t i = 0; i < x.count; i++) {
      vf32 value = values[i] * factor;
      if (how->gain) value *= how->gain[i];
      if (how->bias) value += how->bias[i];
      store_floats(to[i], column, count, value);
    }
  }
}

QK_INLINE void rotate_halves(const char *x, const char *cos, const char *sin, char *to, ptrdiff_t pairs,
                             ptrdiff_t first, ptrdiff_t count) {
  const vf32 a = load_floats(x, first, count);
  const vf32 b = load_floats(x, pairs + first, count);
  const vf32 c = load_floats(cos, first, count);
  const vf32 s = load_floats(sin, first, count);
  store_floats(to, first, count, a * c - b * s);
  store_floats(to, pairs + first, count, a * s + b * c);
}

// Each of up to LANES / 2 floats, twice.
QK_INLINE vf32 load_doubled(const char *row, ptrdiff_t first, ptrdiff_t count) {
  VECTOR(uint32_t, LANES / 2) half;
  const vf32 loaded = load_floats(row, first, count);
  memcpy(&half, &loaded, sizeof half);
  const vu64 wide = __builtin_convertvector(half, vu64);
  return (vf32)(wide | wide << 32);
}

QK_INLINE void rotate_neighbours(const char *x, const char *cos, const char *sin, char *to, ptrdiff_t first,
                                 ptrdiff_t count) {
  const vu64 pairs = (vu64)load_floats(x, 2 * first, 2 * count);
  const vf32 turned = (vf32)((pairs >> 32 | pairs << 32) ^ 0x80000000u);  // (-b, a)
  store_floats(to, 2 * first, 2 * count,
               (vf32)pairs * load_doubled(cos, first, count) + turned * load_doubled(sin, first, count));
}

static void rotate(qk_block x, const qk_rotation *how, char *const *to) {
  const ptrdiff_t pairs = how->pairs;
  const ptrdiff_t turning_bytes = 2 * pairs * sizeof(float);
  const ptrdiff_t resting_bytes = x.length * sizeof(float) - turning_bytes;
  for (ptrdiff_t row = 0; row < x.count; row++) {
    const char *from = x.rows[row];
    const char *cos = how->cos[row];
    const char *sin = how->sin[row];
    char *result = to[row];
    ptrdiff_t first = 0;
    if (how->interleaved) {
      for (; first + LANES / 2 <= pairs; first += LANES / 2)
        rotate_neighbours(from, cos, sin, result, first, LANES / 2);
      if (first < pairs) rotate_neighbours(from, cos, sin, result, first, pairs - first);
    } else {
      for (; first + LANES <= pairs; first += LANES) rotate_halves(from, cos, sin, result, pairs, first, LANES);
      if (first < pairs) rotate_halves(from, cos, sin, result, pairs, first, pairs - first);
    }
    if (resting_bytes && result != from) v_copy(result + turning_bytes, from + turning_bytes, resting_bytes);
  }
}
