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

QK_INLINE void convert_four(qk_type from, qk_type to, qk_type code, char *result, const char *at,
                            const row_quantizers *all, const size_t row[4], bool past_cache) {
  enum { vectors = 4 };
  vi32 value[4];
#define OF_ROW(member, i) v_splat((const int32_t *)all->member + row[i], 4)
#define FOUR(member) \
  (vf32[]){(vf32)OF_ROW(member, 0), (vf32)OF_ROW(member, 1), (vf32)OF_ROW(member, 2), (vf32)OF_ROW(member, 3)}
  EACH(i) value[i] = LANES_AT(i, from);
  if (qk_is_float(to)) {
    EACH(i) value[i] = (vi32)(v_to_float(value[i] - OF_ROW(zero_point, i)) * (vf32)OF_ROW(scale, i));
    return store_block(result, value, vectors, to, past_cache, false);
  }
  vi32 fixed[4];
  if (!estimate_four(value, FOUR(factor), FOUR(addend), TIE_WINDOW, fixed))
    EACH(i) fixed[i] = to_top_half(quantize_exactly(value[i], (vf32)OF_ROW(scale, i), OF_ROW(zero_point, i)));
#undef FOUR
#undef OF_ROW
  vi32 bytes = v_pack_top_halves(fixed, to == QK_S8);
  if (code == QK_S4) bytes = v_max_S8(v_min_S8(bytes, v_int(0x07070707)), v_int((int32_t)0xf8f8f8f8)) & 0x0f0f0f0f;
  if (code == QK_U4) bytes = v_min_U8(bytes, v_int(0x0f0f0f0f));
  past_cache ? v_stream(result, bytes) : v_store(result, bytes);
}

QK_INLINE void convert_groups(qk_type from, qk_type to, const qk_groups *groups, const qk_stream *streams,
                              ptrdiff_t rows, ptrdiff_t cols) {
  const size_t per_row = cols / LANES, reciprocal = (1 << 26) / per_row + 1;
  const qk_type code = groups->to;
  const ptrdiff_t ahead = streams[groups->source].ahead;
  const char *source = streams[groups->source].data;
  char *result = streams[0].data;
  const bool past_cache = qk_streams_row(&streams[0], result);
  const int32_t relay = streams[groups->source].relay;
  row_quantizers all;
  for (ptrdiff_t first = 0; first < rows; first += ROWS_AT_ONCE) {
    const int count = (int)QK_MIN(ROWS_AT_ONCE, rows - first);
    const size_t total = count * per_row;
    prepare_rows(groups, streams, first, count, &all);
    size_t v = 0;
#define ROW(i) ((v + (i)) * reciprocal >> 26)
#define CONVERT(...) \
  for (; v + 4 <= total; v += 4, source += 4 * LANES * qk_size(from), result += 4 * LANES * qk_size(to)) { \
    if (ahead) qk_prefetch_stream(source + ahead, 4 * LANES * qk_size(from), relay); \
    convert_four(from, to, code, result, source, &all, (size_t[]){__VA_ARGS__}, past_cache); \
  }
    if (per_row % 4 == 0) CONVERT(ROW(0), ROW(0), ROW(0), ROW(0))
    if (per_row == 2) CONVERT(v / 2, v / 2, v / 2 + 1, v / 2 + 1)
    if (per_row == 1) CONVERT(v, v + 1, v + 2, v + 3)
    CONVERT(ROW(0), ROW(1), ROW(2), ROW(3))
    if (v == total) continue;
    vi32 padded[4];
    v_pad(padded, 4, source, total % 4 * LANES * qk_size(from));
    convert_four(from, to, code, (char *)padded, (const char *)padded, &all,
                 (size_t[]){ROW(0), ROW(QK_MIN(1, total - v - 1)), ROW(total - v - 1), ROW(0)}, false);
    v_copy(result, (const char *)padded, total % 4 * LANES * qk_size(to));
#undef CONVERT
#undef ROW
  }
}

static void run_groups(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_groups *groups = &context.program->groups;
  qk_add_constant_streams(context.program, streams);
  const qk_type to = groups->to == QK_S4 ? QK_S8 : groups->to == QK_U4 ? QK_U8 : groups->to;
#define TRY(a, b) \
  if (groups->from == QK_##a && to == QK_##b) return convert_groups(QK_##a, QK_##b, groups, streams, rows, cols);
#define BOTH_WAYS(real) TRY(real, S8) TRY(real, U8) TRY(S8, real) TRY(U8, real) TRY(S4, real) TRY(U4, real)
  BOTH_WAYS(F32)
  BOTH_WAYS(F16)
  BOTH_WAYS(BF16)
#undef BOTH_WAYS
#undef TRY
}
