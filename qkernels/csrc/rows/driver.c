// Plans a job on rows, and shares its tasks among the threads.
#include <stdlib.h>

#include "task.h"

enum {
  LANE_BYTES = 4,
  LONGEST_PIECE = 8192,   // of a reduction along rows
  LONGEST_ROW = 1 << 16,  // that the other operations hold whole
  MOST_ROWS = 256,        // of a tile
  MOST_COLUMNS = 2048,    // of a tile that goes across
  ACROSS_ROWS = 32,
  MOST_SEGMENTS = 16,
  SHORTEST_SEGMENT = 1 << 16,  // elements of each row
};

// The input that spans most, whose layout the tiles should follow.
static const qk_array *largest_input(const qk_job *load) {
  const qk_array *largest = NULL;
  ptrdiff_t most = 0;
  for (const qk_array *array = load->operands + 1; array < load->operands + load->count; array++) {
    ptrdiff_t elements = 1;
    for (int axis = 0; axis < array->ndim; axis++) elements *= array->strides[axis] ? array->shape[axis] : 1;
    if (elements > most) largest = array;
    most = QK_MAX(most, elements);
  }
  return largest;
}

static void map_axes(qk_rows_plan *plan) {
  const qk_rows_job *job = plan->job;
  int result_back = 0;
  for (int axis = job->load->ndim - 1; axis >= 0; axis--) {
    plan->in_x.backs[axis] = (int8_t)(job->load->ndim - 1 - axis);
    plan->in_result.backs[axis] = (int8_t)result_back;
    result_back += job->keeps_axes || !(job->reduced_axes >> axis & 1);
  }
}

// The lanes that lie together in x along the first axes of a set.
static ptrdiff_t adjacent_elements(const qk_rows_plan *plan, const qk_axis_set *set, const qk_array *x) {
  ptrdiff_t elements = 1;
  for (int i = 0; x && i < set->count; i++) {
    if (qk_abs(qk_stride(x, plan->in_x.backs[set->axes[i]])) != elements * qk_size(x->type)) break;
    elements *= set->lengths[i];
  }
  return elements;
}

// Over the last axis alone, only its length decides, so that a row's bits do not depend on the other rows.
static bool should_go_across(const qk_rows_plan *plan, const qk_array *x) {
  const qk_rows_job *job = plan->job;
  if (plan->reduced.elements < QK_SHORTEST_ALONG) return job->op != QK_ROPE;
  if (!qk_is_reduction(job->op)) return false;
  if (job->reduced_axes == (uint64_t)1 << (job->load->ndim - 1)) return false;
  return plan->kept.elements >= QK_SHORTEST_ALONG && adjacent_elements(plan, &plan->reduced, x) < QK_SHORTEST_ALONG;
}

static void cut_into_tiles(qk_rows_plan *plan, const qk_array *x, int threads) {
  const qk_row_op op = plan->job->op;
  const qk_array *plain_x = plan->job->plain_x;
  const ptrdiff_t tile = plan->one_thread.tuning->l1_bytes / 2 / LANE_BYTES;  // it stays cached through all sweeps
  const ptrdiff_t share = threads > 1 ? qk_ceil_div(plan->kept.elements, threads) : plan->kept.elements;
  qk_axis_set *columns = plan->goes_across ? &plan->kept : &plan->reduced;
  qk_axis_set *rows = plan->goes_across ? &plan->reduced : &plan->kept;
  if (plan->goes_across) {
    qk_cut_axes(columns, QK_MIN(MOST_COLUMNS, QK_MAX(share, MOST_ROWS)));
    qk_cut_axes(rows, ACROSS_ROWS * QK_MAX(1, MOST_ROWS * 2 / QK_MAX(columns->largest, ACROSS_ROWS)));
  } else {
    qk_cut_axes(columns, op == QK_ROPE ? PTRDIFF_MAX : qk_is_reduction(op) ? LONGEST_PIECE : LONGEST_ROW);
    const ptrdiff_t length = QK_MAX(columns->largest, 1);
    // Rows that lie across the cache lines of x need to be taken together.
    const bool is_transposed = adjacent_elements(plan, rows, x) > 1;
    const ptrdiff_t fitting =
        is_transposed ? QK_MIN(QK_MAX(tile / length, QK_LINE), 2 * LONGEST_ROW / length) : tile / length;
    qk_cut_axes(rows, QK_MAX(1, QK_MIN(QK_MIN(fitting, MOST_ROWS), share)));
  }
  plan->most_rows = rows->largest;
  plan->row_bytes = columns->largest * LANE_BYTES;
  plan->reads_x = plain_x && qk_is_dense(columns, plain_x, &plan->in_x);
  const qk_axis_set *written = qk_is_reduction(op) ? &plan->kept : columns;
  const bool transposes_result = plan->goes_across && !qk_is_reduction(op);
  plan->writes_result = plan->job->stores_plainly && !transposes_result &&
                        qk_is_dense(written, &plan->job->store->operands[0], &plan->in_result);
  const bool holds_powers = op == QK_SOFTMAX && columns->largest <= tile;
  plan->has_buffer = !plan->reads_x || (!plan->writes_result && !qk_is_reduction(op)) || holds_powers;
}

static void cut_into_segments(qk_rows_plan *plan) {
  const ptrdiff_t wanted = QK_MAX(
      1, QK_MIN(MOST_SEGMENTS, plan->reduced.elements / (plan->goes_across ? LONGEST_PIECE / 8 : SHORTEST_SEGMENT)));
  plan->segment_boxes = QK_MAX(1, qk_ceil_div(plan->reduced.boxes, wanted));
  plan->segments = QK_MAX(1, qk_ceil_div(plan->reduced.boxes, plan->segment_boxes));
}

// Shares out a thread's memory, and returns its end.
static char *lay_out_workspace(qk_rows_task *task, const qk_rows_plan *plan, char *next) {
  const ptrdiff_t list_bytes = plan->most_rows * sizeof(char *);
  const ptrdiff_t totals_bytes = plan->kept.largest * sizeof(qk_total);
  task->buffer = qk_take(&next, plan->has_buffer ? qk_round_up(plan->most_rows * plan->row_bytes, QK_LINE) : 0);
  task->totals = qk_take(&next, totals_bytes);
  task->more_totals = qk_take(&next, totals_bytes);
  task->centres = qk_take(&next, totals_bytes);
  task->factors = qk_take(&next, totals_bytes);
  task->x_rows = qk_take(&next, list_bytes);
  task->result_rows = qk_take(&next, list_bytes);
  task->power_rows = qk_take(&next, list_bytes);
  task->cos_rows = qk_take(&next, list_bytes);
  task->sin_rows = qk_take(&next, list_bytes);
  task->nest = qk_take(&next, QK_MAX(qk_nest_bytes(plan->job->load), qk_nest_bytes(plan->job->store)));
  return next;
}

static void start_task(qk_rows_task *task, qk_rows_plan *plan, ptrdiff_t box, int worker) {
  task->plan = plan;
  task->loaded_box = -1;
  qk_find_part(&task->kept, &plan->kept, box);
  lay_out_workspace(task, plan, plan->workspaces + worker * plan->workspace_bytes);
}

static void run_segment(void *context, ptrdiff_t index, int worker) {
  qk_rows_plan *plan = context;
  qk_rows_task task;
  start_task(&task, plan, index / plan->segments, worker);
  qk_reduce_segment(&task, index % plan->segments, plan->segment_totals + index * plan->kept.largest);
}

static void run_box(qk_rows_plan *plan, ptrdiff_t box, int worker) {
  qk_rows_task task;
  start_task(&task, plan, box, worker);
  if (!qk_is_reduction(plan->job->op)) return qk_transform_rows(&task);
  qk_finish_reduction(&task,
                      plan->segment_totals ? plan->segment_totals + box * plan->segments * plan->kept.largest : NULL);
}

static void run_boxes(void *context, ptrdiff_t index, int worker) {
  qk_rows_plan *plan = context;
  const ptrdiff_t end = plan->kept.boxes * (index + 1) / plan->tasks;
  for (ptrdiff_t box = plan->kept.boxes * index / plan->tasks; box < end; box++) run_box(plan, box, worker);
}

static double estimate_nanoseconds(const qk_rows_job *job) {
  const float own = job->op == QK_SOFTMAX ? 0.15f : qk_is_reduction(job->op) ? 0.025f : 0.06f;
  const float jobs = (job->plain_x ? 0 : job->load->nanoseconds) + (job->stores_plainly ? 0 : job->store->nanoseconds);
  return (double)qk_job_size(job->load) * (own + jobs);
}

int qk_run_rows(const qk_runtime *runtime, const qk_rows_job *job) {
  if (qk_job_size(job->store) == 0) return 1;
  qk_rows_plan plan;
  plan.job = job;
  plan.kernels = runtime->backend->rows;
  plan.one_thread = *runtime;
  plan.one_thread.threads = 1;
  plan.is_float = job->load->operands[0].type == QK_F32;
  atomic_init(&plan.out_of_memory, false);
  const qk_array *x = largest_input(job->load);
  map_axes(&plan);
  qk_collect_axes(&plan.kept, job->load, ~job->reduced_axes, x);
  qk_collect_axes(&plan.reduced, job->load, job->reduced_axes, x);
  plan.goes_across = should_go_across(&plan, x);
  const double nanoseconds = estimate_nanoseconds(job);
  int threads = qk_threads_for(runtime, nanoseconds);
  cut_into_tiles(&plan, x, threads);
  cut_into_segments(&plan);

  const bool shares_rows =
      qk_is_reduction(job->op) && plan.segments > 1 && threads > 1 && plan.kept.boxes < 2 * threads;
  const ptrdiff_t segment_tasks = shares_rows ? plan.kept.boxes * plan.segments : 0;
  qk_rows_task unused;
  plan.workspace_bytes = qk_round_up(lay_out_workspace(&unused, &plan, (char *)&unused) - (char *)&unused, QK_LINE);
  char *memory =
      malloc(QK_LINE + threads * plan.workspace_bytes + segment_tasks * plan.kept.largest * sizeof(qk_total));
  if (!memory) return 0;
  plan.workspaces = qk_align(memory);
  plan.segment_totals = shares_rows ? (qk_total *)(plan.workspaces + threads * plan.workspace_bytes) : NULL;
  if (shares_rows) {
    threads = qk_parallel(run_segment, &plan, segment_tasks, threads, nanoseconds);
    for (ptrdiff_t box = 0; box < plan.kept.boxes; box++) run_box(&plan, box, 0);
  } else {
    plan.tasks = QK_MIN(plan.kept.boxes, qk_tasks_for(runtime->tuning, threads, nanoseconds));
    threads = qk_parallel(run_boxes, &plan, plan.tasks, threads, nanoseconds);
  }
  free(memory);
  return plan.out_of_memory ? 0 : threads;
}
