// The arithmetic of many rows. Each lane is one query, so keys and values are broadcast as they are, and a softmax
// needs no work across lanes. A line is a lane for each query of a tile.

enum { TILE_VECTORS = REGISTERS / 8, TILE_LANES = TILE_VECTORS * LANES };

typedef float line[TILE_LANES];

// From rows of lanes to their columns. `rows` is a multiple of LANES, and `columns` of 4.
static void transpose(const float *from, ptrdiff_t from_stride, ptrdiff_t rows, ptrdiff_t columns, float *to,
                      ptrdiff_t to_stride) {
  for (ptrdiff_t row = 0; row < rows; row += LANES) {
    for (ptrdiff_t column = 0; column < columns; column += 4) {
      vi32 square[4];
      QK_UNROLL for (int i = 0; i < 4; i++) {
        square[i] =
            v_load_apart((const char *)(from + (row + i) * from_stride + column), 4 * from_stride * sizeof(float));
      }
      v_transpose_squares(sizeof(float), square);
      QK_UNROLL for (int i = 0; i < 4; i++) v_store(to + (column + i) * to_stride + row, square[i]);
    }
  }
}

// For each row r: to[r] = to[r] * fading + factors * the sum over i of scalars[r * row_step + i * depth_step] *
// lines[i]. A scalar or a lane is a float, or two words. Without `fading`, the result starts as 0.
typedef struct {
  const float *scalars;
  ptrdiff_t row_step, depth_step;
  const line *lines;
  ptrdiff_t rows, depth;  // `rows` is even
  const float *fading;
  const float *factors;  // for words only
  line *to;
} tile_product;

QK_INLINE void multiply_rows(bool in_words, int rows, int vectors, const tile_product *p, ptrdiff_t first_row,
                             int lane) {
  vi32 whole[6][TILE_VECTORS];
  vf32 real[6][TILE_VECTORS];
  EACH_ROW EACH(v) {
    whole[r][v] = v_int(0);
    real[r][v] = v_float(0);
  }
  const float *scalars = p->scalars + first_row * p->row_step;
  const ptrdiff_t row_step = p->row_step;
  const ptrdiff_t depth_step = p->depth_step;
  const line *end = p->lines + p->depth;
  for (const line *next = p->lines; next < end; next++, scalars += depth_step) {
    vi32 lanes[TILE_VECTORS];
    EACH(v) lanes[v] = v_load_once(*next + lane + v * LANES);
    EACH_ROW EACH(v) {
#ifdef HAS_WORDS
      if (in_words) {
        whole[r][v] = dot_words(whole[r][v], lanes[v], (const int32_t *)scalars + r * row_step);
        PIN(whole[r][v]);
      }
#endif
      if (!in_words) real[r][v] = v_fma((vf32)lanes[v], v_float(scalars[r * row_step]), real[r][v]);
    }
  }
  line *to = p->to + first_row;
  const float *fading = p->fading;
  EACH(v) {
    const int at = lane + v * LANES;
    if (in_words) EACH_ROW real[r][v] = v_to_float(whole[r][v]) * floats_at(p->factors + at);
    if (fading) EACH_ROW real[r][v] = v_fma(floats_at(to[r] + at), floats_at(fading + at), real[r][v]);
    EACH_ROW put_floats(to[r] + at, real[r][v]);
  }
}

QK_INLINE void multiply_vectors(bool in_words, int vectors, const tile_product *p, int lane) {
  ptrdiff_t row = 0;
  for (; p->rows - row >= 6 && p->rows - row != 8; row += 6) multiply_rows(in_words, 6, vectors, p, row, lane);
  for (; p->rows - row >= 4; row += 4) multiply_rows(in_words, 4, vectors, p, row, lane);
  if (row < p->rows) multiply_rows(in_words, 2, vectors, p, row, lane);
}

QK_INLINE void multiply_lanes(bool in_words, const tile_product *p, int lanes) {
  if (lanes == TILE_LANES) return multiply_vectors(in_words, TILE_VECTORS, p, 0);
  for (int lane = 0; lane < lanes; lane += LANES) multiply_vectors(in_words, 1, p, lane);
}

static __attribute__((noinline)) void multiply_floats(const tile_product *p, int lanes) {
  multiply_lanes(false, p, lanes);
}

#ifdef HAS_WORDS
static __attribute__((noinline)) void multiply_pairs(const tile_product *p, int lanes) {
  multiply_lanes(true, p, lanes);
}

// The largest word of which so many products fit int32.
QK_INLINE float largest_word(ptrdiff_t terms) { return floorf(sqrtf(0x1p31f / (float)terms)) - 2; }

static const float LEAST_PEAK = 0x1p-110f;  // keeps the factors finite

// Turns each two lines into one of words, with a scale for each lane, which NaN or inf spoils.
static void lower_lines(line *lines, ptrdiff_t count, int lanes, float largest, float *scales) {
  for (int lane = 0; lane < lanes; lane += LANES) {
    vi32 peak = (vi32)v_float(LEAST_PEAK);
    QK_UNROLL_4 for (ptrdiff_t i = 0; i < count; i++) peak = v_max(peak, v_load(lines[i] + lane) & INT32_MAX);
    const vf32 factor = largest / (vf32)peak;
    put_floats(scales + lane, (vf32)peak * (1 / largest));
    for (ptrdiff_t i = 0; i < count; i += 2) {
      const vi32 first = v_round(floats_at(lines[i] + lane) * factor);
      v_store(lines[i / 2] + lane, pair_words(first, v_round(floats_at(lines[i + 1] + lane) * factor)));
    }
  }
}

// The factor that turns a key's row into words. This multiplies its scale by the reverse.
QK_INLINE float lowering_factor(const float *row, ptrdiff_t width, float largest, float *scale) {
  const float peak =
      (qk_constant){.integer = QK_MAX(peak_of(row, width), (qk_constant){.real = LEAST_PEAK}.integer)}.real;
  *scale *= peak / largest;
  return largest / peak;
}

// Neighbours along the width make a pair. Each row keeps its place.
static void lower_keys(float *rows, ptrdiff_t count, ptrdiff_t width, float *scales) {
  const float largest = largest_word(width);
  for (ptrdiff_t key = 0; key < count; key++, rows += width) {
    const float factor = lowering_factor(rows, width, largest, scales + key);
    for (ptrdiff_t i = 0; i < width; i += LANES) {
      const vi32 rounded = v_round(floats_at(rows + i) * factor);
      store_some_lanes(rows + i / 2, v_pack_s16(rounded, rounded), sizeof(int16_t), LANES);
    }
  }
}

// Neighbouring keys make a pair, in the row of the first.
static void lower_values(float *rows, ptrdiff_t count, ptrdiff_t width, float *scales) {
  const float largest = largest_word(QK_KEY_BLOCK);
  for (ptrdiff_t key = 0; key < count; key += 2, rows += 2 * width) {
    const float first = lowering_factor(rows, width, largest, scales + key);
    const float second = lowering_factor(rows + width, width, largest, scales + key + 1);
    for (ptrdiff_t i = 0; i < width; i += LANES)
      v_store(rows + i,
              pair_words(v_round(floats_at(rows + i) * first), v_round(floats_at(rows + width + i) * second)));
  }
}
#endif
