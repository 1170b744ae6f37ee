// Passes a task's totals through the chain that follows the product.
#include "task.h"

enum { TOTAL_BYTES = 4 };

// Whether the rows along an axis follow on from the `spacing` of the rows within it, in every operand.
static bool continues_evenly(const qk_matmul *matmul, qk_row_spacing spacing, int back) {
  for (int i = 0; i < matmul->chain->count; i++) {
    const qk_array *operand = &matmul->chain->operands[i];
    const ptrdiff_t row_stride = qk_stride(operand, spacing.axis + matmul->has_columns);
    if (qk_stride(operand, back + matmul->has_columns) != spacing.even * row_stride) return false;
  }
  return true;
}

qk_row_spacing qk_find_row_spacing(const qk_matmul *matmul) {
  qk_row_spacing spacing = {.axis = -1, .even = 1};
  for (int back = 0; back < matmul->ndim; back++) {
    const ptrdiff_t extent = matmul->shape[matmul->ndim - 1 - back];
    if (extent == 1 || qk_is_batch_axis(matmul, back)) continue;
    if (spacing.axis < 0) spacing.axis = back;
    if (!continues_evenly(matmul, spacing, back)) break;
    spacing.even *= extent;
  }
  return spacing;
}

static ptrdiff_t even_rows_from(const qk_matmul_task *task, qk_row_spacing spacing, ptrdiff_t row) {
  return QK_MIN(task->rows - row, spacing.even - (task->first_row + row) % spacing.even);
}

// Whether the chain would only copy the totals into dense rows.
static bool copies_rows(const qk_schedule *schedule) {
  const qk_matmul *matmul = schedule->matmul;
  const qk_array *result = &matmul->chain->operands[0];
  const bool has_dense_rows = schedule->format->n == 1 || qk_stride(result, 0) == TOTAL_BYTES;
  return matmul->only_copies && has_dense_rows && !result->swapped && schedule->result.is_even;
}

static char *result_of_row(const qk_matmul_task *task, ptrdiff_t row) {
  return address_of_row(task, &task->schedule->result, row) + task->first_column * TOTAL_BYTES;
}

bool qk_sum_in_result(qk_matmul_task *task) {
  const qk_schedule *schedule = task->schedule;
  if (!copies_rows(schedule) || schedule->has_long_sums) return false;
  if (qk_columns_written(schedule, task->rows, task->columns) > task->columns) return false;
  task->totals = result_of_row(task, 0);
  task->totals_stride = schedule->result.row_stride;
  return true;
}

// Narrows the chain's loops to the task's columns and to evenly spaced rows. Loops that the product lacks stay whole.
static void narrow_nest(qk_nest *nest, const qk_matmul_task *task, int row_axis, ptrdiff_t row, ptrdiff_t rows) {
  const qk_matmul *matmul = task->matmul;
  const int first_leading_loop = matmul->has_columns;
  qk_nest_fill(nest, matmul->chain);
  for (int i = 0; i < nest->count; i++) {
    if (i == QK_PRODUCT_SLOT) continue;
    nest->base[i] +=
        qk_uneven_offset(matmul, &matmul->chain->operands[i], first_leading_loop, task->batch, task->first_row + row);
  }
  nest->base[QK_PRODUCT_SLOT] = task->totals + row * task->totals_stride;
  for (int back = 0; back < matmul->ndim; back++)
    if (matmul->shape[matmul->ndim - 1 - back] > 1) nest->extent[first_leading_loop + back] = 1;
  if (row_axis >= 0) {
    nest->extent[first_leading_loop + row_axis] = rows;
    qk_nest_strides(nest, first_leading_loop + row_axis)[QK_PRODUCT_SLOT] = task->totals_stride;
  }
  if (matmul->weights.format->n > 1) {
    ptrdiff_t *column_strides = qk_nest_strides(nest, 0);
    for (int i = 0; i < nest->count; i++) nest->base[i] += task->first_column * column_strides[i];
    nest->extent[0] = task->columns;
    column_strides[QK_PRODUCT_SLOT] = TOTAL_BYTES;
  }
}

bool qk_finish_task(const qk_matmul_task *task, qk_row_spacing spacing, const qk_runtime *runtime) {
  if (task->rows <= QK_TILE_ROWS && copies_rows(task->schedule)) {  // for so few, planning would take longer
    for (ptrdiff_t row = 0; row < task->rows; row++)
      memcpy(result_of_row(task, row), task->totals + row * task->totals_stride, task->columns * TOTAL_BYTES);
    return true;
  }
  qk_nest *nest = &task->space->nest;
  for (ptrdiff_t row = 0; row < task->rows;) {
    const ptrdiff_t rows = even_rows_from(task, spacing, row);
    narrow_nest(nest, task, spacing.axis, row, rows);
    if (!qk_run_nest(runtime, task->matmul->chain, nest)) return false;
    row += rows;
  }
  return true;
}
