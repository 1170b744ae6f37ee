// The tile kernel, for every engine, method and shape.

QK_INLINE void multiply_lanes(form f, partial_sum *sum, vi32 x, vi32 w) {
  if (f.kind == FLOATS) {
    sum->real = v_fma((vf32)x, (vf32)w, sum->real);
    PIN(sum->real);
    return;
  }
#ifdef MULTIPLIES_BYTES
  if (f.kind == BYTES) sum->integer = multiply_bytes(sum->integer, x, w);
#endif
  if (f.kind == WORDS) sum->integer = multiply_words(sum->integer, x, w);
  PIN(sum->integer);
}

QK_INLINE void load_line(form f, const char **line, vi32 *w) {
  EACH_VECTOR w[v] = v_load_once(*line + v * VBYTES);
  *line += f.vectors * VBYTES;
}

QK_INLINE void dense_step(form f, sums sum, const char *const *windows, ptrdiff_t offset, vi32 *w) {
#ifdef SPLITS_WORDS
  if (f.kind == WORDS) {
    EACH_VECTOR w[v] = pair_words(w[v], w[v] >> 16);
    EACH_ROW EACH_VECTOR sum[r][v].integer = dot_words(sum[r][v].integer, w[v], (const int32_t *)(windows[r] + offset));
    return;
  }
#endif
  EACH_ROW {
    vi32 x = v_splat(windows[r] + offset, 4);
    PIN(x);
    EACH_VECTOR multiply_lanes(f, &sum[r][v], x, w[v]);
  }
}

QK_INLINE void sum_dense_windows(form f, const qk_window_tile *tile, sums sum, const char *const *windows,
                                 ptrdiff_t first_row) {
  const char *line = tile->lines;
  const ptrdiff_t next_step = tile->next_step;
  const char *next = tile->next_lines + (size_t)first_row / QK_WINDOW_ROWS * tile->steps * next_step;
  const ptrdiff_t *offset = tile->offsets;
  const ptrdiff_t *end = offset + tile->steps;
  do {
    vi32 w[QK_WINDOW_VECTORS];
    load_line(f, &line, w);
    __builtin_prefetch(next, 0, 2);
    if (f.kind == WORDS && f.vectors * VBYTES > 2 * QK_LINE)
      __builtin_prefetch(next + QK_LINE, 0, 2);  // Winograd has few rows
    next += next_step;
    dense_step(f, sum, windows, *offset, w);
  } while (++offset < end);
}

QK_INLINE void sum_narrow_groups(form f, const qk_window_tile *tile, sums sum, const char *const *windows) {
  const char *line = tile->lines;
  const vi32 first_selection = v_load(tile->selection) + tile->first_lane;
  const ptrdiff_t steps_per_tap = tile->steps_per_tap;
  const ptrdiff_t *offset = tile->offsets;
  const ptrdiff_t *end = offset + tile->steps;
  do {
    vi32 x[QK_WINDOW_ROWS];
    EACH_ROW x[r] = v_load_once(windows[r] + *offset);
    const char *tap_end = line + steps_per_tap * VBYTES;
    vi32 selection = first_selection;
    do {
      vi32 w;
      load_line(f, &line, &w);
      EACH_ROW multiply_lanes(f, &sum[r][0], v_permute(x[r], selection), w);
      selection += 1;
    } while (line < tap_end);
    offset += steps_per_tap;
  } while (offset < end);
}

// Each load has one tap of many channels. Interleaving them gives each lane several taps of one channel.
QK_INLINE void depthwise_step(form f, sums sum, const char *const *windows, const ptrdiff_t *offsets, const vi32 *w) {
  const int taps = f.kind;
  EACH_ROW {
    QK_UNROLL for (int first = 0; first < f.vectors; first += taps) {
      vi32 x[BYTES];
      QK_UNROLL for (int tap = 0; tap < taps; tap++) x[tap] =
          v_load_once(windows[r] + offsets[tap] + first / taps * VBYTES);
      v_interleave(4 / taps, taps, x);
      QK_UNROLL for (int i = 0; i < taps; i++) multiply_lanes(f, &sum[r][first + i], x[i], w[first + i]);
    }
  }
}

// Squares of 3, 5 or 7 taps leave one over. One shuffle gives each lane its channel of all four vectors, and the
// weights of each vector are 0 for the other three.
QK_INLINE void lone_tap_step(form f, sums sum, const char *const *windows, ptrdiff_t offset, const vi32 *w) {
  static const uint8_t transposition[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  EACH_ROW {
    const vi32 x = v_shuffle_bytes(v_load(windows[r] + offset), v_load_apart((const char *)transposition, 0));
    EACH_VECTOR multiply_lanes(f, &sum[r][v], x, w[v]);
  }
}

QK_INLINE void sum_depthwise(form f, const qk_window_tile *tile, sums sum, const char *const *windows) {
  const bool has_lone_tap = f.kind == BYTES && tile->ends_in_lone_tap;
  const char *line = tile->lines;
  const ptrdiff_t *offsets = tile->offsets;
  vi32 w[QK_WINDOW_VECTORS];
  for (const ptrdiff_t *end = offsets + (tile->steps - has_lone_tap) * f.kind; offsets < end; offsets += f.kind) {
    load_line(f, &line, w);
    depthwise_step(f, sum, windows, offsets, w);
  }
  if (!has_lone_tap) return;
  load_line(f, &line, w);
  lone_tap_step(f, sum, windows, *offsets, w);
}

// Each filter has a vector of sums, which are then reduced to its lane of the row's first vector.
QK_INLINE void sum_few_filters(form f, const qk_window_tile *tile, const ending *end, sums sum,
                               const char *const *windows) {
  const char *line = tile->lines;
  for (const ptrdiff_t *offset = tile->offsets; offset < tile->offsets + tile->steps; offset++) {
    vi32 w[QK_WINDOW_VECTORS];
    load_line(f, &line, w);
    EACH_ROW {
      const vi32 x = v_load_once(windows[r] + *offset);
      EACH_VECTOR multiply_lanes(f, &sum[r][v], x, w[v]);
    }
  }
  const reduction how = f.kind == FLOATS ? FLOAT_SUM : INTEGER_SUM;
  EACH_ROW {
    vi32 by_filter[QK_WINDOW_VECTORS] = {0};
    EACH_VECTOR by_filter[v] = f.kind == FLOATS ? (vi32)sum[r][v].real : sum[r][v].integer;
    vi32 totals = reduce_four(how, by_filter);
    QK_UNROLL for (int pieces = VBYTES / 16; pieces > 1; pieces /= 2) {
      totals = combine(how, v_zip_pieces(totals, totals, 0), v_zip_pieces(totals, totals, 1));
    }
    sum[r][0] = (partial_sum){.integer = totals + end->starts[0], .real = (vf32)totals};
  }
}

QK_INLINE void run_tile(form f, const qk_window_tile *tile, const ending *end, ptrdiff_t first_row) {
  // What the compiler could carry from one tile to the next would only take registers from the loops.
  OPAQUE(tile);
  OPAQUE(end);
  OPAQUE(first_row);
  const char *windows[QK_WINDOW_ROWS];
  EACH_ROW {
    windows[r] = tile->x + tile->positions[first_row + r];
    OPAQUE(windows[r]);
  }
  sums sum;
  if (f.kind == FLOATS) {
    EACH_SUM(real, v_float(0));
  } else {
    EACH_SUM(integer, f.method == QK_FEW_FILTERS ? v_int(0) : end->starts[v]);
  }
  if (f.method == QK_DENSE_WINDOWS) sum_dense_windows(f, tile, sum, windows, first_row);
  if (f.method == QK_NARROW_GROUPS) sum_narrow_groups(f, tile, sum, windows);
  if (f.method == QK_DEPTHWISE) sum_depthwise(f, tile, sum, windows);
  if (f.method == QK_FEW_FILTERS) {
    sum_few_filters(f, tile, end, sum, windows);
    f.vectors = 1;
  }
  if (f.kind != FLOATS) EACH_SUM(integer, sum[r][v].integer);
  char *to = tile->totals + first_row * tile->totals_stride;
  if (f.kind != FLOATS && tile->codes) return store_codes(f, tile, end, sum, to);
  store_totals(f, tile, end, sum, to);
}

// The rows go in order, because each may overwrite the start of the next one's totals.
QK_INLINE void run_tiles(kind kind, qk_conv_method method, int vectors, const qk_window_tile *tile) {
  const bool loads_vectors = method == QK_DEPTHWISE || method == QK_FEW_FILTERS;
  const int tall = loads_vectors ? 0 : QK_WINDOW_ROWS;
  const int middling = loads_vectors && vectors > 1 ? REGISTERS / 8 : 4;
  ending end;
  prepare_ending((form){kind, method, 1, vectors}, tile, &end);
  ptrdiff_t row = 0;
  // Two or three rows would be slow on their own, so they share with a tall tile.
  for (; tall && tile->count - row >= tall && (tile->count - row) / 2 != middling; row += tall)
    run_tile((form){kind, method, tall, vectors}, tile, &end, row);
  for (; tile->count - row >= middling; row += middling)
    run_tile((form){kind, method, middling, vectors}, tile, &end, row);
  for (; row < tile->count; row++) run_tile((form){kind, method, 1, vectors}, tile, &end, row);
}
