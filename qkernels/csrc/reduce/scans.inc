// The ranges that arguments are checked against.

// Runs BODY with `type`, as a constant unless it is rare.
#define TYPE_CASE(name, ...) \
  case QK_##name: BODY(QK_##name); break;
#define FOR_TYPE(type) \
  switch (type) { \
    QK_COMMON_TYPES(TYPE_CASE) \
    default: BODY(qk_known_rare(type)); \
  }

// Lanes would drop the very bits that we are looking for.
static void scan_wide_integers(qk_scan *scan, const qk_stream *x, ptrdiff_t rows, ptrdiff_t cols) {
  qk_range range = scan->range;
  for (ptrdiff_t row = 0; row < rows; row++)
    for (ptrdiff_t col = 0; col < cols; col++) {
      int64_t value;
      memcpy(&value, x->data + row * x->row_stride + col * 8, 8);
      range = (qk_range){QK_MIN(range.low, value), QK_MAX(range.high, value)};
    }
  scan->range = range;
}

QK_INLINE void scan_rows(qk_scan *scan, qk_type type, const qk_stream *x, ptrdiff_t rows, ptrdiff_t cols) {
  if (type == QK_S64) return scan_wide_integers(scan, x, rows, cols);
  vi32 low = v_int(INT32_MAX), high = v_int(INT32_MIN);
  const int32_t kept_bits = qk_is_float(type) ? INT32_MAX : -1;
  // Repeating an element changes no extreme, so the end of a row overlaps what came before.
  for (const char *from = x->data; rows--; from += x->row_stride)
    for (ptrdiff_t col = 0; col < cols; col += cols < LANES ? 1 : LANES) {
      const vi32 lanes = cols < LANES ? splat_lanes(from + col * qk_size(type), type)
                                      : load_lanes(from + QK_MIN(col, cols - LANES) * qk_size(type), type);
      low = v_min(low, lanes & kept_bits);
      high = v_max(high, lanes & kept_bits);
    }
  scan->range = (qk_range){QK_MIN(scan->range.low, ~v_largest(~low)), QK_MAX(scan->range.high, v_largest(high))};
}

static void run_scan(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  qk_scan *scan = context.scan;
#define BODY(type) scan_rows(scan, type, streams, rows, streams[0].splat ? 1 : cols)
  FOR_TYPE(scan->type)
#undef BODY
}
