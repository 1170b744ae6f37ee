// quantize and dequantize for short rows that follow each other in memory, each with its own scale and zero point.
// Spreading those over the elements would cost as much as the work, so each vector broadcasts its own.

enum { ROWS_AT_ONCE = 128 };

// A quantizer for each row.
typedef struct {
  vi32 scale[ROWS_AT_ONCE / LANES], factor[ROWS_AT_ONCE / LANES], addend[ROWS_AT_ONCE / LANES],
      zero_point[ROWS_AT_ONCE / LANES];
} row_quantizers;

QK_INLINE vi32 row_parameters(const qk_stream *stream, qk_type type, ptrdiff_t row, ptrdiff_t count) {
  const char *at = stream->data + row * stream->row_stride;
  if (stream->ahead) __builtin_prefetch(at + 2048);
  if (type == QK_F32 && stream->row_stride && count >= LANES) return v_load(at);
  return stream->row_stride ? load_some_lanes(at, type, count) : splat_lanes(at, type);
}

static void prepare_rows(const qk_groups *groups, const qk_stream *streams, ptrdiff_t first, int count,
                         row_quantizers *to) {
  for (int i = 0; i * LANES < count; i++) {
    const ptrdiff_t row = first + i * LANES, left = count - i * LANES;
    const vi32 zero_point = groups->zero_point
                                ? row_parameters(&streams[groups->zero_point], groups->zero_point_type, row, left)
                                : v_int(0);
    const quantizer q =
        prepare_quantizer((vf32)row_parameters(&streams[groups->scale], groups->scale_type, row, left),
                          qk_is_float(groups->zero_point_type) ? v_round((vf32)zero_point) : zero_point);
    to->scale[i] = (vi32)q.scale, to->factor[i] = (vi32)q.factor, to->addend[i] = (vi32)q.addend,
    to->zero_point[i] = q.zero_point;
  }
}

#define OF_ROW(member, i) v_splat((const int32_t *)all->member + row[i], 4)
#define FOUR(member) \
  (vf32[]){(vf32)OF_ROW(member, 0), (vf32)OF_ROW(member, 1), (vf32)OF_ROW(member, 2), (vf32)OF_ROW(member, 3)}

// Returns the bytes, saturated to int8 or uint8.
QK_INLINE vi32 quantize_plainly(const vi32 *value, bool is_signed, const row_quantizers *all, const size_t row[4]) {
  enum { vectors = 4 };
  vi32 fixed[4];
  if (!estimate_four(value, FOUR(factor), FOUR(addend), TIE_WINDOW, fixed))
    EACH(i) fixed[i] = to_top_half(quantize_exactly(value[i], (vf32)OF_ROW(scale, i), OF_ROW(zero_point, i)));
  return v_pack_top_halves(fixed, is_signed);
}

// Likewise, for small floats and for the other roundings.
QK_INLINE vi32 quantize_by_dividing(vi32 *value, bool is_signed, const qk_groups *groups, const row_quantizers *all,
                                    const size_t row[4]) {
  enum { vectors = 4 };
  EACH(i) value[i] = (vi32)((vf32)value[i] / (vf32)OF_ROW(scale, i));
  if (qk_is_small_float(groups->to)) {
    EACH(i) value[i] = encode_small_float((vf32)value[i], groups->to);
  } else {
    EACH(i) value[i] = add_small_i(v_round_small(whole((vf32)value[i], groups->rule.rounding)), OF_ROW(zero_point, i));
  }
  return is_signed ? v_pack_s8(value) : v_pack_u8(value);
}

QK_INLINE vi32 in_every_byte(int64_t value) { return (vi32)((vu8){0} + (uint8_t)value); }

QK_INLINE vi32 keep_within(vi32 bytes, bool is_signed, const qk_groups *groups) {
  const vi32 low = in_every_byte(groups->rule.codes.low);
  const vi32 high = in_every_byte(groups->rule.codes.high);
  const qk_range all = qk_type_range(groups->to);
  const vi32 clamped = is_signed ? v_max_S8(v_min_S8(bytes, high), low) : v_max_U8(v_min_U8(bytes, high), low);
  return clamped & in_every_byte(all.high - all.low);
}

// What the kernel is compiled for. A rare type of codes is not a constant.
typedef struct {
  qk_type from, to;
  bool quantizes;
  bool divides;
} conversion;

QK_INLINE void convert_four(conversion how, const qk_groups *groups, char *result, const char *at,
                            const row_quantizers *all, const size_t row[4], bool past_cache) {
  enum { vectors = 4 };
  vi32 value[4];
  EACH(i) value[i] = LANES_AT(i, how.from);
  if (!how.quantizes) {
    if (!qk_is_float(how.from))
      EACH(i) value[i] = (vi32)v_to_float(value[i] - OF_ROW(zero_point, i));
    EACH(i) value[i] = (vi32)((vf32)value[i] * (vf32)OF_ROW(scale, i));
    return store_block(result, value, vectors, how.to, past_cache, false);
  }
  const bool is_signed = how.to == QK_S8;
  vi32 bytes = how.divides ? quantize_by_dividing(value, is_signed, groups, all, row)
                           : quantize_plainly(value, is_signed, all, row);
  if (!qk_is_small_float(groups->to)) bytes = keep_within(bytes, is_signed, groups);
  past_cache ? v_stream(result, bytes) : v_store(result, bytes);
}
#undef FOUR
#undef OF_ROW

QK_INLINE void convert_groups(conversion how, const qk_groups *given, const qk_stream *streams, ptrdiff_t rows,
                              ptrdiff_t cols) {
  const qk_groups groups = *given;  // which stores then cannot change
  const qk_type from = how.from;
  const qk_type to = how.to;
  const bool is_common = !how.divides && !qk_is_rare(from);
  const size_t per_row = cols / LANES, reciprocal = (1 << 26) / per_row + 1;
  const ptrdiff_t ahead = streams[groups.source].ahead;
  const char *source = streams[groups.source].data;
  char *result = streams[0].data;
  const bool past_cache = qk_streams_row(&streams[0], result);
  const int32_t relay = streams[groups.source].relay;
  row_quantizers all;
  for (ptrdiff_t first = 0; first < rows; first += ROWS_AT_ONCE) {
    const int count = (int)QK_MIN(ROWS_AT_ONCE, rows - first);
    const size_t total = count * per_row;
    prepare_rows(given, streams, first, count, &all);
    size_t v = 0;
#define ROW(i) ((v + (i)) * reciprocal >> 26)
#define CONVERT(...) \
  for (; v + 4 <= total; v += 4, source += 4 * LANES * qk_size(from), result += 4 * LANES * qk_size(to)) { \
    if (ahead) qk_prefetch_stream(source + ahead, 4 * LANES * qk_size(from), relay); \
    convert_four(how, &groups, result, source, &all, (size_t[]){__VA_ARGS__}, past_cache); \
  }
    if (is_common && per_row % 4 == 0) CONVERT(ROW(0), ROW(0), ROW(0), ROW(0))
    if (per_row == 2) CONVERT(v / 2, v / 2, v / 2 + 1, v / 2 + 1)
    if (is_common && per_row == 1) CONVERT(v, v + 1, v + 2, v + 3)
    CONVERT(ROW(0), ROW(1), ROW(2), ROW(3))
    if (v == total) continue;
    vi32 padded[4];
    v_pad(padded, 4, source, total % 4 * LANES * qk_size(from));
    convert_four(how, &groups, (char *)padded, (const char *)padded, &all,
                 (size_t[]){ROW(0), ROW(QK_MIN(1, total - v - 1)), ROW(total - v - 1), ROW(0)}, false);
    v_copy(result, (const char *)padded, total % 4 * LANES * qk_size(to));
#undef CONVERT
#undef ROW
  }
}

QK_INLINE void convert_with(qk_type real, const qk_groups *groups, const qk_stream *streams, ptrdiff_t rows,
                            ptrdiff_t cols) {
#define CONVERT(...) return convert_groups((conversion){__VA_ARGS__}, groups, streams, rows, cols)
  if (groups->to == real) {
    if (groups->from == QK_S8) CONVERT(QK_S8, real);
    if (groups->from == QK_U8) CONVERT(QK_U8, real);
    if (groups->from == QK_S4) CONVERT(QK_S4, real);
    if (groups->from == QK_U4) CONVERT(QK_U4, real);
    CONVERT(qk_known_rare(groups->from), real);
  }
  const qk_type bytes = qk_type_range(groups->to).low < 0 ? QK_S8 : QK_U8;
  if (qk_is_small_float(groups->to) || groups->rule.rounding != QK_HALF_EVEN)
    CONVERT(real, bytes, .quantizes = true, .divides = true);
  if (bytes == QK_S8) CONVERT(real, QK_S8, .quantizes = true);
  CONVERT(real, QK_U8, .quantizes = true);
#undef CONVERT
}

static void run_groups(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_groups *groups = &context.program->groups;
  qk_add_constant_streams(context.program, streams);
  switch (qk_size(groups->to) == 1 ? groups->from : groups->to) {
    case QK_F16: return convert_with(QK_F16, groups, streams, rows, cols);
    case QK_BF16: return convert_with(QK_BF16, groups, streams, rows, cols);
    default: return convert_with(QK_F32, groups, streams, rows, cols);
  }
}
