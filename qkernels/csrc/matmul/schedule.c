#include "schedule.h"

#include <stdlib.h>

enum {
  STRIP_HEIGHT = 16,      // blocks of fewer rows get wider strips
  NARROWEST_STRIP = 128,  // the widest tile
};

static bool varies_along_k(const qk_weights *w) {
  return w->scale.group_stride || w->zero_point.group_stride || w->offset.group_stride;
}

static const qk_engine *because(qk_schedule *s, const qk_engine *engine, const char *reason) {
  s->reason = reason;
  return engine;
}

static const qk_engine *choose_engine(qk_schedule *s, const qk_backend *backend) {
  const qk_matmul *m = s->matmul;
  const qk_weights *w = &m->weights;
  const qk_engine *bytes = qk_bytes_engine(backend, w->bits);
  const char *no_bytes = "this back end has no exact 8-bit dot product for these codes, so 16 bits were used";
  s->dequantizes = varies_along_k(w) && w->group_size % QK_OCTET;
  if (s->dequantizes) return because(s, backend->floats, "group_size is not a multiple of 8, so float32 was used");
  if (!qk_is_float(m->x.type)) {
    if (bytes && m->is_shifted && !m->exact)
      return because(s, backend->words, "the zero point of x must go before grouped scales apply, which takes 16 bits");
    if (bytes && m->is_shifted && !w->column_sums.data)
      return because(s, backend->words, "K is over 2^23 and x is uint8 or has a zero point, so 16 bits were used");
    s->uses_column_sums = bytes && m->is_shifted;
    return bytes ? bytes : because(s, backend->words, no_bytes);
  }
  switch (m->compute) {
    case QK_COMPUTE_INT16: return backend->words;
    case QK_COMPUTE_BF16:
      if (!backend->bf16)
        return because(s, backend->floats, "this back end has no bfloat16 product, so float32 was used");
      if (w->bits == 4 && !w->near_zeros)
        return because(s, backend->floats, "a zero point lies outside the 4-bit codes, so float32 was used");
      return backend->bf16;
    case QK_COMPUTE_INT8:
      if (m->x_group_size < w->k && m->x_group_size % QK_OCTET)
        return because(s, backend->floats, "x_group_size is not a multiple of 8, so float32 was used");
      return bytes ? bytes : because(s, backend->words, no_bytes);
    default: return backend->floats;
  }
}

static bool cut_along_k(qk_schedule *s) {
  const qk_matmul *m = s->matmul;
  const ptrdiff_t k = m->weights.k, padded = qk_round_up(k, QK_OCTET);
  const ptrdiff_t longest = s->engine->longest_segment, capacity = s->engine->k_per_lane * QK_CHUNK_LANES;
  const bool lowers_groups = qk_is_float(m->x.type) && m->compute == QK_COMPUTE_INT8 && s->engine->k_per_lane > 1;
  const ptrdiff_t group = varies_along_k(&m->weights) && !s->dequantizes ? m->weights.group_size : PTRDIFF_MAX / 2;
  const ptrdiff_t x_group = lowers_groups && m->x_group_size < k ? m->x_group_size : PTRDIFF_MAX / 2;
  const ptrdiff_t most = k / longest + k / group + k / x_group + 1;
  s->chunks = malloc(most * (sizeof(qk_chunk) + sizeof(qk_segment)));
  if (!s->chunks) return false;
  qk_segment *segment = (qk_segment *)(s->chunks + most);
  qk_chunk *chunk = NULL;
  s->chunk_count = 0;
  for (ptrdiff_t start = 0, index = 0, group_end = group, x_group_end = x_group; start < k;) {
    const ptrdiff_t end = QK_MIN(QK_MIN(start + longest, padded), QK_MIN(group_end, x_group_end));
    if (!chunk || chunk->count == QK_CHUNK_SEGMENTS || end - chunk->start > capacity)
      *(chunk = &s->chunks[s->chunk_count++]) = (qk_chunk){.segments = segment, .start = start};
    *segment++ = (qk_segment){(int32_t)((end - start) / QK_OCTET), (int32_t)index};
    chunk->count++;
    chunk->length = (int)(QK_MIN(end, k) - chunk->start);
    if (end == group_end) group_end += group, index++;
    if (end == x_group_end) x_group_end += x_group;
    start = end;
  }
  return true;
}

static void cut_into_tasks(qk_schedule *s, const qk_tuning *tuning) {
  const ptrdiff_t n = s->matmul->weights.n, tile_rows = s->engine->best_rows;
  const ptrdiff_t fitting = tuning->lowered_bytes / (QK_MAX(1, s->chunk_count) * (ptrdiff_t)sizeof(qk_record));
  s->blocks = qk_ceil_div(s->rows, QK_MAX(4 * tile_rows, QK_MIN(tuning->block_rows, fitting)));
  // Threads that have blocks of their own do not lower the same rows twice.
  const bool few_columns = n < NARROWEST_STRIP * s->threads;
  if (s->blocks > 1 || (few_columns && s->batches < s->threads)) s->blocks = qk_round_up(s->blocks, s->threads);
  s->block_rows = qk_ceil_div(s->rows, s->blocks);
  if (s->blocks > 1) s->block_rows = qk_round_up(s->block_rows, tile_rows);
  s->blocks = qk_ceil_div(s->rows, s->block_rows);

  s->strips = qk_ceil_div(n, tuning->strip_columns * QK_MAX(1, STRIP_HEIGHT / s->block_rows));
  const ptrdiff_t wanted = qk_tasks_for(tuning, s->threads, s->nanoseconds);
  if (s->threads > 1) s->strips = QK_MAX(s->strips, qk_ceil_div(wanted, s->batches * s->blocks));
  s->strip_columns = qk_round_up(qk_ceil_div(n, s->strips), n < NARROWEST_STRIP ? QK_PANEL : NARROWEST_STRIP);
  s->strips = qk_ceil_div(n, s->strip_columns);
}

bool qk_make_schedule(qk_schedule *s, const qk_runtime *runtime, const qk_matmul *m) {
  *s = (qk_schedule){.matmul = m, .batches = 1, .rows = 1};
  s->engine = choose_engine(s, runtime->backend);
  s->always_expands = s->dequantizes || (s->engine->needs_near_zeros && m->weights.bits == 4 && !m->weights.near_zeros);
  for (int back = 0; back < m->ndim; back++)
    *(qk_is_batch_axis(m, back) ? &s->batches : &s->rows) *= m->shape[m->ndim - 1 - back];
  const double weights = (double)s->batches * (double)(m->weights.k + 16) * (double)m->weights.n;
  s->nanoseconds = weights * QK_MAX((double)s->rows / s->engine->products_per_nanosecond,
                                    m->weights.bits / 8.0 / runtime->tuning->weight_bytes_per_nanosecond);
  s->threads = qk_threads_for(runtime, s->nanoseconds);
  if (!cut_along_k(s)) return false;
  s->has_short_segments = s->chunk_count && s->engine->k_per_lane == 4 && s->chunks->length <= 64 * s->chunks->count;
  if (qk_job_size(m->chain)) cut_into_tasks(s, runtime->tuning);
  return true;
}
