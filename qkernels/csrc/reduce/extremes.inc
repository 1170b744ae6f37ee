// choose_qparams: the extremes of groups, and from those their scales and zero points.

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

QK_INLINE extremes load_pairs(const char *highs, const char *lows, ptrdiff_t count) {
  return (extremes){load_some_lanes(highs, QK_S32, count), load_some_lanes(lows, QK_S32, count)};
}

// Into `count` adjacent pairs of accumulators.
QK_INLINE void accumulate(char *highs, char *lows, extremes e, ptrdiff_t count) {
  e = merge(e, load_pairs(highs, lows, count));
  store_some_lanes(highs, e.high, 4, count);
  store_some_lanes(lows, e.low, 4, count);
}

QK_INLINE void accumulate_one(char *high, char *low, int32_t its_high, uint32_t its_low) {
  *(int32_t *)high = QK_MAX(*(int32_t *)high, its_high);
  *(uint32_t *)low = QK_MAX(*(uint32_t *)low, its_low);
}

QK_INLINE extremes widen_by_row(extremes e, qk_type type, const char *from, ptrdiff_t cols, int32_t ahead) {
  ptrdiff_t col = 0;
  if (cols >= 8 * LANES) {
    extremes parts[4] = {widen(e, load_lanes(from, type), type)};
    // After that first vector, we may start again wherever loads stop straddling cache lines.
    for (col = -(uintptr_t)from % (LANES * qk_size(type)) / qk_size(type); col + 4 * LANES <= cols; col += 4 * LANES)
      QK_UNROLL for (int i = 0; i < 4; i++) {
        const char *at = from + (col + i * LANES) * qk_size(type);
        if (i * LANES * qk_size(type) % QK_LINE == 0 && ahead) __builtin_prefetch(at + ahead);
        parts[i] = widen(parts[i], load_lanes(at, type), type);
      }
    e = merge(merge(parts[0], parts[1]), merge(parts[2], parts[3]));
  }
  for (; col < cols; col += LANES) e = widen(e, load_some_lanes(from + col * qk_size(type), type, cols - col), type);
  return e;
}

QK_INLINE extremes merge_zipped(extremes a, extremes b, int size) {
  return merge((extremes){v_zip_low(a.high, b.high, size), v_zip_low(a.low, b.low, size)},
               (extremes){v_zip_high(a.high, b.high, size), v_zip_high(a.low, b.low, size)});
}

// Lane i of each 16 bytes gets a part of row i.
QK_INLINE extremes extremes_of_four_rows(qk_type type, const char *from, ptrdiff_t row_stride, ptrdiff_t cols) {
  enum { vectors = 4 };
  extremes e[4];
  const char *last = from + QK_MAX(cols - LANES, 0) * qk_size(type);
  EACH(i) e[i] = widen((extremes){0}, load_some_lanes(last + i * row_stride, type, cols), type);
  for (; from < last; from += LANES * qk_size(type))
    EACH(i) e[i] = widen(e[i], load_lanes(from + i * row_stride, type), type);
  return merge_zipped(merge_zipped(e[0], e[1], 4), merge_zipped(e[2], e[3], 4), 8);
}

// Short rows with adjacent accumulators: LANES of them are reduced together, into a lane each. Returns the rows done.
QK_INLINE ptrdiff_t extremes_of_short_rows(qk_type type, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_stream x = streams[0];
  for (ptrdiff_t row = 0; row + LANES <= rows; row += LANES) {
    extremes fours[LANES / 4], e = {0};
    for (int i = 0; i < LANES / 4; i++) {
      const char *from = x.data + (row + 4 * i) * x.row_stride;
      if (x.ahead) qk_prefetch_all(from + x.ahead, 4 * cols * qk_size(type));
      fours[i] = extremes_of_four_rows(type, from, x.row_stride, cols);
    }
    QK_UNROLL for (int part = 0; part < VBYTES; part += 16) e =
        merge(e, (extremes){v_load_apart((char *)&fours->high + part, sizeof *fours),
                            v_load_apart((char *)&fours->low + part, sizeof *fours)});
    accumulate(streams[1].data + 4 * row, streams[2].data + 4 * row, e, LANES);
  }
  return rows / LANES * LANES;
}

// Each row has one pair of accumulators, or all share one.
QK_INLINE void extremes_of_rows(qk_type type, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_stream x = streams[0];
  const ptrdiff_t apart = streams[1].row_stride;
  if (x.splat) cols = 1;
  extremes e = {0};
  for (ptrdiff_t row =
           apart == 4 && cols < (x.ahead ? 4 : 8) * LANES ? extremes_of_short_rows(type, streams, rows, cols) : 0;
       row < rows; row++) {
    e = widen_by_row(e, type, x.data + row * x.row_stride, cols, x.ahead);
    if (!apart && row + 1 < rows) continue;
    accumulate_one(streams[1].data + row * apart, streams[2].data + row * apart, v_largest(e.high),
                   v_largest(e.low ^ INT32_MIN) ^ INT32_MIN);
    e = (extremes){0};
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
      const ptrdiff_t offset = (v * LANES + lane) % cols * 4;
      accumulate_one(streams[1].data + offset, streams[2].data + offset, e.high[lane], e.low[lane]);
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
      extremes e = {0};
      for (ptrdiff_t r = row; r < QK_MIN(rows, row + together); r++) {
        const char *from = x.data + r * x.row_stride + col * x.step;
        e = widen(e, x.splat ? splat_lanes(from, type) : load_some_lanes(from, type, count), type);
      }
      accumulate(high + col * 4, low + col * 4, e, count);
    }
  }
}

static void run_extremes(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  if (!streams[1].splat && streams[1].step != 4) {  // accumulators that lie apart: each element becomes a row
    for (; rows--; qk_next_row(streams, 3)) {
      qk_stream turned[3];
      for (int i = 0; i < 3; i++) turned[i] = (qk_stream){streams[i].data, 0, streams[i].step, .splat = true};
      run_extremes(context, turned, cols, 1);
    }
    return;
  }
#define BODY(type) \
  streams[1].splat ? extremes_of_rows(type, streams, rows, cols) : extremes_of_columns(type, streams, rows, cols)
  FOR_TYPE(*context.element_type)
#undef BODY
}

QK_INLINE extremes load_extremes(const qk_extremes *found, ptrdiff_t first, ptrdiff_t count) {
  extremes e = {0};
  for (int copy = 0; copy < found->copies; copy++) {
    const char *highs = found->data + 2 * copy * found->pitch + 4 * first;
    e = merge(e, load_pairs(highs, highs + found->pitch, count));
  }
  return e;
}

// The largest power of two that is not above a normal float.
QK_INLINE vf32 leading_power(vf32 value) { return (vf32)((vi32)value & QK_FLOAT32_EXPONENT_MASK); }

static bool fit_ranges(const qk_extremes *found, qk_type code, qk_range codes, qk_fit fit, float *scales,
                       char *zero_points) {
  const bool symmetric = fit != QK_ASYMMETRIC;
  const float lowest = (float)codes.low, highest = (float)codes.high, steps = highest - lowest;
  const float half_steps =
      qk_is_float(code) ? qk_largest_small_float(qk_small_float_of(code)) : (float)((codes.high - codes.low) / 2);
  const float middle = (float)((codes.low + codes.high + 1) >> 1);
  const int size = qk_size(code);
  const int stored_bits = (int)(qk_type_range(code).high - qk_type_range(code).low);
  vi32 finite = v_int(-1);
  for (ptrdiff_t i = 0; i < found->count; i += LANES) {
    const ptrdiff_t lanes = QK_MIN(LANES, found->count - i);
    const extremes e = load_extremes(found, i, lanes);
    // Without negative values, the unsigned maximum is the highest value again.
    const vf32 high = (vf32)e.high, low = (vf32)(e.low & e.low >> 31), width = high - low;
    finite &= (high < __builtin_inff()) & (low > -__builtin_inff());
    vf32 scale = symmetric ? v_at_least(high, -low) / half_steps : width / steps;
    if (!v_all_differ(scale < __builtin_inff(), 0))
      scale = v_select_f(scale < __builtin_inff(), scale, (high / 2 - low / 2) / (steps / 2));
    scale = v_select_f(width == 0, v_float(1), v_at_least(scale, v_float(0x1p-126f)));
    if (fit == QK_POWER_OF_TWO) {
      const vf32 power = leading_power(v_at_least(high, -low)) / leading_power(v_float(half_steps));
      scale = v_at_least(power, v_float(0x1p-127f));
    }
    const vf32 zero_point = symmetric ? v_float(middle) : v_at_most(lowest - low / scale, v_float(highest));
    const vi32 rounded = v_round(zero_point) & stored_bits;
    const vi32 packed = size == 1 ? v_pack_u8((vi32[4]){rounded}) : v_pack_u16(rounded, rounded);
    store_some_lanes(scales + i, (vi32)scale, 4, lanes);
    size == 1 ? store_some_lanes(zero_points + i, packed, 1, lanes)
              : store_some_lanes(zero_points + 2 * i, packed, 2, lanes);
  }
  return v_all_differ(finite, 0);
}
