// What a task does for each operation.
#include "task.h"
#include "totals.h"

static void list_buffer_rows(const qk_rows_task *task, ptrdiff_t count, char **rows) {
  for (ptrdiff_t row = 0; row < count; row++) rows[row] = task->buffer + row * task->plan->row_bytes;
}

void qk_load_tile(qk_rows_task *task, ptrdiff_t box) {
  qk_rows_plan *plan = task->plan;
  if (task->loaded_box == box) return;
  task->loaded_box = box;
  qk_find_part(&task->reduced, &plan->reduced, box);
  const qk_part *rows = plan->goes_across ? &task->reduced : &task->kept;
  const qk_part *columns = plan->goes_across ? &task->kept : &task->reduced;
  task->x = (qk_block){task->x_rows, rows->elements, columns->elements};
  if (plan->reads_x) {
    const qk_array *x = plan->job->plain_x;
    qk_list_rows(rows, x, &plan->in_x, x->data + qk_offset_of_part(columns, x, &plan->in_x), task->x_rows);
    return;
  }
  list_buffer_rows(task, rows->elements, task->x_rows);
  const qk_buffered_tile tile = {rows, columns, task->buffer, plan->row_bytes};
  if (!qk_run_on_tile(&plan->one_thread, plan->job->load, &plan->in_x, 0, tile, task->nest)) plan->out_of_memory = true;
}

void qk_store_tile(qk_rows_task *task, qk_buffered_tile tile) {
  qk_rows_plan *plan = task->plan;
  if (!qk_run_on_tile(&plan->one_thread, plan->job->store, &plan->in_result, QK_ROWS_SLOT, tile, task->nest))
    plan->out_of_memory = true;
}

void qk_start_totals(const qk_rows_task *task, qk_row_op op, qk_total *totals) {
  const qk_total first = first_total(op, task->plan->is_float);
  for (ptrdiff_t i = 0; i < task->kept.elements; i++) totals[i] = first;
}

// Reductions.

void qk_reduce_segment(qk_rows_task *task, ptrdiff_t segment, qk_total *totals) {
  const qk_rows_plan *plan = task->plan;
  const qk_row_op op = plan->job->op;
  const ptrdiff_t end = QK_MIN((segment + 1) * plan->segment_boxes, plan->reduced.boxes);
  qk_start_totals(task, op, totals);
  for (ptrdiff_t box = segment * plan->segment_boxes; box < end; box++) {
    qk_load_tile(task, box);
    (plan->goes_across ? plan->kernels->reduce_across : plan->kernels->reduce_along)(op, plan->is_float, task->x,
                                                                                     totals);
  }
}

typedef struct __attribute__((packed, may_alias)) {
  qk_constant value;
} unaligned_lane;

static void narrow_totals(const qk_rows_task *task, const qk_total *restrict totals, unaligned_lane *restrict to) {
  const qk_rows_plan *plan = task->plan;
  const ptrdiff_t count = task->kept.elements;
  const double length = (double)plan->reduced.elements;
  if (plan->job->op == QK_MEAN) {
    for (ptrdiff_t i = 0; i < count; i++)
      to[i].value.real = (float)((plan->is_float ? totals[i].real : (double)totals[i].integer) / length);
  } else if (plan->is_float) {
    for (ptrdiff_t i = 0; i < count; i++) to[i].value.real = (float)totals[i].real;
  } else {
    for (ptrdiff_t i = 0; i < count; i++) to[i].value.integer = qk_saturate(totals[i].integer);
  }
}

static void merge_segments(qk_rows_task *task, const qk_total *found) {
  const qk_rows_plan *plan = task->plan;
  qk_total *totals = task->totals;
  if (found) {
    qk_start_totals(task, plan->job->op, totals);
  } else {
    qk_reduce_segment(task, 0, totals);
  }
  for (ptrdiff_t segment = found ? 0 : 1; segment < plan->segments; segment++) {
    const qk_total *next = found ? found + segment * plan->kept.largest : task->more_totals;
    if (!found) qk_reduce_segment(task, segment, task->more_totals);
    for (ptrdiff_t i = 0; i < task->kept.elements; i++)
      totals[i] = merge_totals(plan->job->op, plan->is_float, totals[i], next[i]);
  }
}

void qk_finish_reduction(qk_rows_task *task, const qk_total *found) {
  const qk_rows_plan *plan = task->plan;
  const qk_array *result = &plan->job->store->operands[0];
  char *to = plan->writes_result ? result->data + qk_offset_of_part(&task->kept, result, &plan->in_result)
                                 : (char *)task->factors;
  if (plan->goes_across && plan->reduced.boxes == 1 && plan->reduced.elements <= QK_SHORT_REDUCTION) {
    qk_load_tile(task, 0);
    plan->kernels->reduce_few_rows(plan->job->op, plan->is_float, task->x, to);
  } else {
    merge_segments(task, found);
    narrow_totals(task, task->totals, (unaligned_lane *)to);
  }
  if (!plan->writes_result) qk_store_tile(task, (qk_buffered_tile){.columns = &task->kept, .buffer = to});
}

// Operations that give whole rows. A row of one box is loaded once, and a longer one for each sweep.

static bool load_if_there(qk_rows_task *task, ptrdiff_t box) {
  if (box == task->plan->reduced.boxes) return false;
  qk_load_tile(task, box);
  return true;
}

#define EACH_TILE for (ptrdiff_t box = 0; load_if_there(task, box); box++)
#define EACH_ROW for (ptrdiff_t row = 0, rows = task->kept.elements; row < rows; row++)

// Where the kernels write the current tile: in the result, or else in the buffer.
static char *const *find_result_rows(qk_rows_task *task) {
  const qk_rows_plan *plan = task->plan;
  const qk_array *result = &plan->job->store->operands[0];
  if (plan->writes_result) {
    char *origin = result->data + qk_offset_of_part(&task->reduced, result, &plan->in_result);
    qk_list_rows(&task->kept, result, &plan->in_result, origin, task->result_rows);
  } else {
    list_buffer_rows(task, task->kept.elements, task->result_rows);
  }
  return task->result_rows;
}

static void finish_tile(qk_rows_task *task) {
  if (task->plan->writes_result) return;
  qk_store_tile(task, (qk_buffered_tile){&task->kept, &task->reduced, task->buffer, task->plan->row_bytes});
}

static void find_maxima(qk_rows_task *task) {
  qk_start_totals(task, QK_SOFTMAX, task->totals);
  EACH_TILE task->plan->kernels->reduce_along(QK_SOFTMAX, true, task->x, task->totals);
  EACH_ROW task->centres[row] = (float)task->totals[row].real;
}

// Rows whose powers fit the first-level cache keep them in the buffer, which is aligned.
static char *const *find_power_rows(qk_rows_task *task) {
  find_result_rows(task);
  if (!task->plan->has_buffer) return task->result_rows;
  list_buffer_rows(task, task->kept.elements, task->power_rows);
  return task->power_rows;
}

static void softmax(qk_rows_task *task) {
  const qk_row_kernels *kernels = task->plan->kernels;
  find_maxima(task);
  qk_start_totals(task, QK_SUM, task->totals);
  char *const *powers = NULL;
  EACH_TILE {
    powers = find_power_rows(task);
    kernels->sum_exponentials(task->x, task->centres, powers, task->totals);
  }
  EACH_ROW task->factors[row] = 1 / (float)task->totals[row].real;
  EACH_TILE {
    if (task->plan->reduced.boxes > 1) {
      find_power_rows(task);
      if (task->plan->has_buffer) kernels->sum_exponentials(task->x, task->centres, powers, task->totals);
    }
    kernels->normalize((qk_block){powers, task->x.count, task->x.length}, &(qk_normalization){.factors = task->factors},
                       task->result_rows);
    finish_tile(task);
  }
}

static void sum_squares(qk_rows_task *task, const float *centres, qk_total *totals) {
  qk_start_totals(task, QK_SUM, totals);
  EACH_TILE task->plan->kernels->sum_squares(task->x, centres, totals);
}

// Finds each row's mean, and leaves its squared distances from that in `totals`. The plain squares give those in the
// same sweep, unless the mean accounts for most of them; then subtracting it would cancel, and the row is swept again.
static void find_spreads(qk_rows_task *task) {
  const double share = 1 / (double)task->plan->reduced.elements;
  const double CANCELLED = -1;
  qk_total *spreads = task->totals;
  qk_total *sums = task->more_totals;
  qk_start_totals(task, QK_SUM, spreads);
  qk_start_totals(task, QK_SUM, sums);
  EACH_TILE task->plan->kernels->sum_moments(task->x, sums, spreads);
  bool any_cancels = false;
  EACH_ROW {
    const double mean = sums[row].real * share;
    const double spread = spreads[row].real - mean * sums[row].real;
    const bool is_accurate = 2 * spread >= spreads[row].real && spread < INFINITY;
    task->centres[row] = (float)mean;
    spreads[row].real = is_accurate ? spread : CANCELLED;
    any_cancels |= !is_accurate;
  }
  if (!any_cancels) return;
  qk_total *centred = task->more_totals;
  sum_squares(task, task->centres, centred);
  EACH_ROW if (spreads[row].real == CANCELLED) spreads[row] = centred[row];
}

static void find_factors(const qk_total *restrict squares, ptrdiff_t rows, double share, double epsilon,
                         float *restrict factors) {
  for (ptrdiff_t row = 0; row < rows; row++) factors[row] = 1 / sqrtf((float)(squares[row].real * share + epsilon));
}

static void norm(qk_rows_task *task) {
  const qk_rows_plan *plan = task->plan;
  const qk_rows_job *job = plan->job;
  const float *centres = job->op == QK_LAYER_NORM ? task->centres : NULL;
  centres ? find_spreads(task) : sum_squares(task, NULL, task->totals);
  const double share = 1 / (double)plan->reduced.elements;
  find_factors(task->totals, task->kept.elements, share, job->epsilon, task->factors);
  EACH_TILE {
    const ptrdiff_t start = plan->reduced.count ? task->reduced.starts[0] : 0;
    const qk_normalization how = {
        .centres = centres,
        .factors = task->factors,
        .gain = job->gain ? job->gain + start : NULL,
        .bias = job->bias ? job->bias + start : NULL,
    };
    plan->kernels->normalize(task->x, &how, find_result_rows(task));
    finish_tile(task);
  }
}

// Its rows are always one box.
static void rope(qk_rows_task *task) {
  const qk_rows_plan *plan = task->plan;
  const qk_rows_job *job = plan->job;
  qk_load_tile(task, 0);
  qk_list_rows(&task->kept, job->cos, &plan->in_x, job->cos->data, task->cos_rows);
  qk_list_rows(&task->kept, job->sin, &plan->in_x, job->sin->data, task->sin_rows);
  const qk_rotation how = {task->cos_rows, task->sin_rows, job->pairs, job->interleaved};
  plan->kernels->rotate(task->x, &how, find_result_rows(task));
  finish_tile(task);
}

static void transform_short_rows(qk_rows_task *task) {
  const qk_rows_plan *plan = task->plan;
  const qk_rows_job *job = plan->job;
  qk_load_tile(task, 0);
  list_buffer_rows(task, task->x.count, task->result_rows);
  const qk_normalization how = {.gain = job->gain, .bias = job->bias};
  plan->kernels->transform_columns(job->op, task->x, &how, (float)job->epsilon, task->result_rows);
  qk_store_tile(task, (qk_buffered_tile){&task->reduced, &task->kept, task->buffer, plan->row_bytes});
}

void qk_transform_rows(qk_rows_task *task) {
  const qk_row_op op = task->plan->job->op;
  if (task->plan->goes_across) return transform_short_rows(task);
  if (op == QK_SOFTMAX) return softmax(task);
  if (op == QK_ROPE) return rope(task);
  norm(task);
}
