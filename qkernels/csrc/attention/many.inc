// Many rows, as in a prompt. Each block of keys is read once, and all the tiles of rows then meet it in turn.

// Some rows, and what they have gathered so far.
typedef struct {
  line *queries, *totals;  // a line for each column
  float *largest, *weight, *query_scales;
  ptrdiff_t first_row;
  int rows, lanes;  // the latter fills whole vectors
  qk_interval seen_by_any, seen_by_all;
} query_tile;

typedef struct {
  const qk_head *head;
  ptrdiff_t width, value_width;  // padded
  // The current block. A key that pads it to an even count is all zeros.
  qk_interval keys;
  float *key_rows, *value_rows;
  _Alignas(QK_LINE) float key_scales[QK_KEY_BLOCK], value_scales[QK_KEY_BLOCK];
  bool has_scales;
  line *scores, *masks;
  float *spare;  // for rows on their way to or from lines
} block_state;

QK_INLINE void start_tile(bool in_words, query_tile *tile, const block_state *s, char **scratch) {
  const qk_head *head = s->head;
  tile->lanes = (int)qk_round_up(tile->rows, LANES);
  tile->queries = (line *)take_floats(scratch, s->width * TILE_LANES);
  tile->totals = (line *)take_floats(scratch, s->value_width * TILE_LANES);
  tile->largest = take_floats(scratch, TILE_LANES);
  tile->weight = take_floats(scratch, TILE_LANES);
  tile->query_scales = take_floats(scratch, TILE_LANES);
  const qk_interval first = qk_visible_keys(head, tile->first_row);
  const qk_interval last = qk_visible_keys(head, tile->first_row + tile->rows - 1);
  tile->seen_by_any = (qk_interval){first.start, last.end};
  tile->seen_by_all = (qk_interval){last.start, first.end};
  for (int row = 0; row < tile->rows; row++) read_query(head, tile->first_row + row, s->spare + row * s->width);
  memset(s->spare + tile->rows * s->width, 0, (tile->lanes - tile->rows) * s->width * sizeof(float));
  transpose(s->spare, s->width, tile->lanes, s->width, tile->queries[0], TILE_LANES);
#ifdef HAS_WORDS
  if (in_words) lower_lines(tile->queries, s->width, tile->lanes, largest_word(s->width), tile->query_scales);
#endif
  for (int lane = 0; lane < tile->lanes; lane += LANES) {
    put_floats(tile->largest + lane, v_float(-FLT_MAX));
    put_floats(tile->weight + lane, v_float(0));
    for (ptrdiff_t column = 0; column < s->value_width; column++) put_floats(tile->totals[column] + lane, v_float(0));
  }
}

static void finish_tile(const query_tile *tile, const block_state *s) {
  const qk_head *head = s->head;
  const ptrdiff_t width = head->job->value_width;
  transpose(tile->totals[0], TILE_LANES, s->value_width, tile->lanes, s->spare, s->value_width);
  for (int row = 0; row < tile->rows; row++) {
    const float factor = tile->weight[row] == 0 ? 0 : 1 / tile->weight[row];
    char *out = qk_query_row(head, &head->out, tile->first_row + row);
    for (ptrdiff_t i = 0; i < width; i += LANES) {
      const vf32 mean = floats_at(s->spare + row * s->value_width + i) * factor;
      store_some_lanes(out + i * sizeof(float), (vi32)mean, sizeof(float), QK_MIN(LANES, width - i));
    }
  }
}

QK_INLINE void read_block(bool in_words, block_state *s, bool hides_some) {
  const qk_head *head = s->head;
  const ptrdiff_t count = s->keys.end - s->keys.start;
  read_rows(&head->k, s->keys, head->job->width, s->key_rows);
  read_rows(&head->v, s->keys, head->job->value_width, s->value_rows);
  if (count % 2) {
    memset(s->key_rows + count * s->width, 0, s->width * sizeof(float));
    memset(s->value_rows + count * s->value_width, 0, s->value_width * sizeof(float));
  }
  read_scales(&head->k_scale, s->keys, s->key_scales);
  read_scales(&head->v_scale, s->keys, s->value_scales);
  s->has_scales = in_words || hides_some || head->k_scale.data || head->v_scale.data;
  if (hides_some && !in_words) move_faults_to_scales(s->value_rows, count, s->value_width, s->value_scales);
#ifdef HAS_WORDS
  if (in_words) lower_keys(s->key_rows, count + count % 2, s->width, s->key_scales);
  if (in_words) lower_values(s->value_rows, count, s->value_width, s->value_scales);
#endif
}

static void mask_scores(const query_tile *tile, const block_state *s, qk_interval keys) {
  const qk_head *head = s->head;
  const ptrdiff_t count = keys.end - keys.start;
  const bool is_shared = !head->mask.head_stride && !head->mask.row_stride;
  for (int row = 0; row < (is_shared ? 1 : tile->lanes); row++)
    read_mask(head, tile->first_row + QK_MIN(row, tile->rows - 1), keys, s->spare + row * QK_KEY_BLOCK);
  if (!is_shared) transpose(s->spare, QK_KEY_BLOCK, tile->lanes, qk_round_up(count, 4), s->masks[0], TILE_LANES);
  for (ptrdiff_t key = 0; key < count; key++) {
    if (is_shared && s->spare[key] == 0) continue;
    for (int lane = 0; lane < tile->lanes; lane += LANES) {
      const vf32 mask = is_shared ? v_float(s->spare[key]) : floats_at(s->masks[key] + lane);
      put_floats(s->scores[key] + lane, apply_mask(floats_at(s->scores[key] + lane), mask));
    }
  }
}

static void hide_by_position(const query_tile *tile, const block_state *s, qk_interval keys) {
  _Alignas(QK_LINE) int32_t starts[TILE_LANES] = {0}, ends[TILE_LANES] = {0};
  const int group = (int)QK_MIN(s->head->group, TILE_LANES);
  for (int row = 0; row < tile->rows;) {
    const qk_interval visible = qk_visible_keys(s->head, tile->first_row + row);
    const ptrdiff_t left = s->head->group - (row ? 0 : tile->first_row % s->head->group);
    for (const ptrdiff_t end = QK_MIN(row + QK_MIN(left, group), tile->rows); row < end; row++) {
      starts[row] = (int32_t)QK_MAX(0, QK_MIN(visible.start - keys.start, QK_KEY_BLOCK));
      ends[row] = (int32_t)QK_MAX(0, QK_MIN(visible.end - keys.start, QK_KEY_BLOCK));
    }
  }
  for (int key = 0; key < keys.end - keys.start; key++) {
    if (keys.start + key >= tile->seen_by_all.start && keys.start + key < tile->seen_by_all.end) continue;
    for (int lane = 0; lane < tile->lanes; lane += LANES) {
      const vi32 is_seen = (key >= v_load(starts + lane)) & (key < v_load(ends + lane));
      put_floats(s->scores[key] + lane, v_select_f(is_seen, floats_at(s->scores[key] + lane), v_float(-INFINITY)));
    }
  }
}

// The scores become weights. Scales that are NULL have been applied, or are all 1.
QK_INLINE void weigh_vectors(int vectors, int lane, const query_tile *tile, line *scores, ptrdiff_t count,
                             const float *key_scales, const float *value_scales, float *fading) {
  vf32 largest[TILE_VECTORS], sum[TILE_VECTORS];
  EACH(v) largest[v] = floats_at(tile->largest + lane + v * LANES);
  for (ptrdiff_t key = 0; key < count; key++) {
    EACH(v) {
      const vf32 score = floats_at(scores[key] + lane + v * LANES);
      largest[v] = v_at_least(largest[v], key_scales ? score * key_scales[key] : score);
    }
  }
  EACH(v) sum[v] = v_float(0);
  for (ptrdiff_t key = 0; key < count; key++) {
    EACH(v) {
      float *at = scores[key] + lane + v * LANES;
      const vf32 weight = power_of_two((key_scales ? floats_at(at) * key_scales[key] : floats_at(at)) - largest[v]);
      put_floats(at, value_scales ? weigh(weight, v_float(value_scales[key])) : weight);
      sum[v] += weight;
    }
  }
  EACH(v) {
    const int at = lane + v * LANES;
    const vf32 faded = power_of_two(floats_at(tile->largest + at) - largest[v]);
    put_floats(fading + at, faded);
    put_floats(tile->largest + at, largest[v]);
    put_floats(tile->weight + at, v_fma(floats_at(tile->weight + at), faded, sum[v]));
  }
}

static void weigh_scores(const query_tile *tile, line *scores, ptrdiff_t count, const float *key_scales,
                         const float *value_scales, float *fading) {
  if (tile->lanes < TILE_LANES) {
    for (int lane = 0; lane < tile->lanes; lane += LANES)
      weigh_vectors(1, lane, tile, scores, count, key_scales, value_scales, fading);
  } else if (key_scales && value_scales) {
    weigh_vectors(TILE_VECTORS, 0, tile, scores, count, key_scales, value_scales, fading);
  } else if (value_scales) {
    weigh_vectors(TILE_VECTORS, 0, tile, scores, count, NULL, value_scales, fading);
  } else {
    weigh_vectors(TILE_VECTORS, 0, tile, scores, count, NULL, NULL, fading);
  }
}

QK_INLINE void multiply_tile(bool in_words, const tile_product *product, int lanes) {
#ifdef HAS_WORDS
  if (in_words) return multiply_pairs(product, lanes);
#endif
  multiply_floats(product, lanes);
}

QK_INLINE void meet_block(bool in_words, const query_tile *tile, const block_state *s) {
  const qk_interval keys = {s->keys.start, QK_MIN(s->keys.end, qk_round_up(tile->seen_by_any.end, 2))};
  if (keys.end <= QK_MAX(keys.start, tile->seen_by_any.start)) return;
  const ptrdiff_t count = keys.end - keys.start;
  const ptrdiff_t even_count = count + count % 2;
  const int per_lane = in_words ? 2 : 1;
  const tile_product scoring = {.scalars = s->key_rows,
                                .row_step = s->width,
                                .depth_step = 1,
                                .lines = tile->queries,
                                .rows = even_count,
                                .depth = s->width / per_lane,
                                .factors = tile->query_scales,
                                .to = s->scores};
  multiply_tile(in_words, &scoring, tile->lanes);

  const bool hides_by_position = keys.start < tile->seen_by_all.start || keys.end > tile->seen_by_all.end;
  const float *key_scales = s->has_scales ? s->key_scales : NULL;
  if (key_scales && (hides_by_position || s->head->mask.data)) {
    for (ptrdiff_t key = 0; key < count; key++)
      for (int lane = 0; lane < tile->lanes; lane += LANES)
        put_floats(s->scores[key] + lane, floats_at(s->scores[key] + lane) * key_scales[key]);
    key_scales = NULL;
  }
  if (s->head->mask.data) mask_scores(tile, s, keys);
  if (hides_by_position) hide_by_position(tile, s, keys);
  _Alignas(QK_LINE) float fading[TILE_LANES], weight_scales[TILE_LANES];
  weigh_scores(tile, s->scores, count, key_scales, s->has_scales ? s->value_scales : NULL, fading);
  if (count % 2) memset(s->scores[count], 0, sizeof(line));
#ifdef HAS_WORDS
  if (in_words) lower_lines(s->scores, even_count, tile->lanes, largest_word(QK_KEY_BLOCK), weight_scales);
#endif
  const tile_product mixing = {.scalars = s->value_rows,
                               .row_step = 1,
                               .depth_step = per_lane * s->value_width,
                               .lines = s->scores,
                               .rows = s->value_width,
                               .depth = even_count / per_lane,
                               .fading = fading,
                               .factors = weight_scales,
                               .to = tile->totals};
  multiply_tile(in_words, &mixing, tile->lanes);
}

QK_INLINE void attend_many(bool in_words, const qk_head *head, qk_interval rows, char *scratch) {
  block_state s;
  s.head = head;
  s.width = padded(head->job->width);
  s.value_width = padded(head->job->value_width);
  s.key_rows = take_floats(&scratch, QK_KEY_BLOCK * s.width);
  s.value_rows = take_floats(&scratch, QK_KEY_BLOCK * s.value_width);
  s.scores = (line *)take_floats(&scratch, QK_KEY_BLOCK * TILE_LANES);
  s.masks = (line *)take_floats(&scratch, QK_KEY_BLOCK * TILE_LANES);
  s.spare = take_floats(&scratch, TILE_LANES * QK_MAX(QK_MAX(s.width, s.value_width), QK_KEY_BLOCK));
  query_tile tiles[QK_MOST_QUERIES / TILE_LANES];
  int count = 0;
  for (ptrdiff_t row = rows.start; row < rows.end; row += TILE_LANES, count++) {
    tiles[count].first_row = row;
    tiles[count].rows = (int)QK_MIN(TILE_LANES, rows.end - row);
    start_tile(in_words, &tiles[count], &s, &scratch);
  }
  // Blocks start at the same keys whichever rows share them, so that threads cannot change a result.
  const qk_interval seen_by_any = {tiles[0].seen_by_any.start, tiles[count - 1].seen_by_any.end};
  const qk_interval seen_by_all = {tiles[count - 1].seen_by_all.start, tiles[0].seen_by_all.end};
  const ptrdiff_t end = QK_MIN(head->job->keys, qk_round_up(seen_by_any.end, 2));
  for (ptrdiff_t start = seen_by_any.start / QK_KEY_BLOCK * QK_KEY_BLOCK; start < end; start += QK_KEY_BLOCK) {
    s.keys = (qk_interval){start, QK_MIN(start + QK_KEY_BLOCK, end)};
    read_block(in_words, &s, head->mask.data || start < seen_by_all.start || s.keys.end > seen_by_all.end);
    for (int i = 0; i < count; i++) meet_block(in_words, &tiles[i], &s);
  }
  for (int i = 0; i < count; i++) finish_tile(&tiles[i], &s);
}

static void attend_many_in_floats(const qk_head *head, qk_interval rows, char *scratch) {
  attend_many(false, head, rows, scratch);
}

#ifdef HAS_WORDS
static void attend_many_in_words(const qk_head *head, qk_interval rows, char *scratch) {
  attend_many(true, head, rows, scratch);
}
#endif
