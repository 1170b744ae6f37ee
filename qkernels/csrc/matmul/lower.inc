// Turns a chunk of activations into a record.

enum { MOST_CHUNK_VECTORS = 4 * QK_CHUNK_LANES / LANES + 4 };

QK_INLINE void widen_as(qk_type type, vi32 *to, const char *from, int length, int32_t subtracted, bool to_float) {
  for (int i = 0; i < length; i += LANES) {
    vi32 lanes = load_some_lanes(from + i * qk_size(type), type, length - i);
    if (!qk_is_float(type)) lanes -= subtracted;
    to[i / LANES] = to_float ? (vi32)lanes_as_float(lanes, type) : lanes;
  }
}

// 32-bit lanes, followed by zeros up to a whole octet.
static void widen(const qk_lowering *how, int length, const char *from, vi32 *to, bool to_float) {
#define CASE(type) \
  case QK_##type: widen_as(QK_##type, to, from, length, how->subtracted, to_float); break;
  switch (how->type) {
    CASE(F16)
    CASE(BF16)
    CASE(F64)
    CASE(S8)
    CASE(U8)
    default: CASE(F32)
  }
#undef CASE
  for (int i = length; i % QK_OCTET; i++) ((int32_t *)to)[i] = 0;
}

// A vector of a segment that has `left` values to go; a segment may end half-way through one.
QK_INLINE vi32 segment_lanes(const int32_t *from, int left) {
  return (int)LANES > QK_OCTET && left < LANES ? v_load_short(from, 4 * QK_OCTET) : v_load(from);
}

// Scales each segment of floats to integers within +-`largest`. NaN and inf make the step, and so the row, non-finite.
QK_INLINE void quantize_segments(const qk_chunk *chunk, const int32_t *from, int32_t *to, qk_record *record,
                                 float largest) {
  for (int s = 0, start = 0; s < chunk->count; start += chunk->segments[s++].octets * QK_OCTET) {
    const int length = chunk->segments[s].octets * QK_OCTET;
    vi32 peak = (vi32)v_float(0x1p-110f);  // keeps the factor finite
    for (int i = 0; i < length; i += LANES) peak = v_max(peak, segment_lanes(from + start + i, length - i) & INT32_MAX);
    const vf32 magnitude = (vf32)v_int(v_largest(peak)), factor = v_float(largest / magnitude[0]);
    record->segment[s].scale = magnitude[0] * (1 / largest);
    for (int i = 0; i < length; i += LANES)
      v_store(to + start + i, v_round((vf32)segment_lanes(from + start + i, length - i) * factor));
  }
}

QK_INLINE void set_sum(const qk_lowering *how, qk_record *record, int s, int32_t total) {
  record->segment[s].sum = (float)total * record->segment[s].scale;
  record->segment[s].correction = total * how->correction_factor;
}

QK_INLINE void sum_segments(const qk_lowering *how, const qk_chunk *chunk, const int32_t *from, qk_record *record,
                            bool floats) {
  for (int s = 0; s < chunk->count; from += chunk->segments[s++].octets * QK_OCTET) {
    const int length = chunk->segments[s].octets * QK_OCTET;
    vi32 sum = {0};
    for (int i = 0; i < length; i += LANES) {
      const vi32 lanes = segment_lanes(from + i, length - i);
      sum = floats ? (vi32)((vf32)sum + (vf32)lanes) : sum + lanes;
    }
    if (floats) {
      record->segment[s].sum = v_sum_f((vf32)sum);
    } else {
      set_sum(how, record, s, v_sum(sum));
    }
  }
}

// From k0 k1 k2 k3 to k0 k2 k1 k3, which is how even and odd bytes of the codes pair up.
QK_INLINE vi32 order_pairs(vi32 words) {
  const vu64 v = (vu64)words, differing = (v ^ v >> 16) & 0xffff0000;
  return (vi32)(v ^ differing ^ differing << 16);
}

// Bytes stay bytes. Each segment's sum is taken over pairs of them, in 16-bit lanes.
QK_INLINE void lower_bytes(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *record) {
  char *to = (char *)record->lanes;
  for (int i = 0; i < chunk->length; i += VBYTES) {
    const vi32 bytes = chunk->length - i < VBYTES ? v_load_short(from + i, chunk->length - i) : v_load(from + i);
    v_store(to + i, (vi32)((vu8)bytes - (uint8_t)how->subtracted));
  }
  for (int i = chunk->length; i % QK_OCTET; i++) to[i] = 0;
  for (int s = 0; s < chunk->count; to += chunk->segments[s++].octets * QK_OCTET) {
    const int length = chunk->segments[s].octets * QK_OCTET;
    vi16 pairs = {0};
    for (int i = 0; i < length; i += VBYTES) {
      const vi32 bytes = length - i < VBYTES ? v_load_short(to + i, length - i) : v_load(to + i);
      pairs += ((vi16)bytes >> 8) + ((vi16)((vu16)bytes << 8) >> 8);
    }
    record->segment[s].scale = 1;
    set_sum(how, record, s, v_sum(((vi32)pairs >> 16) + ((vi32)((vu32)pairs << 16) >> 16)));
  }
}

QK_INLINE void lower(kind kind, const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *record) {
  if (kind == BYTES && !qk_is_float(how->type)) return lower_bytes(how, chunk, from, record);
  vi32 widened[MOST_CHUNK_VECTORS], rounded[MOST_CHUNK_VECTORS];
  vi32 *values = kind == FLOATS ? (vi32 *)record->lanes : widened;
  const bool floats = kind == FLOATS || kind == BF16;
  const bool as_it_is = how->type == QK_F32 && !floats && chunk->length % QK_OCTET == 0;
  if (!as_it_is) widen(how, chunk->length, from, values, floats);
  if (kind == BYTES || (kind == WORDS && qk_is_float(how->type))) {
    quantize_segments(chunk, as_it_is ? (const int32_t *)from : (int32_t *)widened, (int32_t *)(values = rounded),
                      record, kind == BYTES ? INT8_MAX : INT16_MAX);
  } else if (kind == WORDS) {
    for (int s = 0; s < chunk->count; s++) record->segment[s].scale = 1;
  }
  if (kind == BYTES || how->needs_sums) sum_segments(how, chunk, (int32_t *)values, record, floats);
  if (kind == FLOATS) return;
  const int per_vector = kind == BYTES ? 4 : 2, vectors = (int)qk_ceil_div(qk_round_up(chunk->length, QK_OCTET), LANES);
  for (int i = vectors; i % per_vector; i++) values[i] = v_int(0);
  for (int i = 0; i < vectors; i += per_vector) {
    const vi32 packed = pack_lanes(values + i, kind == BYTES ? QK_S8 : kind == WORDS ? QK_S16 : QK_BF16);
    v_store(record->lanes + i / per_vector * LANES, kind == BYTES ? packed : order_pairs(packed));
  }
}
