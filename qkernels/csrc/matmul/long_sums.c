// Exact sums that could leave int32: parts of K that are short enough are summed as usual, and added up in 64 bits.
#include "task.h"

void qk_add_to_long_totals(const qk_matmul_task *task, const qk_span *span) {
  const ptrdiff_t chunks_at_once = qk_short_k(task->matmul->x.type) / qk_longest_chunk(task->schedule);
  int64_t *long_totals = task->space->long_totals;
  if (span->starts_totals) memset(long_totals, 0, task->rows * task->columns * sizeof *long_totals);
  for (ptrdiff_t c = 0; c < span->count; c += chunks_at_once) {
    const qk_span part = {
        .chunks = span->chunks + c,
        .count = QK_MIN(chunks_at_once, span->count - c),
        .records = span->records + c * task->rows,
        .starts_totals = true,
    };
    qk_multiply_span(task, &part);
    for (ptrdiff_t row = 0; row < task->rows; row++) {
      const int32_t *sums = (const int32_t *)(task->totals + row * task->totals_stride);
      for (ptrdiff_t i = 0; i < task->columns; i++) long_totals[row * task->columns + i] += sums[i];
    }
  }
}

// Gives the chain the sums, with their bias, as the int32 or float32 that its slot asks for.
void qk_finish_long_totals(const qk_matmul_task *task) {
  const qk_matmul *matmul = task->matmul;
  const bool wants_floats = matmul->chain->operands[QK_PRODUCT_SLOT].type == QK_F32;
  for (ptrdiff_t row = 0; row < task->rows; row++) {
    const qk_array *bias = &matmul->long_bias;
    const char *biases =
        bias->data ? bias->data + qk_uneven_offset(matmul, bias, 0, task->batch, task->first_row + row) : NULL;
    const int64_t zero_point = task->column_sums ? task->space->records[row].zero_point : 0;
    qk_constant *totals = (qk_constant *)(task->totals + row * task->totals_stride);
    for (ptrdiff_t i = 0; i < task->columns; i++) {
      const ptrdiff_t column = task->first_column + i;
      int64_t sum = task->space->long_totals[row * task->columns + i];
      if (biases) sum += qk_int32_at(biases + column * matmul->long_bias_stride);
      if (zero_point) sum -= zero_point * task->column_sums[column];
      if (wants_floats) {
        totals[i].real = (float)sum;
      } else {
        totals[i].integer = matmul->wraps ? (int32_t)sum : qk_saturate(sum);
      }
    }
  }
}
