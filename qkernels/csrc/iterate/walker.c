#include "walker.h"

#include <stdlib.h>

bool qk_prepare_walker(qk_walker *walker, const qk_runtime *runtime, const qk_job *job, qk_nest *nest, ptrdiff_t runs) {
  qk_make_plan(&walker->plan, runtime, job, nest);
  for (int i = 0; i < nest->count; i++) walker->streams[i] = qk_describe_stream(&walker->plan, i);
  walker->context = job->context;
  walker->copy_stride = job->copy_stride;
  if (!qk_prepare_staging(&walker->staging, &walker->plan, runtime->backend->layout, runs)) return false;
  walker->scratch_bytes = job->scratch_bytes;
  walker->scratch = job->scratch_bytes ? malloc(walker->plan.threads * job->scratch_bytes) : NULL;
  if (walker->scratch || !job->scratch_bytes) return true;
  qk_release_walker(walker);
  return false;
}

void qk_release_walker(qk_walker *walker) {
  free(walker->staging.memory);
  free(walker->scratch);
}

// Runs `count` tiles of `cols` elements from `begin` on. Several tiles of one row become the rows of one call.
static void run_tiles(const qk_walker *walker, qk_tile_place *tile, ptrdiff_t begin, ptrdiff_t cols, ptrdiff_t count) {
  const qk_plan *plan = &walker->plan;
  tile->begin = begin;
  tile->end = begin + cols;
  qk_stream streams[QK_MAX_STREAMS];
  for (int i = 0; i < plan->nest->count; i++) {
    streams[i] = walker->streams[i];
    streams[i].data = tile->origin[i] + begin * streams[i].step;
  }
  if (plan->staged_count) qk_stage_inputs(&walker->staging, tile, streams);
  for (int i = 0; count > 1 && i < plan->nest->count; i++) {
    const bool is_pattern = plan->access[i] == QK_STAGED;
    streams[i].row_stride = is_pattern ? 0 : cols * streams[i].step;
  }
  if (walker->scratch) streams[plan->nest->count].data = walker->scratch + tile->worker * walker->scratch_bytes;
  plan->kernel(walker->context, streams, tile->rows * count, cols);
  if (plan->staged_count) qk_unstage_results(&walker->staging, tile);
}

// Runs the tiles from `first` up to `last` of one row of tiles. The head goes with the row's first tile.
static void run_row_of_tiles(const qk_walker *walker, qk_tile_place *tile, ptrdiff_t first, ptrdiff_t last) {
  const qk_plan *plan = &walker->plan;
  const ptrdiff_t head = QK_MIN(tile->head, plan->run_length);
  const ptrdiff_t end = QK_MIN(plan->run_length, head + last * plan->tile_cols);
  ptrdiff_t begin = head + first * plan->tile_cols;
  if (head && first == 0) run_tiles(walker, tile, 0, head, 1);
  // Without buffers to fill, the kernel takes all the tiles at once.
  const ptrdiff_t cols = plan->staged_count ? plan->tile_cols : end - begin;
  if (plan->folds && tile->rows == 1 && end - begin >= 2 * cols) {
    const ptrdiff_t whole_tiles = (end - begin) / cols;
    run_tiles(walker, tile, begin, cols, whole_tiles);
    begin += whole_tiles * cols;
  }
  for (; begin < end; begin += cols) run_tiles(walker, tile, begin, QK_MIN(cols, end - begin), 1);
}

// Divides `*number` by `divisor`, and returns the remainder. Small jobs only have 0, and are spared the division.
static ptrdiff_t take_remainder(ptrdiff_t *number, ptrdiff_t divisor) {
  if (*number == 0) return 0;
  const ptrdiff_t remainder = *number % divisor;
  *number /= divisor;
  return remainder;
}

// Moves to the row of tiles `index`. If the plan joins rows, up to `most` of them are taken as one. Returns how many.
static ptrdiff_t locate(const qk_walker *walker, ptrdiff_t index, ptrdiff_t most, qk_tile_place *tile) {
  const qk_plan *plan = &walker->plan;
  const qk_nest *nest = plan->nest;
  const ptrdiff_t row_tile = take_remainder(&index, plan->row_tiles);
  const ptrdiff_t row = row_tile * plan->tile_rows;
  for (int i = 0; i < nest->count; i++) {
    const ptrdiff_t own_copy = i > 0 ? tile->worker * walker->copy_stride : 0;
    tile->origin[i] = nest->base[i] + row * row_stride(plan, i) + own_copy;
  }
  for (int loop = plan->run_loop + 2; index; loop++) {
    const ptrdiff_t steps = take_remainder(&index, nest->extent[loop]);
    for (int i = 0; i < nest->count; i++) tile->origin[i] += steps * loop_stride(plan, loop, i);
  }
  char *start = tile->origin[plan->aligned_operand];
  tile->head = plan->aligns ? (qk_align(start) - start) >> plan->aligned_shift : 0;
  const ptrdiff_t taken = plan->joins_rows ? QK_MIN(most, plan->row_tiles - row_tile) : 1;
  tile->rows = QK_MIN(taken * plan->tile_rows, row_count(plan) - row);
  return taken;
}

// Runs `count` tiles from the tile `first` on. They are numbered along the run, then along the rows.
static void run_range(const qk_walker *walker, ptrdiff_t first, ptrdiff_t count, int worker) {
  const qk_plan *plan = &walker->plan;
  qk_tile_place tile;
  tile.worker = worker;
  if (plan->staged_count) qk_check_buffers(&walker->staging, worker);
  ptrdiff_t row = first;
  ptrdiff_t col = take_remainder(&row, plan->col_tiles);
  while (count > 0) {
    const ptrdiff_t rows = locate(walker, row, count, &tile);
    const ptrdiff_t cols = QK_MIN(plan->col_tiles - col, count);
    run_row_of_tiles(walker, &tile, col, col + cols);
    row += rows;
    col = 0;
    count -= rows * cols;
  }
  if (plan->streams_result) walker->staging.layout->fence();
}

static void run_task(void *context, ptrdiff_t task, int worker) {
  const qk_walker *walker = context;
  const qk_plan *plan = &walker->plan;
  const ptrdiff_t first = plan->tiles * task / plan->tasks;
  const ptrdiff_t next = plan->tiles * (task + 1) / plan->tasks;
  run_range(walker, first, next - first, worker);
}

int qk_walk(qk_walker *walker) {
  const qk_plan *plan = &walker->plan;
  if (plan->tasks > 1) return qk_parallel(run_task, walker, plan->tasks, plan->threads, plan->nanoseconds);
  run_range(walker, 0, plan->tiles, 0);
  return 1;
}
