// Products with at most QK_THIN_N columns, which would leave most of a tile's lanes idle. Here the lanes run along K.
// They run in float32, which holds the sum of a chunk of bytes exactly.

__attribute__((unused)) static void convert_thin(const char *codes, int length, bool is_signed, float *weights) {
  convert(&(qk_lowering){.type = is_signed ? QK_S8 : QK_U8}, length, codes, weights, true);
}

QK_INLINE vi32 partial_dot(const int32_t *x, const float *weights, int length) {
  vf32 sum[4] = {0};
  int i = 0;
  for (; i + 4 * LANES <= length; i += 4 * LANES) {
    QK_UNROLL for (int v = 0; v < 4; v++) {
      sum[v] = v_fma((vf32)v_load(x + i + v * LANES), (vf32)v_load(weights + i + v * LANES), sum[v]);
    }
  }
  for (; i < length; i += LANES) {
    const ptrdiff_t count = QK_MIN(length - i, LANES);
    const vi32 lanes = load_some_lanes((const char *)(x + i), QK_F32, count);
    sum[0] = v_fma((vf32)lanes, (vf32)load_some_lanes((const char *)(weights + i), QK_F32, count), sum[0]);
  }
  return (vi32)((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

__attribute__((unused)) static void multiply_thin(const qk_thin_product *product) {
  for (ptrdiff_t first = 0; first < product->rows; first += QK_CHUNK_SEGMENTS) {
    for (int column = 0; column < product->n; column++) {
      partials dots;
      dots.count = (int)QK_MIN(QK_CHUNK_SEGMENTS, product->rows - first);
      for (int r = 0; r < dots.count; r++)
        dots.vectors[r] = partial_dot(product->x[first + r].lanes, product->weights[column], product->length);
      float sums[QK_CHUNK_SEGMENTS];
      reduce_partials(FLOAT_SUM, &dots, sums);
      for (int r = 0; r < dots.count; r++) {
        char *address = product->totals + (first + r) * product->totals_stride + column * sizeof(float);
        qk_constant total = {0};
        if (!product->starts) memcpy(&total, address, sizeof total);
        if (product->exact) {
          total.integer += (int32_t)sums[r];
        } else {
          total.real += sums[r];
        }
        memcpy(address, &total, sizeof total);
      }
    }
  }
}
