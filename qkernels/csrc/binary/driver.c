// Runs a job tile by tile, on the pool if it is large.
#include <stdlib.h>
#include <string.h>

#include "plan.h"

typedef struct {
  qk_box box;
  int operand;
  ptrdiff_t repeated_bytes;            // if the buffer only repeats these, from the operand's base; else 0
  ptrdiff_t steps_per_period, offset;  // the buffer's, in a thread's scratch
} staging;

// What a thread's buffer holds, so that a repeating operand is staged once.
typedef struct {
  const char *source, *buffer;
  ptrdiff_t periods, rows;
} contents;

// A planned job. It needs only its nest and its program, and may run again from other bases.
typedef struct {
  qk_plan plan;
  const void *program;
  const qk_layout_kernels *layout;
  qk_parallel_fn *parallel;
  ptrdiff_t copy_stride;
  staging *staged;
  char *memory, *scratch;  // per thread: a `contents` for each staged operand, then the buffers
  ptrdiff_t memory_bytes, scratch_stride;
  qk_stream streams[QK_MAX_OPERANDS];  // all but their data
} run;

static void move_tile(const run *r, const staging *s, char *buffer, char *source, ptrdiff_t periods, ptrdiff_t rows) {
  ptrdiff_t extent[QK_BOX_RANK];
  memcpy(extent, s->box.extent, sizeof extent);
  extent[s->box.ndim - 2] = periods * s->steps_per_period;
  extent[s->box.ndim - 1] = rows;
  r->layout->move(&s->box, extent, buffer, source, r->plan.nest->base[s->operand]);
}

// Where a task is: a row of tiles, and a thread's scratch.
typedef struct {
  char *origin[QK_MAX_OPERANDS], *scratch;
  ptrdiff_t rows, head;
} place;

// `folded` tiles that follow each other in one row are given to the kernel as its rows.
static void run_tile(const run *r, const place *at, ptrdiff_t begin, ptrdiff_t end, ptrdiff_t folded) {
  const qk_plan *plan = &r->plan;
  qk_stream streams[QK_MAX_STREAMS];
  for (int i = 0; i < plan->nest->count; i++) {
    streams[i] = r->streams[i];
    streams[i].data = at->origin[i] + begin * streams[i].step;
    if (folded > 1) streams[i].row_stride = (end - begin) * streams[i].step;
  }
  if (!plan->staged_count) return plan->kernel(r->program, streams, at->rows * folded, end - begin);

  const ptrdiff_t *flat_strides = qk_nest_strides(plan->nest, plan->flat),
                  *row_strides = flat_strides + plan->nest->count;
  const ptrdiff_t first = begin / plan->period, periods = qk_ceil_div(end, plan->period) - first;
  for (int k = 0; k < plan->staged_count; k++) {
    const staging *s = &r->staged[k];
    const int i = s->operand;
    contents *held = (contents *)at->scratch + k;
    char *source = at->origin[i] + first * flat_strides[i], *buffer = at->scratch + s->offset;
    // A repeating pattern is entered after the head, so we put that point on a cache line too.
    if (plan->only_patterns && at->head) buffer += -(at->head % plan->period * s->box.size) & (QK_LINE - 1);
    const ptrdiff_t staged_rows = row_strides[i] ? at->rows : 1;
    if (s->box.is_result || held->source != source || held->buffer != buffer || held->periods < periods ||
        held->rows < staged_rows) {
      *held = (contents){source, buffer, flat_strides[i] ? periods : plan->periods_per_tile, staged_rows};
      if (!s->box.is_result) move_tile(r, s, buffer, source, held->periods, held->rows);
    }
    streams[i].data = buffer + (begin - first * plan->period) * s->box.size;
    streams[i].row_stride = row_strides[i] && folded == 1 ? held->periods * plan->period * s->box.size : 0;
  }
  plan->kernel(r->program, streams, at->rows * folded, end - begin);
  if (r->staged->box.is_result)
    move_tile(r, r->staged, at->scratch + r->staged->offset, at->origin[0] + first * flat_strides[0], periods,
              at->rows);
}

// Moves to row of tiles `index`. Without staging, up to `most` of them are taken as one; returns how many.
static ptrdiff_t locate(const run *r, ptrdiff_t index, ptrdiff_t most, int worker, place *at) {
  const qk_plan *plan = &r->plan;
  const qk_nest *nest = plan->nest;
  const ptrdiff_t row_tile = index ? index % plan->row_tiles : 0, row = row_tile * plan->tile_rows;
  const ptrdiff_t taken = plan->joins_rows ? QK_MIN(most, plan->row_tiles - row_tile) : 1;
  for (int i = 0; i < nest->count; i++)
    at->origin[i] = nest->base[i] + row * qk_nest_strides(nest, plan->flat + 1)[i] + (i ? worker * r->copy_stride : 0);
  index = index ? index / plan->row_tiles : 0;
  for (int dim = plan->flat + 2; index; index /= nest->extent[dim++])
    for (int i = 0; i < nest->count; i++) at->origin[i] += index % nest->extent[dim] * qk_nest_strides(nest, dim)[i];
  at->rows = QK_MIN(taken * plan->tile_rows, nest->extent[plan->flat + 1] - row);
  at->head = qk_head(plan, at->origin);
  return taken;
}

static void run_row_of_tiles(const run *r, const place *at, ptrdiff_t col, ptrdiff_t end_col) {
  const qk_plan *plan = &r->plan;
  const ptrdiff_t end = QK_MIN(plan->span, at->head + end_col * plan->tile_cols);
  ptrdiff_t begin = at->head + col * plan->tile_cols;
  if (at->head && !col) run_tile(r, at, 0, at->head, 1);
  const ptrdiff_t cols = plan->staged_count || plan->folds ? plan->tile_cols : end - begin;
  if (plan->folds && at->rows == 1 && end - begin >= 2 * cols) {
    const ptrdiff_t whole = (end - begin) / cols;
    run_tile(r, at, begin, begin + cols, whole);
    begin += whole * cols;
  }
  for (; begin < end; begin += cols) run_tile(r, at, begin, QK_MIN(end, begin + cols), 1);
}

static void run_task(void *context, ptrdiff_t task, int worker) {
  const run *r = context;
  const qk_plan *plan = &r->plan;
  place at;
  at.scratch = r->scratch ? r->scratch + worker * r->scratch_stride : NULL;
  for (int k = 0; k < plan->staged_count; k++) {  // an earlier run may have left the right pattern
    const staging *s = &r->staged[k];
    contents *held = (contents *)at.scratch + k;
    const char *base = plan->nest->base[s->operand];
    held->source = held->source && s->repeated_bytes && !memcmp(held->buffer, base, s->repeated_bytes) ? base : NULL;
  }
  const bool whole = plan->tasks == 1;
  const ptrdiff_t last = whole ? plan->tiles : plan->tiles * (task + 1) / plan->tasks;
  ptrdiff_t tile = whole ? 0 : plan->tiles * task / plan->tasks;
  for (ptrdiff_t row = tile ? tile / plan->col_tiles : 0, col = tile - row * plan->col_tiles; tile < last; col = 0) {
    const ptrdiff_t taken = locate(r, row, last - tile, worker, &at), cols = QK_MIN(plan->col_tiles - col, last - tile);
    run_row_of_tiles(r, &at, col, col + cols);
    row += taken;
    tile += taken * cols;
  }
  if (plan->streamed_every) r->layout->fence();
}

static ptrdiff_t buffer_bytes(const qk_plan *plan, int operand) {
  const ptrdiff_t rows = qk_nest_strides(plan->nest, plan->flat + 1)[operand] ? plan->tile_rows : 1;
  const ptrdiff_t bytes = rows * plan->periods_per_tile * plan->period * qk_size(plan->job->operands[operand].type);
  return qk_round_up(bytes + QK_BOX_SLACK, QK_LINE) + QK_LINE;
}

// `runs` is how often the job is expected to run. Returns false if there is no memory.
static bool prepare_staging(run *r, ptrdiff_t runs) {
  const qk_plan *plan = &r->plan;
  ptrdiff_t offset = qk_round_up(plan->staged_count * sizeof(contents), QK_LINE);
  r->scratch_stride = offset;
  for (int i = 0; i < plan->nest->count; i++)
    r->scratch_stride += plan->access[i] == QK_STAGED ? buffer_bytes(plan, i) : 0;
  r->memory_bytes = QK_LINE + plan->staged_count * sizeof(staging) + plan->threads * r->scratch_stride;
  if (!(r->memory = malloc(r->memory_bytes))) return false;
  staging *s = r->staged = (staging *)qk_align(r->memory);
  r->scratch = (char *)(r->staged + plan->staged_count);
  for (int worker = 0; worker < plan->threads; worker++) memset(r->scratch + worker * r->scratch_stride, 0, offset);
  for (int i = 0; i < plan->nest->count; i++) {
    if (plan->access[i] != QK_STAGED) continue;
    s->operand = i;
    s->offset = offset;
    s->steps_per_period = qk_describe_box(&s->box, plan, i);
    const bool repeats = !qk_nest_strides(plan->nest, plan->flat)[i] && !qk_nest_strides(plan->nest, plan->flat + 1)[i];
    const bool is_plain = s->box.ndim == 3 && s->box.stride[0] == s->box.size && !s->box.swapped && i;
    s->repeated_bytes = repeats && is_plain && s->box.extent[0] == plan->period ? plan->period * s->box.size : 0;
    r->layout->prepare(&s->box, runs * (repeats ? plan->elements / plan->col_tiles / plan->row_tiles : plan->elements));
    offset += buffer_bytes(plan, i);
    s++;
  }
  return true;
}

// Returns false if there is no memory; else free `memory` afterwards.
static bool prepare(run *r, const qk_runtime *runtime, const qk_job *job, qk_nest *nest, ptrdiff_t runs) {
  qk_make_plan(&r->plan, runtime, job, nest);
  for (int i = 0; i < nest->count; i++) qk_describe_stream(&r->streams[i], &r->plan, i);
  r->program = job->program;
  r->layout = runtime->backend->layout;
  r->parallel = runtime->parallel;
  r->copy_stride = job->copy_stride;
  r->memory = r->scratch = NULL;
  r->memory_bytes = 0;
  return !r->plan.staged_count || prepare_staging(r, runs);
}

static int execute(run *r) {
  const qk_plan *plan = &r->plan;
  if (plan->tasks == 1) return run_task(r, 0, 0), 1;
  if (plan->threads > 1) return r->parallel(run_task, r, plan->tasks, plan->threads, plan->nanoseconds);
  // A call often reads what the one before it wrote or read, so it starts at the end that is still in the cache.
  static _Thread_local bool last_went_backward;
  const bool backward = last_went_backward = !last_went_backward;
  for (ptrdiff_t i = 0; i < plan->tasks; i++) run_task(r, backward ? plan->tasks - 1 - i : i, 0);
  return 1;
}

#define X(name) #name,
const char *const qk_path_names[QK_PATH_COUNT] = {QK_PATHS(X)};
#undef X

static uint32_t paths_of(const qk_plan *plan) {
  const bool taken[QK_PATH_COUNT] = {
      [QK_PATH_staged] = plan->staged_count,
      [QK_PATH_patterns] = plan->only_patterns,
      [QK_PATH_transposed] = plan->transposes,
      [QK_PATH_staged_result] = plan->access[0] == QK_STAGED,
      [QK_PATH_groups] = plan->kernel != plan->job->kernel,
      [QK_PATH_rows_as_they_are] = !plan->flat && !plan->staged_count && plan->nest->ndim > 1,
      [QK_PATH_planes] = plan->planes > 1,
      [QK_PATH_streamed] = plan->streamed_every == 1,
      [QK_PATH_partly_streamed] = plan->streamed_every > 1,
      [QK_PATH_prefetched] = plan->far,
      [QK_PATH_either_end] = plan->threads == 1 && plan->tasks > 1,
  };
  uint32_t paths = 0;
  for (int path = 0; path < QK_PATH_COUNT; path++) paths |= (uint32_t)taken[path] << path;
  return paths;
}

int qk_run_nest(const qk_runtime *runtime, const qk_job *job, qk_nest *nest) {
  for (int dim = 0; dim < nest->ndim; dim++)
    if (!nest->extent[dim]) return 1;
  run r;
  const int used = prepare(&r, runtime, job, nest, 1) ? execute(&r) : 0;
  if (runtime->paths) *runtime->paths |= paths_of(&r.plan);
  free(r.memory);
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
    streams[0].in_place |= i && operand->data == streams[0].data;
  }
  job->kernel(job->program, streams, 1, elements);
  return true;
}

static ptrdiff_t ragged_group(const qk_job *job) {
  return job->group_size ? job->shape[job->ndim - 1 - job->group_back] % job->group_size : 0;
}

// The job's loops. A group axis becomes two: over the whole groups or the short last one, and within a group.
static void fill_nest(qk_nest *nest, const qk_job *job, bool last_group) {
  qk_nest_fill(nest, job);
  if (!job->group_size) return;
  ptrdiff_t *within = qk_nest_strides(nest, job->group_back), *across = qk_nest_strides(nest, nest->ndim);
  const ptrdiff_t whole = nest->extent[job->group_back] / job->group_size;
  nest->extent[job->group_back] = last_group ? ragged_group(job) : job->group_size;
  nest->extent[nest->ndim++] = last_group ? 1 : whole;
  for (int i = 0; i < job->count; i++) {
    across[i] = job->operands[i].grouped ? within[i] : within[i] * job->group_size;
    if (job->operands[i].grouped) within[i] = 0;
    if (last_group) nest->base[i] += whole * across[i];
  }
}

int qk_run(const qk_runtime *runtime, const qk_job *job) {
  if (!job->group_size && run_directly(job)) {
    if (runtime->paths) *runtime->paths |= 1 << QK_PATH_unplanned;
    return 1;
  }
  qk_nest nest;
  void *memory = malloc(qk_nest_bytes(job));
  if (!memory) return 0;
  qk_nest_place(&nest, job, memory);
  fill_nest(&nest, job, false);
  int threads = qk_run_nest(runtime, job, &nest);
  if (threads && ragged_group(job)) {
    fill_nest(&nest, job, true);
    if (!qk_run_nest(runtime, job, &nest)) threads = 0;
  }
  free(memory);
  return threads;
}

struct qk_prepared {
  qk_nest nest;
  ptrdiff_t *shift;  // of each base from its operand's data
  ptrdiff_t bytes;
  bool one_call;  // of the kernel does it all
  run run;
};

qk_prepared *qk_prepare(const qk_runtime *runtime, const qk_job *job) {
  enum { EXPECTED_RUNS = 64 };
  if (!qk_job_size(job) || ragged_group(job)) return NULL;
  const ptrdiff_t shifts = job->count * sizeof(ptrdiff_t), loops = qk_nest_bytes(job);
  const ptrdiff_t bytes = sizeof(qk_prepared) + shifts + loops + job->program_bytes;
  qk_prepared *p = malloc(bytes);
  if (!p) return NULL;
  p->shift = (ptrdiff_t *)(p + 1);
  qk_nest_place(&p->nest, job, (char *)p->shift + shifts);
  fill_nest(&p->nest, job, false);
  if (!prepare(&p->run, runtime, job, &p->nest, EXPECTED_RUNS)) return free(p), NULL;
  for (int i = 0; i < job->count; i++) p->shift[i] = p->nest.base[i] - job->operands[i].data;
  p->run.program = memcpy((char *)p->shift + shifts + loops, job->program, job->program_bytes);
  p->bytes = bytes + p->run.memory_bytes;
  const qk_plan *plan = &p->run.plan;
  const bool one_plane = plan->tiles == plan->col_tiles * plan->row_tiles;
  // Streaming stores need the fence that ends a task.
  p->one_call = plan->tasks == 1 && one_plane && !plan->staged_count && !plan->aligns && !plan->streamed_every;
  return p;
}

ptrdiff_t qk_prepared_bytes(const qk_prepared *p) { return p->bytes; }

int qk_run_prepared(qk_prepared *p, char *const *data) {
  const qk_plan *plan = &p->run.plan;
  if (p->one_call) {
    qk_stream streams[QK_MAX_STREAMS];
    for (int i = 0; i < p->nest.count; i++) streams[i] = p->run.streams[i], streams[i].data = data[i] + p->shift[i];
    plan->kernel(p->run.program, streams, p->nest.extent[plan->flat + 1], plan->span);
    return 1;
  }
  // Writing only what has changed leaves the line in the other threads' caches.
  for (int i = 0; i < p->nest.count; i++)
    if (p->nest.base[i] != data[i] + p->shift[i]) p->nest.base[i] = data[i] + p->shift[i];
  return execute(&p->run);
}

void qk_free_prepared(qk_prepared *p) {
  if (p) free(p->run.memory);
  free(p);
}
