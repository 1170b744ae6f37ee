// Cuts attention into tasks: some rows of a head or, where a head has few rows, some of its keys.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "qkernels/attention.h"

enum {
  OWN_AXES = 3,            // heads, rows and columns
  SHORTEST_SEGMENT = 256,  // keys
  MOST_SEGMENTS = 16,
  WIDEST_LOWERED = 1024,     // beyond this, words that cannot overflow would be too coarse
  FEWEST_LOWERED_ROWS = 32,  // that pay for lowering the keys and values
};

typedef struct {
  const qk_attention *job;
  const qk_attention_kernels *kernels;
  void (*attend_many)(const qk_head *, qk_interval, char *);
  ptrdiff_t units;  // key heads, in all batches
  ptrdiff_t rows;   // of each
  ptrdiff_t task_rows, row_tasks;
  // Few rows take their keys in segments, whose contributions are merged in order. So threads can share them.
  ptrdiff_t segments, segment_keys;
  ptrdiff_t contribution_bytes;
  char *contributions;  // [unit][segment], if they do
  char *scratch;
  ptrdiff_t scratch_bytes;
} plan;

static qk_slab slab_of(const qk_attention *job, const qk_array *array, ptrdiff_t batch, ptrdiff_t head) {
  if (!array->data) return (qk_slab){0};
  qk_slab slab = {array->data, array->type, qk_stride(array, 2), qk_stride(array, 1), qk_stride(array, 0)};
  slab.data += head * slab.head_stride;
  for (int back = OWN_AXES; batch; back++) {
    const ptrdiff_t length = job->out.shape[job->out.ndim - 1 - back];
    slab.data += batch % length * qk_stride(array, back);
    batch /= length;
  }
  return slab;
}

static qk_head head_of(const plan *p, ptrdiff_t unit) {
  const qk_attention *job = p->job;
  const ptrdiff_t group = job->heads / job->key_heads;
  const ptrdiff_t batch = unit / job->key_heads;
  const ptrdiff_t key_head = unit % job->key_heads;
  return (qk_head){
      .job = job,
      .q = slab_of(job, &job->q, batch, key_head * group),
      .k = slab_of(job, &job->k, batch, key_head),
      .v = slab_of(job, &job->v, batch, key_head),
      .mask = slab_of(job, &job->mask, batch, key_head * group),
      .k_scale = slab_of(job, &job->k_scale, batch, key_head),
      .v_scale = slab_of(job, &job->v_scale, batch, key_head),
      .out = slab_of(job, &job->out, batch, key_head * group),
      .group = group,
      .rows = p->rows,
  };
}

// The last rows come first, because under a causal mask they take longest.
static void run_rows(void *context, ptrdiff_t index, int worker) {
  const plan *p = context;
  const qk_head head = head_of(p, index / p->row_tasks);
  const ptrdiff_t start = (p->row_tasks - 1 - index % p->row_tasks) * p->task_rows;
  p->attend_many(&head, (qk_interval){start, QK_MIN(start + p->task_rows, p->rows)},
                 p->scratch + worker * p->scratch_bytes);
}

static qk_interval keys_seen(const qk_head *head) {
  return (qk_interval){qk_visible_keys(head, 0).start, qk_visible_keys(head, head->rows - 1).end};
}

static void attend_segment(const plan *p, const qk_head *head, ptrdiff_t segment, qk_contribution *to, int worker) {
  const qk_interval seen = keys_seen(head);
  const ptrdiff_t start = seen.start + segment * p->segment_keys;
  char *scratch = p->scratch + worker * p->scratch_bytes + 2 * p->contribution_bytes;
  p->kernels->attend_few(head, (qk_interval){start, QK_MIN(start + p->segment_keys, seen.end)}, to, scratch);
}

static qk_contribution *shared_contribution(const plan *p, ptrdiff_t index) {
  return (qk_contribution *)(p->contributions + index * p->contribution_bytes);
}

static void run_segment(void *context, ptrdiff_t index, int worker) {
  const plan *p = context;
  const qk_head head = head_of(p, index / p->segments);
  attend_segment(p, &head, index % p->segments, shared_contribution(p, index), worker);
}

static void merge(const plan *p, qk_contribution *restrict into, const qk_contribution *restrict next) {
  const ptrdiff_t width = qk_round_up(p->job->value_width, QK_PADDED_WIDTH);
  for (ptrdiff_t row = 0; row < p->rows; row++) {
    const float largest = QK_MAX(into->largest[row], next->largest[row]);
    const float earlier = exp2f(into->largest[row] - largest);
    const float later = exp2f(next->largest[row] - largest);
    into->largest[row] = largest;
    into->weight[row] = into->weight[row] * earlier + next->weight[row] * later;
    for (ptrdiff_t i = row * width; i < (row + 1) * width; i++)
      into->values[i] = into->values[i] * earlier + next->values[i] * later;
  }
}

static void run_few(void *context, ptrdiff_t unit, int worker) {
  const plan *p = context;
  const qk_head head = head_of(p, unit);
  char *own = p->scratch + worker * p->scratch_bytes;
  qk_contribution *all = NULL;
  for (ptrdiff_t segment = 0; segment < p->segments; segment++) {
    qk_contribution *next = p->contributions ? shared_contribution(p, unit * p->segments + segment)
                                             : (qk_contribution *)(own + (segment ? p->contribution_bytes : 0));
    if (!p->contributions) attend_segment(p, &head, segment, next, worker);
    if (all) merge(p, all, next);
    if (!all) all = next;
  }
  const ptrdiff_t width = p->job->value_width;
  for (ptrdiff_t row = 0; row < p->rows; row++) {
    float *values = all->values + row * qk_round_up(width, QK_PADDED_WIDTH);
    const float factor = all->weight[row] == 0 ? 0 : 1 / all->weight[row];
    for (ptrdiff_t i = 0; i < width; i++) values[i] *= factor;
    memcpy(qk_query_row(&head, &head.out, row), values, width * sizeof(float));
  }
}

static double estimate_nanoseconds(const plan *p, ptrdiff_t keys) {
  enum { PRODUCTS_PER_NANOSECOND = 100, OTHER_PRODUCTS = 16 };
  const double rows = (double)(p->rows + 2);  // reading a key costs about as much as two rows
  return (double)p->units * rows * (double)keys * (double)(p->job->width + p->job->value_width + OTHER_PRODUCTS) /
         PRODUCTS_PER_NANOSECOND;
}

qk_attention_report qk_run_attention(const qk_runtime *runtime, const qk_attention *job) {
  plan p = {.job = job, .kernels = runtime->backend->attention, .units = job->key_heads};
  for (int axis = 0; axis < job->out.ndim - OWN_AXES; axis++) p.units *= job->out.shape[axis];
  if (!p.units || !job->heads || !job->queries || !job->value_width) return (qk_attention_report){1, "empty"};
  p.rows = job->heads / job->key_heads * job->queries;
  const qk_head first = head_of(&p, 0);
  const ptrdiff_t keys = keys_seen(&first).end - keys_seen(&first).start;
  const double nanoseconds = estimate_nanoseconds(&p, keys);
  int threads = qk_threads_for(runtime, nanoseconds);

  const bool has_few_rows = p.rows <= QK_FEW_ROWS;
  const bool lowers = job->may_lower && p.kernels->attend_many_in_words && job->width <= WIDEST_LOWERED &&
                      p.rows >= FEWEST_LOWERED_ROWS;
  p.attend_many = lowers ? p.kernels->attend_many_in_words : p.kernels->attend_many;
  p.task_rows = QK_MOST_QUERIES;
  while (threads > 1 && p.task_rows > QK_TILE_QUERIES && p.units * qk_ceil_div(p.rows, p.task_rows) < 2 * threads)
    p.task_rows /= 2;
  p.row_tasks = qk_ceil_div(p.rows, p.task_rows);
  p.segment_keys = qk_round_up(QK_MAX(SHORTEST_SEGMENT, qk_ceil_div(keys, MOST_SEGMENTS)), QK_KEY_BLOCK);
  p.segments = QK_MAX(1, qk_ceil_div(keys, p.segment_keys));
  const ptrdiff_t values_bytes = QK_FEW_ROWS * qk_round_up(job->value_width, QK_PADDED_WIDTH) * sizeof(float);
  p.contribution_bytes = has_few_rows ? sizeof(qk_contribution) + values_bytes : 0;
  p.scratch_bytes = 2 * p.contribution_bytes + qk_attention_bytes(job, QK_MIN(p.rows, p.task_rows));
  const bool shares_keys = has_few_rows && threads > 1 && p.segments > 1 && p.units < 4 * threads;
  const ptrdiff_t segment_tasks = shares_keys ? p.units * p.segments : 0;

  char *memory = malloc(QK_LINE + threads * p.scratch_bytes + segment_tasks * p.contribution_bytes);
  if (!memory) return (qk_attention_report){0, ""};
  p.scratch = qk_align(memory);
  if (shares_keys) {
    p.contributions = p.scratch + threads * p.scratch_bytes;
    threads = qk_parallel(run_segment, &p, segment_tasks, threads, nanoseconds);
    for (ptrdiff_t unit = 0; unit < p.units; unit++) run_few(&p, unit, 0);
  } else {
    threads = qk_parallel(has_few_rows ? run_few : run_rows, &p, p.units * p.row_tasks, threads, nanoseconds);
  }
  free(memory);
  return (qk_attention_report){threads, has_few_rows ? "f32_few_rows" : lowers ? "int16_many_rows" : "f32_many_rows"};
}
