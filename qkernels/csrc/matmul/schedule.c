// Sorts a product's leading axes into batches and rows, and cuts its output into tasks.
#include "schedule.h"

#include <stdlib.h>

enum {
  STRIP_HEIGHT = 16,  // blocks of fewer rows get wider strips
  NARROWEST_STRIP = QK_TILE_SHEETS * QK_SHEET,
  ROW_MULTIPLE = 12,  // of the heights of all tiles for many rows
  FEWEST_BLOCK_ROWS = 24,
  SMALL_BLOCK_ROWS = 1024,
  SMALL_TASK_ROWS = 256,  // batches are taken together until they have so many
};

ptrdiff_t qk_uneven_offset(const qk_matmul *matmul, const qk_array *array, int skipped, ptrdiff_t batch,
                           ptrdiff_t row) {
  ptrdiff_t offset = 0;
  for (int back = 0; back < matmul->ndim && array->ndim && (batch || row); back++) {
    ptrdiff_t *index = qk_is_batch_axis(matmul, back) ? &batch : &row;
    const ptrdiff_t extent = matmul->shape[matmul->ndim - 1 - back];
    offset += *index % extent * qk_stride(array, back + skipped);
    *index /= extent;
  }
  return offset;
}

static qk_leading describe_leading(const qk_matmul *matmul, const qk_array *array, int skipped) {
  qk_leading leading = {.array = array, .skipped = skipped, .is_even = true};
  ptrdiff_t batches = 1;
  ptrdiff_t rows = 1;
  for (int back = 0; back < matmul->ndim && array->ndim; back++) {
    const ptrdiff_t extent = matmul->shape[matmul->ndim - 1 - back];
    if (extent == 1) continue;
    const bool is_batch = qk_is_batch_axis(matmul, back);
    ptrdiff_t *count = is_batch ? &batches : &rows;
    ptrdiff_t *stride = is_batch ? &leading.batch_stride : &leading.row_stride;
    if (*count == 1) *stride = qk_stride(array, back + skipped);
    leading.is_even &= qk_stride(array, back + skipped) == *stride * *count;
    *count *= extent;
  }
  return leading;
}

static void describe_axes(qk_schedule *schedule) {
  const qk_matmul *matmul = schedule->matmul;
  schedule->batches = 1;
  schedule->rows = 1;
  for (int back = 0; back < matmul->ndim; back++) {
    ptrdiff_t *count = qk_is_batch_axis(matmul, back) ? &schedule->batches : &schedule->rows;
    *count *= matmul->shape[matmul->ndim - 1 - back];
  }
  schedule->x = describe_leading(matmul, &matmul->x, 0);
  schedule->x_zero_point = describe_leading(matmul, &matmul->x_zero_point, 0);
  schedule->x_scales = describe_leading(matmul, &matmul->x_scales, 0);
  schedule->matrices = describe_leading(matmul, &matmul->weights.matrices, 0);
  schedule->result = describe_leading(matmul, &matmul->chain->operands[0], matmul->has_columns);
}

static double estimate_nanoseconds(const qk_schedule *schedule) {
  enum { K_OF_OVERHEAD = 16 };
  const qk_format *format = schedule->format;
  const double columns = (double)schedule->batches * (double)qk_round_up(format->n, QK_PANEL);
  const double multiplying = (double)schedule->rows / schedule->engine->products_per_nanosecond;
  const double reading = format->bits / 8.0 / schedule->tuning->weight_bytes_per_nanosecond;
  return columns * (double)(format->k + K_OF_OVERHEAD) * QK_MAX(multiplying, reading);
}

static bool cut_first_span(qk_schedule *schedule) {
  const ptrdiff_t rows = QK_MAX(1, QK_MIN(schedule->rows, FEWEST_BLOCK_ROWS));
  const ptrdiff_t fitting = schedule->tuning->lowered_bytes / (rows * (ptrdiff_t)sizeof(qk_record));
  schedule->span_capacity = QK_MAX(1, QK_MIN(qk_most_chunks(schedule), fitting));
  if (schedule->matmul->balance)
    schedule->span_capacity = QK_MAX(1, qk_most_chunks(schedule));  // its rows start from all of K
  schedule->chunks = malloc(schedule->span_capacity * sizeof(qk_chunk));
  if (!schedule->chunks) return false;
  schedule->chunk_count = qk_cut_span(schedule, 0, schedule->chunks);
  const qk_stretch *last = schedule->chunk_count ? &schedule->chunks[schedule->chunk_count - 1].stretch : NULL;
  schedule->is_one_span = !last || last->start + last->length == schedule->format->k;
  if (schedule->is_one_span) schedule->span_capacity = schedule->chunk_count;
  return true;
}

static void cut_into_blocks(qk_schedule *schedule) {
  const qk_tuning *tuning = schedule->tuning;
  const int threads = schedule->threads;
  const ptrdiff_t fitting = tuning->lowered_bytes / (QK_MAX(1, schedule->span_capacity) * (ptrdiff_t)sizeof(qk_record));
  const ptrdiff_t most =
      schedule->is_small ? SMALL_BLOCK_ROWS : QK_MAX(FEWEST_BLOCK_ROWS, QK_MIN(tuning->block_rows, fitting));
  ptrdiff_t blocks = qk_ceil_div(schedule->rows, most);
  // Threads that have blocks of their own do not lower the same rows twice.
  const bool has_few_columns = schedule->format->n < NARROWEST_STRIP * threads;
  if (blocks > 1 || (has_few_columns && schedule->batches < threads)) blocks = qk_round_up(blocks, threads);
  schedule->block_rows = qk_ceil_div(schedule->rows, blocks);
  if (blocks > 1) schedule->block_rows = qk_round_up(schedule->block_rows, ROW_MULTIPLE);
  schedule->blocks = qk_ceil_div(schedule->rows, schedule->block_rows);
  schedule->task_batches = schedule->is_small ? qk_ceil_div(SMALL_TASK_ROWS, schedule->rows) : 1;
}

static void cut_into_strips(qk_schedule *schedule) {
  const qk_tuning *tuning = schedule->tuning;
  const ptrdiff_t n = schedule->format->n;
  const ptrdiff_t widest = tuning->strip_columns * QK_MAX(1, STRIP_HEIGHT / schedule->block_rows);
  const ptrdiff_t wanted_tasks = qk_tasks_for(tuning, schedule->threads, schedule->nanoseconds);
  const ptrdiff_t strips =
      QK_MAX(qk_ceil_div(n, widest), qk_ceil_div(wanted_tasks, schedule->batches * schedule->blocks));
  schedule->strip_columns =
      qk_round_up(qk_ceil_div(n, strips), n < 2 * NARROWEST_STRIP ? 2 * QK_SHEET : NARROWEST_STRIP);
  schedule->strips = qk_ceil_div(n, schedule->strip_columns);
}

bool qk_make_schedule(qk_schedule *schedule, const qk_runtime *runtime, const qk_matmul *matmul) {
  *schedule = (qk_schedule){
      .matmul = matmul, .format = matmul->weights.format, .tuning = runtime->tuning, .codec = runtime->backend->codec};
  describe_axes(schedule);
  qk_choose_engine(schedule, runtime->backend);
  schedule->nanoseconds = estimate_nanoseconds(schedule);
  schedule->threads = qk_threads_for(runtime, schedule->nanoseconds);
  if (!cut_first_span(schedule)) return false;
  if (qk_job_size(matmul->chain) == 0) return true;
  cut_into_blocks(schedule);
  cut_into_strips(schedule);
  return true;
}
