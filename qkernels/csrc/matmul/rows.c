// Finds a task's rows of activations, and lowers them into records.
#include "task.h"

ptrdiff_t qk_row_offset(const qk_matmul_task *task, const qk_array *array, ptrdiff_t row, int skipped) {
  const qk_matmul *matmul = task->matmul;
  if (array->ndim == 0) return 0;
  ptrdiff_t row_index = task->first_row + row;
  ptrdiff_t batch_index = task->batch;
  ptrdiff_t offset = 0;
  for (int back = 0; back < matmul->ndim; back++) {
    ptrdiff_t *index = qk_is_batch_axis(matmul, back) ? &batch_index : &row_index;
    const ptrdiff_t extent = matmul->shape[matmul->ndim - 1 - back];
    offset += *index % extent * qk_stride(array, back + skipped);
    *index /= extent;
  }
  return offset;
}

static int32_t x_zero_point(const qk_matmul_task *task, ptrdiff_t row) {
  if (!task->matmul->has_x_zero_point) return 0;
  return int32_at(address_of_row(task, &task->matmul->x_zero_point, row));
}

void qk_lower_rows(const qk_matmul_task *task) {
  const qk_schedule *schedule = task->schedule;
  const qk_array *x = &task->matmul->x;
  const qk_weights *weights = &task->weights;
  qk_lowering how = {
      .type = x->type,
      .correction_factor = weights->zero_point.data ? -1 : -weights->zero_bias,
      .needs_sums = weights->offset.data != NULL,
  };
  const int32_t shift_to_int8 = x->type == QK_U8 ? 128 : 0;
  const char *next_row = address_of_row(task, x, 0);
  for (ptrdiff_t row = 0; row < task->rows; row++) {
    const char *this_row = next_row;
    const bool is_last = row + 1 == task->rows;
    if (!is_last) next_row = address_of_row(task, x, row + 1);
    const int32_t zero_point = x_zero_point(task, row);
    how.subtracted = schedule->uses_column_sums ? shift_to_int8 : zero_point;
    for (ptrdiff_t c = 0; c < schedule->chunk_count; c++) {
      const qk_chunk *chunk = &schedule->chunks[c];
      const ptrdiff_t offset = chunk->start * qk_size(x->type);
      qk_record *record = task->space->records + c * task->rows + row;
      if (!is_last) qk_prefetch_all(next_row + offset, chunk->length * qk_size(x->type));
      schedule->engine->lower(&how, chunk, this_row + offset, record);
      if (schedule->uses_column_sums) record->segment[0].zero_point = zero_point - how.subtracted;
    }
  }
}
