// Products with a matrix of at most QK_SMALL_K by QK_SHEET, for which lowering a row would take longer than multiplying
// it. They run in float32, which holds the sums of so few bytes exactly.

QK_INLINE void convert_rows(qk_type type, qk_plain codes, int k, float *weights) {
  for (int row = 0; row < k; row++) {
    for (int column = 0; column < codes.columns; column += LANES) {
      const vi32 lanes = load_some_lanes(codes.data + row * codes.k_stride + column, type, codes.columns - column);
      v_store(weights + row * QK_SHEET + column, (vi32)v_to_float(lanes));
    }
  }
}

__attribute__((unused)) static void convert_small(qk_plain codes, int k, bool is_signed, float *weights) {
  if (codes.column_stride == 1 && is_signed) return convert_rows(QK_S8, codes, k, weights);
  if (codes.column_stride == 1) return convert_rows(QK_U8, codes, k, weights);
  for (int row = 0; row < k; row++) {
    for (int column = 0; column < codes.columns; column++) {
      const char code = codes.data[row * codes.k_stride + column * codes.column_stride];
      weights[row * QK_SHEET + column] = is_signed ? (float)(int8_t)code : (float)(uint8_t)code;
    }
  }
}

QK_INLINE void multiply_small_tile(form f, const qk_small_product *product, const char *x, ptrdiff_t x_stride,
                                   int column, char *totals) {
  vf32 sum[QK_TILE_ROWS][MOST_VECTORS];
  EACH_ROW EACH_VECTOR sum[r][v] = v_float(0);
  for (int k = 0; k < product->k; k++) {
    EACH_VECTOR {
      const vf32 w = (vf32)v_load(product->weights + k * QK_SHEET + column + v * LANES);
      EACH_ROW sum[r][v] = v_fma(w, (vf32)v_splat(x + r * x_stride + k * sizeof(float), sizeof(float)), sum[r][v]);
    }
  }
  EACH_ROW EACH_VECTOR {
    const int first = column + v * LANES;
    const vi32 total = product->exact ? v_round(sum[r][v]) : (vi32)sum[r][v];
    char *to = totals + r * product->totals_stride + first * sizeof(float);
    store_some_lanes(to, total, sizeof(float), QK_MIN(product->n - first, LANES));
  }
}

QK_INLINE void multiply_small_rows(int rows, const qk_small_product *product, const char *x, ptrdiff_t x_stride,
                                   char *totals) {
  int column = 0;
  for (; product->n - column > LANES; column += 2 * LANES)
    multiply_small_tile((form){.rows = rows, .vectors = 2}, product, x, x_stride, column, totals);
  if (column < product->n)
    multiply_small_tile((form){.rows = rows, .vectors = 1}, product, x, x_stride, column, totals);
}

__attribute__((unused)) static void multiply_small(const qk_small_product *given) {
  enum { TILE_ROWS = 4, ROWS_AT_ONCE = 32 };
  const qk_small_product product = *given;
  const qk_lowering how = {.type = product.type, .subtracted = product.zero_point};
  const bool rows_adjoin = product.x_stride == product.k * qk_size(product.type);
  float converted[ROWS_AT_ONCE * QK_SMALL_K + 2 * LANES];
  for (ptrdiff_t first = 0; first < product.rows; first += ROWS_AT_ONCE) {
    const int rows = (int)QK_MIN(ROWS_AT_ONCE, product.rows - first);
    const char *x = product.x + first * product.x_stride;
    ptrdiff_t x_stride = product.x_stride;
    if (product.type != QK_F32) {
      if (rows_adjoin) convert(&how, rows * product.k, x, converted, true);
      for (int r = 0; !rows_adjoin && r < rows; r++)
        convert(&how, product.k, x + r * x_stride, converted + r * product.k, true);
      x = (const char *)converted;
      x_stride = product.k * sizeof(float);
    }
    char *totals = product.totals + first * product.totals_stride;
    int row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
      multiply_small_rows(TILE_ROWS, &product, x + row * x_stride, x_stride, totals + row * product.totals_stride);
    for (; row < rows; row++)
      multiply_small_rows(1, &product, x + row * x_stride, x_stride, totals + row * product.totals_stride);
  }
}
