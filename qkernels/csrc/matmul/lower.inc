// Turns a chunk of activations into a record.

enum { LONGEST_CHUNK = 4 * QK_CHUNK_LANES };

// Lanes of a chunk, with room for the vectors that read or write past its end.
typedef struct {
  _Alignas(QK_LINE) int32_t lanes[LONGEST_CHUNK + 4 * LANES];
} chunk_buffer;

QK_INLINE int segment_length(const qk_chunk *chunk, int s) { return chunk->segments[s].octets * QK_OCTET; }

QK_INLINE void convert_from(qk_type type, int32_t *to, const char *from, int length, int32_t subtracted,
                            bool to_float) {
  for (int i = 0; i < length; i += LANES) {
    vi32 lanes = load_some_lanes(from + i * qk_size(type), type, length - i);
    if (!qk_is_float(type)) lanes -= subtracted;
    v_store(to + i, to_float ? (vi32)lanes_as_float(lanes, type) : lanes);
  }
}

// To 32-bit lanes. This writes whole vectors.
static void convert(const qk_lowering *how, int length, const char *from, void *to, bool to_float) {
#define CASE(type) \
  case QK_##type: convert_from(QK_##type, to, from, length, how->subtracted, to_float); break;
  switch (how->type) {
    CASE(F16)
    CASE(BF16)
    CASE(F64)
    CASE(S8)
    CASE(U8)
    CASE(S4)
    CASE(U4)
    CASE(S16)
    CASE(F32)
    default: convert_from(qk_known_rare(how->type), to, from, length, how->subtracted, to_float);
  }
#undef CASE
}

QK_INLINE float scale_at(const qk_lowering *how, ptrdiff_t k) {
  float scale;
  memcpy(&scale, how->scales + k / how->group_size * how->scale_stride, sizeof scale);
  return scale;
}

// For the floats engine, whose segments need not end where the groups of x do.
static void apply_scales(const qk_lowering *how, const qk_stretch *stretch, float *values) {
  for (ptrdiff_t i = 0; i < stretch->length;) {
    const ptrdiff_t k = stretch->start + i;
    const ptrdiff_t end = QK_MIN(i + how->group_size - k % how->group_size, stretch->length);
    for (const float scale = scale_at(how, k); i < end; i++) values[i] *= scale;
  }
}

// Integer activations keep their values.
static void copy_scales(const qk_lowering *how, const qk_chunk *chunk, qk_record *record) {
  ptrdiff_t k = chunk->stretch.start;
  for (int s = 0; s < chunk->count; k += segment_length(chunk, s++))
    record->scale[s] = how->scales ? scale_at(how, k) : 1;
}

// A vector of a segment that has `left` values to go; a segment may end half-way through one.
QK_INLINE vi32 segment_lanes(const int32_t *from, int left) {
  return (int)LANES > QK_OCTET && left < LANES ? v_load_short(from, QK_OCTET * sizeof *from) : v_load(from);
}

// A vector for each segment or run, and zeros up to a multiple of four.
typedef struct {
  vi32 vectors[QK_CHUNK_SEGMENTS + 3];
  int count;
} partials;

QK_INLINE void reduce_partials(reduction how, partials *all, void *to) {
  QK_UNROLL for (int i = 0; i < 3; i++) all->vectors[all->count + i] = v_int(0);
  for (int i = 0; i < all->count; i += LANES)
    v_store((int32_t *)to + i, reduce_across(how, all->vectors + i, QK_MIN(all->count - i, LANES)));
}

// Sets each run's scale and factor, which brings its floats within +-`largest`. Beside NaN or inf the integers mean
// nothing, so the scale is NaN.
QK_INLINE void choose_scales(const qk_chunk *chunk, const int32_t *from, float largest, float *scales, float *factors) {
  const vi32 least_peak = (vi32)v_float(0x1p-110f);  // keeps the factor finite
  partials peaks;
  peaks.count = 0;
  vi32 peak = least_peak;
  for (int s = 0; s < chunk->count; from += segment_length(chunk, s++)) {
    const int length = segment_length(chunk, s);
    for (int i = 0; i < length; i += LANES) peak = v_max(peak, segment_lanes(from + i, length - i) & INT32_MAX);
    if (!chunk->segments[s].ends_run) continue;
    peaks.vectors[peaks.count++] = peak;
    peak = least_peak;
  }
  reduce_partials(LARGEST, &peaks, scales);
  for (int run = 0; run < peaks.count; run += LANES) {
    const vf32 magnitudes = (vf32)v_load(scales + run);
    v_store(factors + run, (vi32)(largest / magnitudes));
    const vf32 zero_if_finite = magnitudes - magnitudes;
    v_store(scales + run, (vi32)(magnitudes * (1 / largest) + zero_if_finite));
  }
}

// Sets the record's sums and corrections from a vector of partial sums for each segment.
QK_INLINE void set_integer_sums(const qk_lowering *how, partials *sums, qk_record *record) {
  reduce_partials(INTEGER_SUM, sums, record->correction);
  for (int s = 0; s < sums->count; s += LANES) {
    const vi32 totals = v_load(record->correction + s);
    v_store(record->sum + s, (vi32)v_to_float(totals));
    v_store(record->correction + s, totals * how->correction_factor);
  }
}

QK_INLINE void quantize(const qk_chunk *chunk, const int32_t *from, float largest, int32_t *to, partials *sums,
                        qk_record *record) {
  float scales[QK_CHUNK_SEGMENTS];
  float factors[QK_CHUNK_SEGMENTS];
  choose_scales(chunk, from, largest, scales, factors);
  int run = 0;
  for (int s = 0, start = 0; s < chunk->count; start += segment_length(chunk, s++)) {
    const int length = segment_length(chunk, s);
    vi32 sum = {0};
    for (int i = 0; i < length; i += LANES) {
      const vi32 rounded = v_round((vf32)segment_lanes(from + start + i, length - i) * factors[run]);
      v_store(to + start + i, rounded);
      sum += rounded;
    }
    sums->vectors[s] = sum;
    record->scale[s] = scales[run];
    run += chunk->segments[s].ends_run;
  }
}

QK_INLINE void sum_segments(reduction how, const qk_chunk *chunk, const int32_t *from, partials *sums) {
  for (int s = 0; s < chunk->count; from += segment_length(chunk, s++)) {
    const int length = segment_length(chunk, s);
    vi32 sum = {0};
    for (int i = 0; i < length; i += LANES) sum = combine(how, sum, segment_lanes(from + i, length - i));
    sums->vectors[s] = sum;
  }
}

// From k0 k1 k2 k3 to k0 k2 k1 k3, which is how even and odd bytes of the codes pair up.
QK_INLINE vi32 order_pairs(vi32 words) {
  const vu64 v = (vu64)words;
  const vu64 differing = (v ^ v >> 16) & 0xffff0000;
  return (vi32)(v ^ differing ^ differing << 16);
}

QK_INLINE void pack_record(kind kind, int32_t *values, int length, qk_record *record) {
  const int per_lane = QK_QUAD / PARTS(kind);
  const qk_type type = kind == BYTES ? QK_S8 : kind == WORDS ? QK_S16 : QK_BF16;
  for (int i = (int)qk_round_up(length, LANES); i % (per_lane * LANES); i += LANES) v_store(values + i, v_int(0));
  for (int i = 0; i < length; i += per_lane * LANES) {
    const vi32 packed = pack_lanes((const vi32 *)(values + i), type);
    v_store(record->lanes + i / per_lane, kind == BYTES ? packed : order_pairs(packed));
  }
}

// Bytes stay bytes. Each segment's sum is taken over pairs of them, in 16-bit lanes.
QK_INLINE void lower_bytes(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *record) {
  const int length = (int)chunk->stretch.length;
  char *to = (char *)record->lanes;
  for (int i = 0; i < length; i += VBYTES) {
    const vi32 bytes = length - i < VBYTES ? v_load_short(from + i, length - i) : v_load(from + i);
    v_store(to + i, (vi32)((vu8)bytes - (uint8_t)how->subtracted));
  }
  for (int i = length; i < chunk->length; i++) to[i] = 0;
  partials sums;
  sums.count = chunk->count;
  for (int s = 0; s < chunk->count; to += segment_length(chunk, s++)) {
    const int bytes_to_sum = segment_length(chunk, s);
    vi16 pairs = {0};
    for (int i = 0; i < bytes_to_sum; i += VBYTES) {
      const vi32 bytes = bytes_to_sum - i < VBYTES ? v_load_short(to + i, bytes_to_sum - i) : v_load(to + i);
      pairs += ((vi16)bytes >> 8) + ((vi16)((vu16)bytes << 8) >> 8);
    }
    sums.vectors[s] = ((vi32)pairs >> 16) + ((vi32)((vu32)pairs << 16) >> 16);
  }
  set_integer_sums(how, &sums, record);
  copy_scales(how, chunk, record);
}

QK_INLINE void convert_chunk(const qk_lowering *how, const qk_chunk *chunk, const char *from, int32_t *to,
                             bool to_float) {
  convert(how, (int)chunk->stretch.length, from, to, to_float);
  for (ptrdiff_t i = chunk->stretch.length; i < chunk->length; i++) to[i] = 0;
}

// This writes whole vectors.
static void balance(const qk_lowering *how, const qk_stretch *stretch, const int32_t *from, int32_t *to) {
  const char *gains = (const char *)(how->gains + stretch->start);
  const char *means = (const char *)(how->means + stretch->start);
  vf32 products[2] = {0};
  for (ptrdiff_t i = 0; i < stretch->length; i += LANES) {
    const ptrdiff_t left = stretch->length - i;
    const vf32 x = (vf32)load_some_lanes((const char *)(from + i), QK_F32, left);
    const vf32 sum = v_fma(x, (vf32)load_some_lanes(means + i * sizeof(float), QK_F32, left), products[0]);
    products[0] = products[1];  // two sums take turns, so that neither waits for itself
    products[1] = sum;
    v_store(to + i, (vi32)(x * (vf32)load_some_lanes(gains + i * sizeof(float), QK_F32, left)));
  }
  *how->mean_product += v_sum_f(products[0] + products[1]);
}

QK_INLINE void lower_to_floats(kind kind, const qk_lowering *how, const qk_chunk *chunk, const char *from,
                               qk_record *record) {
  chunk_buffer buffer;
  int32_t *values = kind == FLOATS ? record->lanes : buffer.lanes;
  convert_chunk(how, chunk, from, values, true);
  if (how->gains) balance(how, &chunk->stretch, values, values);
  if (how->scales) apply_scales(how, &chunk->stretch, (float *)values);
  if (how->needs_sums) {
    partials sums;
    sums.count = chunk->count;
    sum_segments(FLOAT_SUM, chunk, values, &sums);
    reduce_partials(FLOAT_SUM, &sums, record->sum);
  }
  if (kind == BF16) pack_record(kind, values, chunk->length, record);
}

QK_INLINE void lower_to_integers(kind kind, const qk_lowering *how, const qk_chunk *chunk, const char *from,
                                 qk_record *record) {
  chunk_buffer converted, rounded;
  partials sums;
  sums.count = chunk->count;
  if (qk_is_float(how->type)) {
    const bool is_ready = how->type == QK_F32 && chunk->stretch.length == chunk->length;
    if (!is_ready) convert_chunk(how, chunk, from, converted.lanes, true);
    const int32_t *floats = is_ready ? (const int32_t *)from : converted.lanes;
    if (how->gains) {
      balance(how, &chunk->stretch, floats, converted.lanes);
      floats = converted.lanes;
    }
    quantize(chunk, floats, kind == BYTES ? INT8_MAX : INT16_MAX, rounded.lanes, &sums, record);
  } else {
    convert_chunk(how, chunk, from, rounded.lanes, false);
    copy_scales(how, chunk, record);
    sum_segments(INTEGER_SUM, chunk, rounded.lanes, &sums);
  }
  set_integer_sums(how, &sums, record);
  pack_record(kind, rounded.lanes, chunk->length, record);
}

QK_INLINE void lower(kind kind, const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *record) {
  if (kind == FLOATS || kind == BF16) return lower_to_floats(kind, how, chunk, from, record);
  if (kind == BYTES && (how->type == QK_S8 || how->type == QK_U8)) return lower_bytes(how, chunk, from, record);
  lower_to_integers(kind, how, chunk, from, record);
}
