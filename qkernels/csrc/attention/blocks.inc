// Reads rows and blocks of keys, of any type and layout, as float32.

QK_INLINE vf32 floats_at(const float *from) { return (vf32)v_load(from); }
QK_INLINE void put_floats(float *to, vf32 values) { v_store(to, (vi32)values); }
QK_INLINE ptrdiff_t padded(ptrdiff_t width) { return qk_round_up(width, QK_PADDED_WIDTH); }
QK_INLINE float *take_floats(char **next, ptrdiff_t count) { return qk_take(next, count * sizeof(float)); }

// A mask's truth values become what they add to a score.
QK_INLINE vf32 as_floats(vi32 lanes, qk_type type) {
  return type == QK_BOOL ? (vf32)((lanes == 0) & (vi32)v_float(-INFINITY)) : lanes_as_float(lanes, type);
}

QK_INLINE void read_typed(qk_type type, const char *from, ptrdiff_t stride, ptrdiff_t count, float *to) {
  const int size = qk_size(type);
  ptrdiff_t i = 0;
  for (; stride == size && i + LANES <= count; i += LANES)
    put_floats(to + i, as_floats(load_lanes(from + i * size, type), type));
  for (; i < padded(count); i += LANES) {
    vi32 gathered[2] = {0};
    for (ptrdiff_t lane = 0; lane < QK_MIN(LANES, count - i); lane++)
      memcpy((char *)gathered + lane * size, from + (i + lane) * stride, size);
    put_floats(to + i, as_floats(load_lanes(gathered, type), type));
  }
}

// Heads that one projection has made lie side by side, in short rows far apart, which no CPU fetches ahead by itself.
// So reading a row of one head fetches that of the next.
QK_INLINE void prefetch_next_head(const qk_slab *slab, const char *row, ptrdiff_t width) {
  if (qk_abs(slab->head_stride) >= qk_abs(slab->row_stride)) return;
  for (ptrdiff_t line = 0; line < width * qk_size(slab->type); line += QK_LINE)
    __builtin_prefetch(row + slab->head_stride + line, 0, 2);
}

// This pads the row with zero elements.
static void read_floats(qk_type type, const char *from, ptrdiff_t stride, ptrdiff_t count, float *to) {
  switch (type) {
    case QK_F32: return read_typed(QK_F32, from, stride, count, to);
    case QK_F16: return read_typed(QK_F16, from, stride, count, to);
    case QK_BF16: return read_typed(QK_BF16, from, stride, count, to);
    case QK_F64: return read_typed(QK_F64, from, stride, count, to);
    case QK_S8: return read_typed(QK_S8, from, stride, count, to);
    case QK_E4M3: return read_typed(QK_E4M3, from, stride, count, to);
    case QK_BOOL: return read_typed(QK_BOOL, from, stride, count, to);
    default: return read_typed(qk_known_rare(type), from, stride, count, to);
  }
}

static void read_rows(const qk_slab *slab, qk_interval keys, ptrdiff_t width, float *to) {
  for (ptrdiff_t key = keys.start; key < keys.end; key++, to += padded(width)) {
    const char *row = slab->data + key * slab->row_stride;
    prefetch_next_head(slab, row, width);
    read_floats(slab->type, row, slab->column_stride, width, to);
  }
}

// For a whole block.
static void read_scales(const qk_slab *scales, qk_interval keys, float *to) {
  for (int i = 0; i < QK_KEY_BLOCK; i += LANES) put_floats(to + i, v_float(1));
  if (scales->data)
    read_floats(scales->type, scales->data + keys.start * scales->row_stride, scales->row_stride, keys.end - keys.start,
                to);
}

static void read_mask(const qk_head *head, ptrdiff_t row, qk_interval keys, float *to) {
  const qk_slab *mask = &head->mask;
  const char *from = qk_query_row(head, mask, row) + keys.start * mask->column_stride;
  read_floats(mask->type, from, mask->column_stride, keys.end - keys.start, to);
}

// With the scale, and in units of ln 2, so that a weight is a power of two.
static void read_query(const qk_head *head, ptrdiff_t row, float *to) {
  const qk_attention *job = head->job;
  const char *query = qk_query_row(head, &head->q, row);
  prefetch_next_head(&head->q, query, job->width);
  read_floats(head->q.type, query, head->q.column_stride, job->width, to);
  for (ptrdiff_t i = 0; i < padded(job->width); i += LANES)
    put_floats(to + i, floats_at(to + i) * (job->scale * LOG2_E));
}

// The bits of the largest magnitude, or of a NaN.
QK_INLINE int32_t peak_of(const float *values, ptrdiff_t count) {
  vi32 peak = {0};
  for (ptrdiff_t i = 0; i < count; i += LANES) peak = v_max(peak, v_load(values + i) & INT32_MAX);
  return v_largest(peak);
}

enum { INFINITY_BITS = 0x7f800000 };

// A weight of 0 would not stop NaN or inf in a hidden key's values. So those move to its scale, which `weigh` stops.
static void move_faults_to_scales(float *values, ptrdiff_t keys, ptrdiff_t width, float *scales) {
  if (peak_of(values, keys * width) < INFINITY_BITS) return;
  for (ptrdiff_t key = 0; key < keys; key++, values += width) {
    if (peak_of(values, width) < INFINITY_BITS) continue;
    memset(values, 0, width * sizeof *values);
    scales[key] = NAN;
  }
}

QK_INLINE vf32 weigh(vf32 weight, vf32 value_scale) { return (vf32)((vi32)(weight * value_scale) & (weight != 0)); }

// Minus infinity hides a key whatever its score. Any other value is added, however low.
QK_INLINE vf32 apply_mask(vf32 score, vf32 mask) {
  return v_select_f(mask == -INFINITY, mask, score + at_least(mask * LOG2_E, -FLT_MAX));
}
