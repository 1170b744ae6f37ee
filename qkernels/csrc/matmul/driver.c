// Runs a matmul's tasks, each in the workspace of its thread.
#include <stdatomic.h>
#include <stdlib.h>

#include "task.h"

typedef struct {
  qk_schedule schedule;
  qk_row_spacing spacing;
  qk_runtime one_thread;  // for the chain, within a task
  ptrdiff_t totals_stride;
  qk_workspace *workspaces;
  atomic_bool out_of_memory;
} shared_state;

static void choose_matrix(qk_matmul_task *task) {
  qk_weights *weights = &task->weights;
  *weights = task->matmul->weights;
  const ptrdiff_t matrix = qk_row_offset(task, &task->matmul->weight_batch, 0, 0);
  qk_weight_part *parts[] = {&weights->codes, &weights->scale, &weights->zero_point, &weights->offset,
                             &weights->column_sums};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
    if (parts[i]->data) parts[i]->data += matrix * parts[i]->batch_stride;
  if (weights->bits == 8) weights->zero_bias -= task->schedule->engine->code_offset;
}

// Tasks are numbered by strip, then by block of rows, then by batch.
static void run_task(void *context, ptrdiff_t index, int worker) {
  shared_state *shared = context;
  const qk_schedule *schedule = &shared->schedule;
  const ptrdiff_t block = index / schedule->strips;
  qk_workspace *space = &shared->workspaces[worker];
  qk_matmul_task task = {
      .schedule = schedule,
      .matmul = schedule->matmul,
      .space = space,
      .batch = block / schedule->blocks,
      .first_row = block % schedule->blocks * schedule->block_rows,
      .first_column = index % schedule->strips * schedule->strip_columns,
      .totals = space->totals,
      .totals_stride = shared->totals_stride,
  };
  task.rows = QK_MIN(schedule->block_rows, schedule->rows - task.first_row);
  task.columns = QK_MIN(schedule->strip_columns, schedule->matmul->weights.n - task.first_column);
  choose_matrix(&task);
  if (space->lowered_block != block) qk_lower_rows(&task);
  space->lowered_block = block;
  const bool needs_chain = !qk_sum_in_result(&task, shared->spacing);
  qk_multiply(&task);
  if (needs_chain && !qk_finish_task(&task, shared->spacing, &shared->one_thread)) shared->out_of_memory = true;
}

// Returns the allocation to free, or NULL if there is no memory.
static void *allocate_workspaces(shared_state *shared) {
  const qk_schedule *schedule = &shared->schedule;
  const ptrdiff_t rows = schedule->block_rows;
  // The spare line keeps the stride from being a power of two, so that rows spread over the cache.
  shared->totals_stride = schedule->strip_columns * sizeof(float) + QK_LINE;
  const ptrdiff_t nest_bytes = qk_round_up(qk_nest_bytes(schedule->matmul->chain), QK_LINE);
  const ptrdiff_t records_bytes = schedule->chunk_count * rows * sizeof(qk_record);
  const ptrdiff_t expanded_bytes = qk_expands(schedule, rows) ? QK_BLOCK_PANELS * sizeof(qk_expanded_panel) : 0;
  const ptrdiff_t totals_bytes = rows * shared->totals_stride;
  const ptrdiff_t long_totals_bytes = has_long_sums(schedule->matmul) ? 2 * totals_bytes : 0;
  const ptrdiff_t bytes = nest_bytes + records_bytes + expanded_bytes + totals_bytes + long_totals_bytes;
  char *memory = malloc(QK_LINE + schedule->threads * (sizeof(qk_workspace) + bytes));
  if (!memory) return NULL;

  shared->workspaces = (qk_workspace *)qk_align(memory);
  char *next = (char *)(shared->workspaces + schedule->threads);
  for (int i = 0; i < schedule->threads; i++) {
    qk_workspace *space = &shared->workspaces[i];
    space->lowered_block = -1;
    qk_nest_place(&space->nest, schedule->matmul->chain, qk_take(&next, nest_bytes));
    space->records = qk_take(&next, records_bytes);
    space->expanded = qk_take(&next, expanded_bytes);
    space->totals = qk_take(&next, totals_bytes);
    space->long_totals = qk_take(&next, long_totals_bytes);
  }
  return memory;
}

// Returns the number of threads, or 0 if memory ran out.
static int run_tasks(shared_state *shared) {
  const qk_schedule *schedule = &shared->schedule;
  const ptrdiff_t tasks = schedule->batches * schedule->blocks * schedule->strips;
  if (tasks == 0) return 1;
  shared->spacing = qk_find_row_spacing(schedule->matmul);
  void *memory = allocate_workspaces(shared);
  if (!memory) return 0;
  const int threads = qk_parallel(run_task, shared, tasks, schedule->threads, schedule->nanoseconds);
  free(memory);
  return shared->out_of_memory ? 0 : threads;
}

qk_matmul_report qk_run_matmul(const qk_runtime *runtime, const qk_matmul *matmul) {
  shared_state shared = {.one_thread = *runtime};
  shared.one_thread.threads = 1;
  const qk_schedule *schedule = &shared.schedule;
  if (!qk_make_schedule(&shared.schedule, runtime, matmul)) return (qk_matmul_report){0};
  const qk_matmul_report report = {
      .threads = run_tasks(&shared),
      .engine = schedule->engine->name,
      .source = qk_expands(schedule, schedule->block_rows) ? "expanded" : "packed",
      .reason = schedule->reason,
  };
  free(schedule->chunks);
  return report;
}
