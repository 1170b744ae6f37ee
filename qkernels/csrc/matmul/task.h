// One task of a matmul: a block of rows by a strip of columns. It lowers its rows, multiplies them into totals, and
// passes those through the chain.
#pragma once
#include <string.h>

#include "schedule.h"

// A thread's scratch memory.
typedef struct {
  _Alignas(QK_LINE) ptrdiff_t lowered_block;  // which block of rows the records hold, or -1
  qk_nest nest;
  qk_chunk *chunks;    // of the current span, if there are several
  qk_record *records;  // [chunk][row]
  char *row_starts;    // NULL without a balance
  qk_parameters *parameters;
  char *widened;
  qk_expanded_sheet *expanded;
  char *totals;
  int64_t *long_totals;
} qk_workspace;

// Which rows the chain can take as one loop.
typedef struct {
  int axis;        // the innermost axis of rows, in places before the last leading axis; -1 if there is none
  ptrdiff_t even;  // this many consecutive rows are evenly spaced in all of the chain's operands
} qk_row_spacing;

typedef struct {
  const qk_schedule *schedule;
  const qk_matmul *matmul;
  qk_workspace *space;
  ptrdiff_t batch;
  const char *matrix;
  const int32_t *column_sums;  // of that matrix, if they are used
  ptrdiff_t first_row, rows;
  ptrdiff_t first_column, columns;
  char *totals;  // int32 if the product is exact, else float32
  ptrdiff_t totals_stride;
} qk_matmul_task;

// Some chunks, and their records.
typedef struct {
  const qk_chunk *chunks;
  ptrdiff_t count;
  qk_record *records;
  bool starts_totals;
  bool ends_k;
} qk_span;

void qk_lower_rows(const qk_matmul_task *task, const qk_span *span);
void qk_multiply_span(const qk_matmul_task *task, const qk_span *span);
// The columns that the tiles for so many rows may write, given those that there are.
ptrdiff_t qk_columns_written(const qk_schedule *schedule, ptrdiff_t rows, ptrdiff_t columns);
void qk_multiply_small(const qk_matmul_task *task);

// For an exact sum that could leave int32.
void qk_add_to_long_totals(const qk_matmul_task *task, const qk_span *span);
void qk_finish_long_totals(const qk_matmul_task *task);

qk_row_spacing qk_find_row_spacing(const qk_matmul *matmul);
// Where the chain would only copy the totals, this points them at the result itself, and returns true.
bool qk_sum_in_result(qk_matmul_task *task);
// Returns false if memory ran out.
bool qk_finish_task(const qk_matmul_task *task, qk_row_spacing spacing, const qk_runtime *runtime);

QK_INLINE char *address_of_row(const qk_matmul_task *task, const qk_leading *leading, ptrdiff_t row) {
  return leading->array->data + qk_offset(task->matmul, leading, task->batch, task->first_row + row);
}

QK_INLINE int32_t x_zero_point(const qk_matmul_task *task, ptrdiff_t row) {
  if (!task->matmul->x_zero_point.data) return 0;
  return qk_int32_at(address_of_row(task, &task->schedule->x_zero_point, row));
}
