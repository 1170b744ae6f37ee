// Few rows, as in decoding. The time goes into reading the cache, so the usual types are read where they lie.

enum { ROWS_AT_ONCE = 4, KEYS_AT_ONCE = REGISTERS / 8, VALUE_VECTORS = REGISTERS / 8 };

// Keys or values, in whole vectors.
typedef struct {
  const char *data;
  ptrdiff_t stride;
  qk_type type;
  ptrdiff_t count, width;
  const char *upcoming;  // what the next product will read, for prefetching
  ptrdiff_t upcoming_stride;
} cache_block;

#define EACH_ROW QK_UNROLL for (int r = 0; r < rows; r++)

QK_INLINE vf32 cached_floats(qk_type type, const char *row, ptrdiff_t column) {
  return lanes_as_float(load_lanes(row + column * qk_size(type), type), type);
}

// The products of each row with some keys from `first` on, lane by lane. `queries` are `stride` apart.
QK_INLINE void multiply_keys(int rows, qk_type type, cache_block keys, ptrdiff_t first, const float *queries,
                             ptrdiff_t stride, vi32 (*to)[4], int place) {
  enum { vectors = KEYS_AT_ONCE };
  const char *row[vectors];
  vf32 sum[ROWS_AT_ONCE][vectors];
  EACH_ROW EACH(v) sum[r][v] = v_float(0);
  EACH(v) row[v] = keys.data + QK_MIN(first + v, keys.count - 1) * keys.stride;
  const char *upcoming = keys.upcoming + first * keys.upcoming_stride;
  ptrdiff_t column = 0;
  do {
    // This covers the same keys, if they are adjacent.
    QK_UNROLL for (int line = 0; line < vectors * LANES * qk_size(type); line += QK_LINE) {
      __builtin_prefetch(upcoming + column * vectors * qk_size(type) + line);
    }
    vf32 k[vectors];
    EACH(v) k[v] = cached_floats(type, row[v], column);
    EACH_ROW EACH(v) sum[r][v] = v_fma(k[v], floats_at(queries + r * stride + column), sum[r][v]);
    column += LANES;
  } while (column < keys.width);
  EACH_ROW EACH(v) to[r][place + v] = (vi32)sum[r][v];
}

QK_INLINE void score_keys(int rows, qk_type type, cache_block keys, const float *queries, ptrdiff_t stride,
                          float (*scores)[QK_KEY_BLOCK]) {
  vi32 fours[ROWS_AT_ONCE][QK_KEY_BLOCK / 4];
  for (ptrdiff_t first = 0; first < qk_round_up(keys.count, LANES); first += 4) {
    vi32 products[ROWS_AT_ONCE][4];
    QK_UNROLL for (int i = 0; i < 4; i += KEYS_AT_ONCE)
        multiply_keys(rows, type, keys, first + i, queries, stride, products, i);
    EACH_ROW fours[r][first / 4] = reduce_four(FLOAT_SUM, products[r]);
  }
  for (ptrdiff_t first = 0; first < keys.count; first += LANES)
    EACH_ROW v_store(&scores[r][first], join_fours(FLOAT_SUM, &fours[r][first / 4]));
}

QK_INLINE void mix_columns(int rows, int vectors, qk_type type, cache_block values, ptrdiff_t column,
                           float (*weights)[QK_KEY_BLOCK], const float *fading, float *totals, ptrdiff_t stride) {
  vf32 sum[ROWS_AT_ONCE][VALUE_VECTORS];
  EACH_ROW EACH(v) sum[r][v] = v_float(0);
  for (ptrdiff_t key = 0; key < values.count; key++) {
    const char *upcoming = values.upcoming + key * values.upcoming_stride + column * qk_size(type);
    QK_UNROLL for (int line = 0; line < vectors * LANES * qk_size(type); line += QK_LINE)
        __builtin_prefetch(upcoming + line);
    vf32 value[VALUE_VECTORS];
    EACH(v) value[v] = cached_floats(type, values.data + key * values.stride, column + v * LANES);
    EACH_ROW EACH(v) sum[r][v] = v_fma(value[v], v_float(weights[r][key]), sum[r][v]);
  }
  EACH_ROW EACH(v) {
    float *total = totals + r * stride + column + v * LANES;
    put_floats(total, v_fma(floats_at(total), v_float(fading[r]), sum[r][v]));
  }
}

QK_INLINE void mix_values(int rows, qk_type type, cache_block values, float (*weights)[QK_KEY_BLOCK],
                          const float *fading, float *totals, ptrdiff_t stride) {
  ptrdiff_t column = 0;
  for (; column + VALUE_VECTORS * LANES <= values.width; column += VALUE_VECTORS * LANES)
    mix_columns(rows, VALUE_VECTORS, type, values, column, weights, fading, totals, stride);
  for (; column < values.width; column += LANES)
    mix_columns(rows, 1, type, values, column, weights, fading, totals, stride);
}

// Calls `function` with the number of rows and the block's type as constants.
#define WITH_TYPE(function, rows, block, ...) \
  if (block.type == QK_F16) return function(rows, QK_F16, block, __VA_ARGS__); \
  if (block.type == QK_BF16) return function(rows, QK_BF16, block, __VA_ARGS__); \
  if (block.type == QK_S8) return function(rows, QK_S8, block, __VA_ARGS__); \
  return function(rows, QK_F32, block, __VA_ARGS__);
#define WITH_FORM(function, ...) \
  switch (rows) { \
    case 1: WITH_TYPE(function, 1, __VA_ARGS__) \
    case 2: WITH_TYPE(function, 2, __VA_ARGS__) \
    case 3: WITH_TYPE(function, 3, __VA_ARGS__) \
    default: WITH_TYPE(function, ROWS_AT_ONCE, __VA_ARGS__) \
  }

static void score_any_keys(ptrdiff_t rows, cache_block keys, const float *queries, ptrdiff_t stride,
                           float (*scores)[QK_KEY_BLOCK]) {
  WITH_FORM(score_keys, keys, queries, stride, scores)
}

static void mix_any_values(ptrdiff_t rows, cache_block values, float (*weights)[QK_KEY_BLOCK], const float *fading,
                           float *totals, ptrdiff_t stride) {
  WITH_FORM(mix_values, values, weights, fading, totals, stride)
}

static cache_block find_block(const qk_slab *slab, qk_interval keys, ptrdiff_t width, float *buffer, bool needs_copy) {
  const bool has_kernel = slab->type == QK_F32 || slab->type == QK_F16 || slab->type == QK_BF16 || slab->type == QK_S8;
  const ptrdiff_t count = keys.end - keys.start;
  if (has_kernel && !needs_copy && slab->column_stride == qk_size(slab->type) && width % LANES == 0)
    return (cache_block){slab->data + keys.start * slab->row_stride, slab->row_stride, slab->type, count, width};
  read_rows(slab, keys, width, buffer);
  return (cache_block){(const char *)buffer, padded(width) * sizeof(float), QK_F32, count, padded(width)};
}

// Turns a row's scores into weights. Returns the factor by which its earlier ones fade.
static float find_weights(const qk_head *head, ptrdiff_t row, qk_interval keys, const float *key_scales,
                          const float *value_scales, float *scores, qk_contribution *so_far) {
  _Alignas(QK_LINE) float mask[QK_KEY_BLOCK];
  const ptrdiff_t count = keys.end - keys.start;
  if (head->mask.data) read_mask(head, row, keys, mask);
  const qk_interval visible = qk_visible_keys(head, row);
  for (ptrdiff_t i = 0; i < count; i += LANES) {
    const vf32 score = floats_at(scores + i) * floats_at(key_scales + i);
    put_floats(scores + i, head->mask.data ? apply_mask(score, floats_at(mask + i)) : score);
  }
  for (ptrdiff_t i = 0; i < QK_MIN(visible.start - keys.start, count); i++) scores[i] = -INFINITY;
  for (ptrdiff_t i = QK_MAX(0, QK_MIN(visible.end - keys.start, count)); i < padded(count); i++) scores[i] = -INFINITY;

  const float earlier = so_far->largest[row];
  vf32 largest = v_float(earlier);
  for (ptrdiff_t i = 0; i < count; i += LANES) largest = v_at_least(largest, floats_at(scores + i));
  // Integers have the order of floats once the negative ones are flipped.
  const int32_t key = v_largest((vi32)largest ^ ((vi32)largest >> 31 & INT32_MAX));
  const vf32 centre = (vf32)v_int(key ^ (key >> 31 & INT32_MAX));
  vf32 sum = v_float(0);
  for (ptrdiff_t i = 0; i < count; i += LANES) {
    const vf32 weight = power_of_two(floats_at(scores + i) - centre);
    put_floats(scores + i, weigh(weight, floats_at(value_scales + i)));
    sum += weight;
  }
  const float fading = power_of_two(earlier - centre)[0];
  so_far->largest[row] = centre[0];
  so_far->weight[row] = so_far->weight[row] * fading + v_sum_f(sum);
  return fading;
}

static void attend_few(const qk_head *head, qk_interval all, qk_contribution *to, char *scratch) {
  const qk_attention *job = head->job;
  const ptrdiff_t rows = head->rows;
  const ptrdiff_t width = padded(job->width);
  const ptrdiff_t value_width = padded(job->value_width);
  float *queries = take_floats(&scratch, rows * width);
  float *buffer = take_floats(&scratch, QK_KEY_BLOCK * QK_MAX(width, value_width));
  _Alignas(QK_LINE) float scores[QK_FEW_ROWS][QK_KEY_BLOCK], key_scales[QK_KEY_BLOCK], value_scales[QK_KEY_BLOCK];
  float fading[QK_FEW_ROWS];
  for (ptrdiff_t row = 0; row < rows; row++) {
    read_query(head, row, queries + row * width);
    to->largest[row] = -FLT_MAX;
    to->weight[row] = 0;
  }
  memset(to->values, 0, rows * value_width * sizeof(float));
  const qk_interval seen_by_all = {qk_visible_keys(head, rows - 1).start, qk_visible_keys(head, 0).end};

  for (ptrdiff_t start = all.start; start < all.end; start += QK_KEY_BLOCK) {
    const qk_interval keys = {start, QK_MIN(start + QK_KEY_BLOCK, all.end)};
    cache_block block = find_block(&head->k, keys, job->width, buffer, false);
    block.upcoming = head->v.data + start * head->v.row_stride;
    block.upcoming_stride = head->v.row_stride;
    for (ptrdiff_t row = 0; row < rows; row += ROWS_AT_ONCE)
      score_any_keys(rows - row, block, queries + row * width, width, scores + row);

    const bool hides_some = head->mask.data || keys.start < seen_by_all.start || keys.end > seen_by_all.end;
    block = find_block(&head->v, keys, job->value_width, buffer, hides_some);
    block.upcoming = head->k.data + keys.end * head->k.row_stride;
    block.upcoming_stride = head->k.row_stride;
    read_scales(&head->k_scale, keys, key_scales);
    read_scales(&head->v_scale, keys, value_scales);
    if (hides_some) move_faults_to_scales(buffer, block.count, value_width, value_scales);
    for (ptrdiff_t row = 0; row < rows; row++)
      fading[row] = find_weights(head, row, keys, key_scales, value_scales, scores[row], to);
    for (ptrdiff_t row = 0; row < rows; row += ROWS_AT_ONCE)
      mix_any_values(rows - row, block, scores + row, fading + row, to->values + row * value_width, value_width);
  }
}
