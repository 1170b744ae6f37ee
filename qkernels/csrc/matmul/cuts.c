// Cuts K into chunks, and those into segments and runs.
#include "schedule.h"

static const ptrdiff_t NEVER = PTRDIFF_MAX / 2;

// The lengths after which a segment must end.
typedef struct {
  ptrdiff_t longest;
  ptrdiff_t group;
  ptrdiff_t x_group;
} limits;

static limits limits_of(const qk_schedule *schedule) {
  const qk_matmul *matmul = schedule->matmul;
  const qk_format *format = schedule->format;
  const qk_engine *engine = schedule->engine;
  const bool is_narrow = format->bits <= 4 && !format->has_codebook;
  const bool lowers_groups = qk_is_float(matmul->x.type) && matmul->compute == QK_COMPUTE_INT8;
  const bool has_x_groups = engine->multiplies_integers && (lowers_groups || matmul->x_scales.data);
  return (limits){
      .longest = is_narrow ? engine->longest_narrow_segment : engine->longest_segment,
      .group = format->varies_along_k && !schedule->constants.dequantized ? format->group_size : NEVER,
      .x_group = has_x_groups && matmul->x_group_size < format->k ? matmul->x_group_size : NEVER,
  };
}

ptrdiff_t qk_longest_chunk(const qk_schedule *schedule) {
  const ptrdiff_t capacity = schedule->engine->k_per_lane * QK_CHUNK_LANES;
  return schedule->has_long_sums ? QK_MIN(capacity, qk_short_k(schedule->matmul->x.type)) : capacity;
}

ptrdiff_t qk_most_chunks(const qk_schedule *schedule) {
  const qk_format *format = schedule->format;
  const limits limit = limits_of(schedule);
  // A chunk ends when it is full, when it has nearly all its segments, or at the end of a block.
  const ptrdiff_t blocks = qk_ceil_div(format->k, format->block_groups * format->group_size);
  const ptrdiff_t segments = format->k / limit.longest + format->k / limit.group + format->k / limit.x_group;
  return format->k / qk_longest_chunk(schedule) + segments / (QK_CHUNK_SEGMENTS / 2) + blocks;
}

// Emits segments from the start of the chunk up to `end`, as far as there is room. Returns where they stop.
static ptrdiff_t cut_segments(qk_chunk *chunk, limits limit, ptrdiff_t end) {
  ptrdiff_t k = chunk->stretch.start;
  ptrdiff_t group_end = limit.group == NEVER ? NEVER : (chunk->stretch.first_group + 1) * limit.group;
  ptrdiff_t x_group_end = limit.x_group == NEVER ? NEVER : qk_round_up(k + 1, limit.x_group);
  qk_segment segment = {0};
  chunk->in_sixteens = true;
  chunk->has_long_runs = false;
  for (chunk->count = 0; k < end && chunk->count < QK_CHUNK_SEGMENTS; chunk->count++) {
    ptrdiff_t next = QK_MIN(QK_MIN(k + limit.longest, end), QK_MIN(group_end, x_group_end));
    const bool has_only_padding_left = next >= chunk->stretch.start + chunk->stretch.length;
    if (has_only_padding_left) next = end;
    segment.octets = (uint8_t)((next - k) / QK_OCTET);
    segment.ends_run = next == x_group_end || next == end;
    chunk->segments[chunk->count] = segment;
    chunk->has_long_runs |= !segment.ends_run;
    chunk->in_sixteens &= segment.octets % 2 == 0;
    if (next == group_end) {
      group_end += limit.group;
      segment.group++;
    }
    if (next == x_group_end) x_group_end += limit.x_group;
    k = next;
  }
  return k;
}

static void cut_chunk(const qk_schedule *schedule, limits limit, ptrdiff_t start, qk_chunk *chunk) {
  const qk_format *format = schedule->format;
  const bool has_long_units = qk_unit_quads(format->bits) > 2;
  const ptrdiff_t padding = has_long_units ? 2 * QK_OCTET : QK_OCTET;
  for (ptrdiff_t most = qk_longest_chunk(schedule);;) {
    chunk->stretch = qk_locate(format, start, most);
    chunk->length = (int)((chunk->stretch.length + padding - 1) & -padding);
    const ptrdiff_t reached = cut_segments(chunk, limit, start + chunk->length) - start;
    if (reached == chunk->length) return;
    most = reached / QK_LONGEST_UNIT * QK_LONGEST_UNIT;
  }
}

ptrdiff_t qk_cut_span(const qk_schedule *schedule, ptrdiff_t start, qk_chunk *chunks) {
  const limits limit = limits_of(schedule);
  ptrdiff_t count = 0;
  for (; start < schedule->format->k && count < schedule->span_capacity; count++) {
    cut_chunk(schedule, limit, start, &chunks[count]);
    start += chunks[count].stretch.length;
  }
  return count;
}
