// How a job on rows is cut into tasks, and what each has to work with. A task takes a box of the kept axes at a time.
#pragma once
#include <stdatomic.h>

#include "boxes.h"

typedef struct {
  const qk_rows_job *job;
  const qk_row_kernels *kernels;
  qk_runtime one_thread;
  bool is_float;
  qk_axis_set kept, reduced;
  qk_axis_map in_x, in_result;
  bool goes_across;             // the columns of a tile are the kept axes
  bool reads_x, writes_result;  // the kernels do so themselves

  // A long reduction is cut into segments, whose totals are merged in order. So threads can share it.
  ptrdiff_t segments, segment_boxes;
  qk_total *segment_totals;  // [task][segment][element], if they do

  bool has_buffer;
  ptrdiff_t tasks;
  ptrdiff_t row_bytes;  // in a buffer
  ptrdiff_t most_rows;
  ptrdiff_t workspace_bytes;
  char *workspaces;
  atomic_bool out_of_memory;
} qk_rows_plan;

typedef struct {
  qk_rows_plan *plan;
  qk_part kept, reduced;
  ptrdiff_t loaded_box;  // of the reduced axes, or -1
  qk_block x;
  // The thread's memory.
  char *buffer;
  char **x_rows, **result_rows, **power_rows, **cos_rows, **sin_rows;
  qk_total *totals, *more_totals;
  float *centres, *factors;
  void *nest;
} qk_rows_task;

// Makes `task->x` the tile of one box of the reduced axes.
void qk_load_tile(qk_rows_task *task, ptrdiff_t box);
void qk_store_tile(qk_rows_task *task, qk_buffered_tile tile);
void qk_start_totals(const qk_rows_task *task, qk_row_op op, qk_total *totals);

void qk_reduce_segment(qk_rows_task *task, ptrdiff_t segment, qk_total *totals);
// Takes the totals of the segments from `found`, or else computes them.
void qk_finish_reduction(qk_rows_task *task, const qk_total *found);
void qk_transform_rows(qk_rows_task *task);
