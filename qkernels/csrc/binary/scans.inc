// Reductions: the ranges that arguments are checked against, and the extremes behind choose_qparams.

// Calls `body` with `type` as a constant.
#define TYPE_CASE(name, ...) \
  case QK_##name: BODY(QK_##name); break;
#define FOR_TYPE(type) \
  switch (type) { \
    QK_TYPES(TYPE_CASE) \
    default: break; \
  }

QK_INLINE void scan_row(qk_scan *scan, qk_type type, const char *from, ptrdiff_t cols) {
  if (type == QK_S64) {  // its lanes would drop the very bits that we are looking for
    qk_range range = scan->range;
    for (ptrdiff_t col = 0; col < cols; col++) {
      int64_t value;
      memcpy(&value, from + col * 8, 8);
      range = (qk_range){QK_MIN(range.low, value), QK_MAX(range.high, value)};
    }
    scan->range = range;
    return;
  }
  vi32 low = v_int(INT32_MAX), high = v_int(INT32_MIN);
  const int32_t kept_bits = qk_is_float(type) ? INT32_MAX : -1;
  // Repeating an element changes no extreme, so the end of a row overlaps what came before.
  for (ptrdiff_t col = 0; col < cols; col += cols < LANES ? 1 : LANES) {
    const vi32 lanes = cols < LANES ? splat_lanes(from + col * qk_size(type), type)
                                    : load_lanes(from + QK_MIN(col, cols - LANES) * qk_size(type), type);
    low = v_min(low, lanes & kept_bits);
    high = v_max(high, lanes & kept_bits);
  }
  scan->range = (qk_range){QK_MIN(scan->range.low, ~v_largest(~low)), QK_MAX(scan->range.high, v_largest(high))};
}

static void run_scan(const void *state, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  qk_scan *scan = (qk_scan *)state;
#define BODY(type) scan_row(scan, type, streams[0].data, streams[0].splat ? 1 : cols)
  for (; rows--; qk_next_row(streams, 1)) FOR_TYPE(scan->type)
#undef BODY
}

typedef struct {
  vi32 high, low;
} extremes;

QK_INLINE extremes widen(extremes e, vi32 lanes, qk_type type) {
  const vi32 bits = (vi32)lanes_as_float(lanes, type);
  return (extremes){v_max(e.high, bits), v_max_unsigned(e.low, bits)};
}

QK_INLINE extremes merge(extremes a, extremes b) {
  return (extremes){v_max(a.high, b.high), v_max_unsigned(a.low, b.low)};
}

// Each row has one pair of accumulators.
QK_INLINE void extremes_of_rows(qk_type type, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_stream x = streams[0], highs = streams[1], lows = streams[2];
  if (x.splat) cols = 1;
  for (ptrdiff_t row = 0; row < rows; row++) {
    const char *from = x.data + row * x.row_stride;
    extremes e = {0};
    ptrdiff_t col = 0;
    if (cols >= 8 * LANES) {
      extremes parts[4] = {widen(e, load_lanes(from, type), type)};
      // After that first vector, we may start again wherever loads stop straddling cache lines.
      for (col = -(uintptr_t)from % (LANES * qk_size(type)) / qk_size(type); col + 4 * LANES <= cols; col += 4 * LANES)
        QK_UNROLL for (int i = 0; i < 4; i++) {
          const char *at = from + (col + i * LANES) * qk_size(type);
          if (i * LANES * qk_size(type) % QK_LINE == 0 && x.ahead) __builtin_prefetch(at + x.ahead);
          parts[i] = widen(parts[i], load_lanes(at, type), type);
        }
      e = merge(merge(parts[0], parts[1]), merge(parts[2], parts[3]));
    }
    for (; col < cols; col += LANES) e = widen(e, load_some_lanes(from + col * qk_size(type), type, cols - col), type);
    int32_t *high = (int32_t *)(highs.data + row * highs.row_stride);
    uint32_t *low = (uint32_t *)(lows.data + row * lows.row_stride);
    const int32_t row_high = v_largest(e.high);
    const uint32_t row_low = (uint32_t)(v_largest(e.low ^ INT32_MIN) ^ INT32_MIN);
    *high = QK_MAX(*high, row_high);
    *low = QK_MAX(*low, row_low);
  }
}

// A few adjacent channels: LANES rows are `cols` whole vectors, whose lanes keep their channel. Returns the rows done.
QK_INLINE ptrdiff_t extremes_of_channels(qk_type type, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const ptrdiff_t done = rows / LANES * LANES;
  for (ptrdiff_t v = 0; v < cols; v++) {
    extremes e = {0};
    for (ptrdiff_t row = 0; row < done; row += LANES)
      e = widen(e, load_lanes(streams[0].data + (row * cols + v * LANES) * qk_size(type), type), type);
    for (int lane = 0; lane < LANES; lane++) {
      int32_t *high = (int32_t *)streams[1].data + (v * LANES + lane) % cols;
      uint32_t *low = (uint32_t *)streams[2].data + (v * LANES + lane) % cols;
      *high = QK_MAX(*high, e.high[lane]);
      *low = QK_MAX(*low, (uint32_t)e.low[lane]);
    }
  }
  return done;
}

// Each column has one. Rows that share accumulators go eight at a time, to save loading and storing them.
QK_INLINE void extremes_of_columns(qk_type type, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_stream x = streams[0], highs = streams[1], lows = streams[2];
  const ptrdiff_t together = highs.row_stride ? 1 : 8;
  const bool few_channels =
      cols < LANES && rows >= 256 && !highs.row_stride && !x.splat && x.row_stride == cols * x.step;
  for (ptrdiff_t row = few_channels ? extremes_of_channels(type, streams, rows, cols) : 0; row < rows;
       row += together) {
    char *high = highs.data + row * highs.row_stride, *low = lows.data + row * lows.row_stride;
    for (ptrdiff_t col = 0; col < cols; col += LANES) {
      const ptrdiff_t count = QK_MIN(cols - col, LANES);
      extremes e = {load_some_lanes(high + col * 4, QK_S32, count), load_some_lanes(low + col * 4, QK_S32, count)};
      for (ptrdiff_t r = row; r < QK_MIN(rows, row + together); r++) {
        const char *from = x.data + r * x.row_stride + col * x.step;
        e = widen(e, x.splat ? splat_lanes(from, type) : load_some_lanes(from, type, count), type);
      }
      v_copy(high + col * 4, (const char *)&e.high, count * 4);
      v_copy(low + col * 4, (const char *)&e.low, count * 4);
    }
  }
}

static void run_extremes(const void *type, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  if (!streams[1].splat && streams[1].step != 4) {  // accumulators that lie apart: each element becomes a row
    for (; rows--; qk_next_row(streams, 3)) {
      qk_stream turned[3];
      for (int i = 0; i < 3; i++) turned[i] = (qk_stream){streams[i].data, 0, streams[i].step, .splat = true};
      run_extremes(type, turned, cols, 1);
    }
    return;
  }
#define BODY(type) \
  streams[1].splat ? extremes_of_rows(type, streams, rows, cols) : extremes_of_columns(type, streams, rows, cols)
  FOR_TYPE(*(const qk_type *)type)
#undef BODY
}
