// Runs a job tile by tile, on the pool if it is large.
#include <stdlib.h>
#include <string.h>

#include "plan.h"

typedef struct {
  qk_box box;
  int operand;
  ptrdiff_t steps_per_period, offset;  // the buffer's, in a thread's scratch
} staging;

// What a thread's buffer holds, so that a repeating operand is staged once.
typedef struct {
  const char *source;
  ptrdiff_t periods, rows;
} contents;

typedef struct {
  qk_plan plan;
  const qk_layout_kernels *layout;
  staging *staged;
  char *scratch;  // per thread: a `contents` for each staged operand, then the buffers
  ptrdiff_t scratch_stride, tasks;
} run;

static void move_tile(const run *r, const staging *s, char *buffer, char *source, ptrdiff_t periods, ptrdiff_t rows) {
  ptrdiff_t extent[QK_BOX_RANK];
  memcpy(extent, s->box.extent, sizeof extent);
  extent[s->box.ndim - 2] = periods * s->steps_per_period;
  extent[s->box.ndim - 1] = rows;
  r->layout->move(&s->box, extent, buffer, source);
}

static void run_tile(const run *r, char *const *origin, ptrdiff_t begin, ptrdiff_t end, ptrdiff_t rows, char *scratch) {
  const qk_plan *plan = &r->plan;
  const ptrdiff_t *flat_strides = qk_nest_strides(plan->nest, plan->flat),
                  *row_strides = flat_strides + plan->nest->count;
  qk_stream streams[QK_MAX_STREAMS];
  for (int i = 0; i < plan->nest->count; i++) {
    const ptrdiff_t step = plan->access[i] == QK_STAGED ? qk_size(plan->job->operands[i].type) : plan->nest->strides[i];
    streams[i] = (qk_stream){origin[i] + (plan->access[i] == QK_DENSE ? begin * step : 0),
                             step,
                             rows > 1 ? row_strides[i] : 0,
                             plan->access[i] == QK_SPLAT,
                             plan->far && plan->access[i] != QK_STAGED && (!i || flat_strides[i] || row_strides[i]),
                             plan->past_cache};
  }
  if (!plan->staged_count) return plan->kernel(plan->job->program, streams, rows, end - begin);

  const ptrdiff_t first = begin / plan->period, periods = qk_ceil_div(end, plan->period) - first;
  for (int k = 0; k < plan->staged_count; k++) {
    const staging *s = &r->staged[k];
    const int i = s->operand;
    contents *held = (contents *)scratch + k;
    char *source = origin[i] + first * flat_strides[i];
    const ptrdiff_t staged_rows = row_strides[i] ? rows : 1;
    if (s->box.is_result || held->source != source || held->periods < periods || held->rows < staged_rows) {
      *held = (contents){source, flat_strides[i] ? periods : qk_periods_per_tile(plan), staged_rows};
      if (!s->box.is_result) move_tile(r, s, scratch + s->offset, source, held->periods, held->rows);
    }
    streams[i].data = scratch + s->offset + (begin - first * plan->period) * s->box.size;
    streams[i].row_stride = row_strides[i] ? held->periods * plan->period * s->box.size : 0;
  }
  plan->kernel(plan->job->program, streams, rows, end - begin);
  if (r->staged->box.is_result)
    move_tile(r, r->staged, scratch + r->staged->offset, origin[0] + first * flat_strides[0], periods, rows);
}

// Finds where each operand's part of a row of tiles starts, and returns the rows in it.
static ptrdiff_t locate(const qk_plan *plan, ptrdiff_t index, int worker, char **origin) {
  const qk_nest *nest = plan->nest;
  const ptrdiff_t row = index % plan->row_tiles * plan->tile_rows;
  for (int i = 0; i < nest->count; i++)
    origin[i] =
        nest->base[i] + row * qk_nest_strides(nest, plan->flat + 1)[i] + (i ? worker * plan->job->copy_stride : 0);
  index /= plan->row_tiles;
  for (int dim = plan->flat + 2; index; index /= nest->extent[dim++])
    for (int i = 0; i < nest->count; i++) origin[i] += index % nest->extent[dim] * qk_nest_strides(nest, dim)[i];
  return QK_MIN(plan->tile_rows, nest->extent[plan->flat + 1] - row);
}

static void run_task(void *context, ptrdiff_t task, int worker) {
  const run *r = context;
  const qk_plan *plan = &r->plan;
  char *scratch = r->scratch ? r->scratch + worker * r->scratch_stride : NULL, *origin[QK_MAX_OPERANDS];
  const ptrdiff_t last = plan->tiles * (task + 1) / r->tasks;
  for (ptrdiff_t tile = plan->tiles * task / r->tasks; tile < last;) {
    const ptrdiff_t rows = locate(plan, tile / plan->col_tiles, worker, origin);
    const ptrdiff_t head = qk_head(plan, origin);
    for (ptrdiff_t col = tile % plan->col_tiles; col < plan->col_tiles && tile < last; col++, tile++) {
      const ptrdiff_t begin = head + col * plan->tile_cols;
      if (head && !col) run_tile(r, origin, 0, head, rows, scratch);
      if (begin < plan->span) run_tile(r, origin, begin, QK_MIN(plan->span, begin + plan->tile_cols), rows, scratch);
    }
  }
  if (plan->past_cache) r->layout->fence();
}

static ptrdiff_t buffer_bytes(const qk_plan *plan, int operand) {
  const ptrdiff_t rows = qk_nest_strides(plan->nest, plan->flat + 1)[operand] ? plan->tile_rows : 1;
  const ptrdiff_t bytes = rows * qk_periods_per_tile(plan) * plan->period * qk_size(plan->job->operands[operand].type);
  return qk_round_up(bytes + QK_BOX_SLACK, QK_LINE) + QK_LINE;
}

// Returns the allocation to free, or NULL if there is no memory.
static void *prepare_staging(run *r, int threads, ptrdiff_t elements) {
  const qk_plan *plan = &r->plan;
  ptrdiff_t offset = qk_round_up(plan->staged_count * sizeof(contents), QK_LINE);
  r->scratch_stride = offset;
  for (int i = 0; i < plan->nest->count; i++)
    r->scratch_stride += plan->access[i] == QK_STAGED ? buffer_bytes(plan, i) : 0;
  char *memory = malloc(QK_LINE + plan->staged_count * sizeof(staging) + threads * r->scratch_stride);
  if (!memory) return NULL;
  staging *s = r->staged = (staging *)qk_align(memory);
  r->scratch = (char *)(r->staged + plan->staged_count);
  for (int worker = 0; worker < threads; worker++) memset(r->scratch + worker * r->scratch_stride, 0, offset);
  for (int i = 0; i < plan->nest->count; i++) {
    if (plan->access[i] != QK_STAGED) continue;
    s->operand = i;
    s->offset = offset;
    s->steps_per_period = qk_describe_box(&s->box, plan, i);
    const bool repeats = !qk_nest_strides(plan->nest, plan->flat)[i] && !qk_nest_strides(plan->nest, plan->flat + 1)[i];
    // A repeating pattern is entered after the head, so we put that point on a cache line too.
    if (repeats) s->offset += -(qk_head(plan, plan->nest->base) % plan->period * s->box.size) & (QK_LINE - 1);
    r->layout->prepare(&s->box, repeats ? elements / plan->col_tiles / plan->row_tiles : elements);
    offset += buffer_bytes(plan, i);
    s++;
  }
  return memory;
}

int qk_run_nest(const qk_runtime *runtime, const qk_job *job, qk_nest *nest) {
  ptrdiff_t elements = 1;
  for (int dim = 0; dim < nest->ndim; dim++) elements *= nest->extent[dim];
  if (!elements) return 1;
  const double nanoseconds = (double)elements * job->nanoseconds;
  const int threads = qk_threads_for(runtime, nanoseconds);
  run r;
  qk_make_plan(&r.plan, job, nest, threads);
  r.layout = runtime->backend->layout;
  r.scratch = NULL;
  r.tasks =
      threads == 1 ? 1 : QK_MIN(r.plan.tiles, threads * QK_MIN(16, 1 + (ptrdiff_t)(nanoseconds / threads / 5000)));
  void *memory = r.plan.staged_count ? prepare_staging(&r, threads, elements) : NULL;
  if (r.plan.staged_count && !memory) return 0;
  const int used = runtime->parallel(run_task, &r, r.tasks, threads, nanoseconds);
  free(memory);
  return used;
}

// Small calls on plain arrays need no plan.
static bool run_directly(const qk_job *job) {
  const ptrdiff_t elements = qk_job_size(job);
  if (!elements || elements >= 4096) return false;
  qk_stream streams[QK_MAX_STREAMS];
  for (int i = 0; i < job->count; i++) {
    const qk_array *operand = &job->operands[i];
    const ptrdiff_t step = operand->ndim || !i ? qk_size(operand->type) : 0;
    ptrdiff_t bytes = step;
    for (int back = 0; step && back < job->ndim; bytes *= job->shape[job->ndim - ++back])
      if (qk_stride(operand, back) != bytes && job->shape[job->ndim - 1 - back] != 1) return false;
    if (operand->swapped) return false;
    streams[i] = (qk_stream){.data = operand->data, .step = step, .splat = !step};
  }
  job->kernel(job->program, streams, 1, elements);
  return true;
}

// Turns the group axis into two loops, over `groups` groups from `first` and over `length` elements of each.
static void split_groups(qk_nest *nest, const qk_job *job, ptrdiff_t first, ptrdiff_t groups, ptrdiff_t length) {
  ptrdiff_t *within = qk_nest_strides(nest, job->group_back), *across = qk_nest_strides(nest, nest->ndim);
  nest->extent[job->group_back] = length;
  nest->extent[nest->ndim++] = groups;
  for (int i = 0; i < job->count; i++) {
    across[i] = job->operands[i].grouped ? within[i] : within[i] * job->group_size;
    if (job->operands[i].grouped) within[i] = 0;
    nest->base[i] += first * across[i];
  }
}

int qk_run(const qk_runtime *runtime, const qk_job *job) {
  if (!job->group_size && run_directly(job)) return 1;
  qk_nest nest;
  void *memory = malloc(qk_nest_bytes(job));
  if (!memory) return 0;
  qk_nest_place(&nest, job, memory);
  qk_nest_fill(&nest, job);
  const ptrdiff_t length = job->group_size ? nest.extent[job->group_back] : 0;
  if (length) split_groups(&nest, job, 0, length / job->group_size, job->group_size);
  int threads = qk_run_nest(runtime, job, &nest);
  if (threads && length && length % job->group_size) {
    qk_nest_fill(&nest, job);
    split_groups(&nest, job, length / job->group_size, 1, length % job->group_size);
    if (!qk_run_nest(runtime, job, &nest)) threads = 0;
  }
  free(memory);
  return threads;
}
