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
  const qk_schedule *schedule = task->schedule;
  const qk_weights *weights = &task->matmul->weights;
  const ptrdiff_t offset = qk_offset(task->matmul, &schedule->matrices, task->batch, 0);
  task->matrix = weights->matrices.data + offset * (weights->is_plain ? 1 : qk_matrix_bytes(schedule->format));
  if (schedule->uses_column_sums)
    task->column_sums = weights->column_sums + offset * qk_round_up(schedule->format->n, QK_COLUMN_SUMS);
}

static void clear_totals(const qk_matmul_task *task) {
  for (ptrdiff_t row = 0; row < task->rows; row++)
    memset(task->totals + row * task->totals_stride, 0, task->columns * sizeof(float));
}

// `block` identifies the task's rows.
static void multiply(const qk_matmul_task *task, ptrdiff_t block) {
  const qk_schedule *schedule = task->schedule;
  qk_workspace *space = task->space;
  if (schedule->is_small) return qk_multiply_small(task);
  if (schedule->chunk_count == 0) return clear_totals(task);
  qk_span span = {
      .chunks = schedule->chunks, .count = schedule->chunk_count, .records = space->records, .starts_totals = true};
  for (;;) {
    const qk_stretch *last = &span.chunks[span.count - 1].stretch;
    const ptrdiff_t end = last->start + last->length;
    span.ends_k = end == schedule->format->k;
    if (!schedule->is_one_span || space->lowered_block != block) qk_lower_rows(task, &span);
    space->lowered_block = block;
    schedule->has_long_sums ? qk_add_to_long_totals(task, &span) : qk_multiply_span(task, &span);
    if (span.ends_k) break;
    span.chunks = space->chunks;
    span.count = qk_cut_span(schedule, end, space->chunks);
    span.starts_totals = false;
  }
  if (schedule->has_long_sums) qk_finish_long_totals(task);
}

// Tasks are numbered by strip, then by block of rows, then by batch.
static void run_task(void *context, ptrdiff_t index, int worker) {
  shared_state *shared = context;
  const qk_schedule *schedule = &shared->schedule;
  const ptrdiff_t block = index / schedule->strips;
  qk_matmul_task task = {
      .schedule = schedule,
      .matmul = schedule->matmul,
      .space = &shared->workspaces[worker],
      .batch = block / schedule->blocks * schedule->task_batches,
      .first_row = block % schedule->blocks * schedule->block_rows,
      .first_column = index % schedule->strips * schedule->strip_columns,
  };
  task.rows = QK_MIN(schedule->block_rows, schedule->rows - task.first_row);
  task.columns = QK_MIN(schedule->strip_columns, schedule->format->n - task.first_column);
  const ptrdiff_t end_batch = QK_MIN(task.batch + schedule->task_batches, schedule->batches);
  for (; task.batch < end_batch; task.batch++) {
    choose_matrix(&task);
    task.totals = task.space->totals;
    task.totals_stride = shared->totals_stride;
    const bool needs_chain = !qk_sum_in_result(&task);
    multiply(&task, block);
    if (needs_chain && !qk_finish_task(&task, shared->spacing, &shared->one_thread)) shared->out_of_memory = true;
  }
}

static ptrdiff_t totals_stride(const qk_schedule *schedule) {
  if (schedule->is_small) return schedule->format->n * sizeof(float);  // so that the chain sees one long run
  // The widest tile may start at the last sheet. The spare line keeps the stride from being a power of two, so that
  // rows spread over the cache.
  const ptrdiff_t columns = qk_round_up(QK_MIN(schedule->strip_columns, schedule->format->n), QK_SHEET);
  const ptrdiff_t overhang = (QK_TILE_SHEETS - 1) * QK_SHEET;
  return (columns + overhang) * sizeof(float) + QK_LINE;
}

// Returns the allocation to free, or NULL if there is no memory.
static void *allocate_workspaces(shared_state *shared) {
  const qk_schedule *schedule = &shared->schedule;
  const ptrdiff_t rows = schedule->block_rows;
  shared->totals_stride = totals_stride(schedule);
  const ptrdiff_t nest_bytes = qk_round_up(qk_nest_bytes(schedule->matmul->chain), QK_LINE);
  const ptrdiff_t chunks_bytes =
      schedule->is_one_span ? 0 : qk_round_up(schedule->span_capacity * sizeof(qk_chunk), QK_LINE);
  const ptrdiff_t records_bytes = schedule->is_small ? 0 : schedule->span_capacity * rows * sizeof(qk_record);
  const ptrdiff_t starts_bytes = schedule->matmul->balance ? rows * QK_START_BYTES : 0;
  const int sheets = schedule->is_small ? 1 : QK_TILE_SHEETS;
  const ptrdiff_t parameters_bytes = sheets * sizeof(qk_parameters);
  const ptrdiff_t widened_bytes = sheets * QK_WIDENED_BYTES;
  const ptrdiff_t expanded_bytes = schedule->engine->expand ? QK_MIN(sheets, 2) * sizeof(qk_expanded_sheet) : 0;
  const ptrdiff_t totals_bytes = qk_round_up(rows * shared->totals_stride, QK_LINE);
  const ptrdiff_t long_totals_bytes = schedule->has_long_sums ? 2 * totals_bytes : 0;
  const ptrdiff_t bytes = nest_bytes + chunks_bytes + records_bytes + starts_bytes + parameters_bytes + widened_bytes +
                          expanded_bytes + totals_bytes + long_totals_bytes;
  char *memory = malloc(QK_LINE + schedule->threads * (sizeof(qk_workspace) + bytes));
  if (!memory) return NULL;

  shared->workspaces = (qk_workspace *)qk_align(memory);
  char *next = (char *)(shared->workspaces + schedule->threads);
  for (int i = 0; i < schedule->threads; i++) {
    qk_workspace *space = &shared->workspaces[i];
    space->lowered_block = -1;
    qk_nest_place(&space->nest, schedule->matmul->chain, qk_take(&next, nest_bytes));
    space->chunks = qk_take(&next, chunks_bytes);
    space->records = qk_take(&next, records_bytes);
    space->row_starts = starts_bytes ? qk_take(&next, starts_bytes) : NULL;
    space->parameters = qk_take(&next, parameters_bytes);
    space->widened = qk_take(&next, widened_bytes);
    space->expanded = qk_take(&next, expanded_bytes);
    space->totals = qk_take(&next, totals_bytes);
    space->long_totals = qk_take(&next, long_totals_bytes);
  }
  return memory;
}

// Returns the number of threads, or 0 if memory ran out.
static int run_tasks(shared_state *shared) {
  const qk_schedule *schedule = &shared->schedule;
  if (schedule->strips == 0) return 1;
  const ptrdiff_t tasks = qk_ceil_div(schedule->batches, schedule->task_batches) * schedule->blocks * schedule->strips;
  shared->spacing = qk_find_row_spacing(schedule->matmul);
  void *memory = allocate_workspaces(shared);
  if (!memory) return 0;
  const int threads = qk_parallel(run_task, shared, tasks, schedule->threads, schedule->nanoseconds);
  free(memory);
  return shared->out_of_memory ? 0 : threads;
}

static const char *name_of_source(const qk_schedule *schedule) {
  if (schedule->is_small) return "small";
  if (schedule->is_thin) return "thin";
  const qk_route route = qk_choose_route(schedule, schedule->block_rows, true, true);
  if (route.expands) return "expanded";
  return route.widens ? "widened" : "packed";
}

qk_matmul_report qk_run_matmul(const qk_runtime *runtime, const qk_matmul *matmul) {
  shared_state shared = {.one_thread = *runtime};
  shared.one_thread.threads = 1;
  const qk_schedule *schedule = &shared.schedule;
  if (!qk_make_schedule(&shared.schedule, runtime, matmul)) return (qk_matmul_report){0};
  const qk_matmul_report report = {
      .threads = run_tasks(&shared),
      .engine = schedule->engine->name,
      .source = name_of_source(schedule),
      .reason = schedule->reason,
  };
  free(schedule->chunks);
  return report;
}
