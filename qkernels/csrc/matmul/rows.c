// Lowers a task's rows of activations into records.
#include "task.h"

static void start_row(float *starts, float value) {
  for (size_t i = 0; i < QK_START_BYTES / sizeof *starts; i++) starts[i] = value;
}

void qk_lower_rows(const qk_matmul_task *task, const qk_span *span) {
  const qk_schedule *schedule = task->schedule;
  const qk_matmul *matmul = task->matmul;
  const qk_tile_constants *constants = &schedule->constants;
  const int size = qk_size(matmul->x.type);
  float mean_product;
  qk_lowering how = {
      .type = matmul->x.type,
      .correction_factor = constants->has_zero_points ? -1 : -constants->zero_bias,
      .needs_sums = constants->has_offsets,
      .scale_stride = matmul->x_scale_stride,
      .group_size = matmul->x_group_size,
      .gains = matmul->balance,
      .means = matmul->balance ? matmul->balance + schedule->format->k : NULL,
      .mean_product = &mean_product,
  };
  const int32_t shift_to_int8 = how.type == QK_U8 ? 128 : 0;
  const char *next_row = address_of_row(task, &schedule->x, 0);
  for (ptrdiff_t row = 0; row < task->rows; row++) {
    const char *this_row = next_row;
    const bool is_last = row + 1 == task->rows;
    if (!is_last) next_row = address_of_row(task, &schedule->x, row + 1);
    const int32_t zero_point = x_zero_point(task, row);
    how.subtracted = schedule->uses_column_sums ? shift_to_int8 : zero_point;
    if (matmul->x_scales.data) how.scales = address_of_row(task, &schedule->x_scales, row);
    mean_product = 0;
    for (ptrdiff_t c = 0; c < span->count; c++) {
      const qk_stretch *stretch = &span->chunks[c].stretch;
      qk_record *record = span->records + c * task->rows + row;
      if (!is_last) qk_prefetch_all(next_row + stretch->start * size, stretch->length * size);
      schedule->engine->lower(&how, &span->chunks[c], this_row + stretch->start * size, record);
      if (schedule->uses_column_sums) record->zero_point = zero_point - how.subtracted;
    }
    if (matmul->balance) start_row((float *)(task->space->row_starts + row * QK_START_BYTES), mean_product);
  }
}
