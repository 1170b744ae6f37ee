// One task of a matmul: a block of rows by a strip of columns. It lowers its rows, multiplies them into totals, and
// passes those through the chain.
#pragma once
#include <string.h>

#include "schedule.h"

enum { QK_BLOCK_PANELS = 4 };  // that are expanded together

// A thread's scratch memory.
typedef struct {
  _Alignas(QK_LINE) ptrdiff_t lowered_block;  // which block of rows the records hold, or -1
  qk_nest nest;
  qk_record *records;  // [chunk][row]
  qk_expanded_panel *expanded;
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
  qk_weights weights;  // of this batch
  ptrdiff_t batch;
  ptrdiff_t first_row, rows;
  ptrdiff_t first_column, columns;
  char *totals;  // int32 if the product is exact, else float32
  ptrdiff_t totals_stride;
} qk_matmul_task;

// The offset of a row of the task in an array whose last `skipped` axes are not leading ones.
ptrdiff_t qk_row_offset(const qk_matmul_task *task, const qk_array *array, ptrdiff_t row, int skipped);

void qk_lower_rows(const qk_matmul_task *task);
void qk_multiply(const qk_matmul_task *task);

qk_row_spacing qk_find_row_spacing(const qk_matmul *matmul);
// Where the chain would only copy the totals, this points them at the result itself, and returns true.
bool qk_sum_in_result(qk_matmul_task *task, qk_row_spacing spacing);
// Returns false if memory ran out.
bool qk_finish_task(const qk_matmul_task *task, qk_row_spacing spacing, const qk_runtime *runtime);

// Whether an exact sum could leave int32.
QK_INLINE bool has_long_sums(const qk_matmul *matmul) { return matmul->exact && matmul->weights.k > QK_SHORT_K; }

QK_INLINE const char *address_of_row(const qk_matmul_task *task, const qk_array *array, ptrdiff_t row) {
  return array->data + qk_row_offset(task, array, row, 0);
}

QK_INLINE int32_t int32_at(const char *address) {
  int32_t value;
  memcpy(&value, address, sizeof value);
  return value;
}
