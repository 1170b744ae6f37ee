// How a plan uses the caches: what it streams around them, what it aligns, and what it prefetches.
#include "planning.h"

enum {
  SHORTEST_STREAMED = 16 << 10,  // bytes of a run; its ends take ordinary stores, and mixing the two kinds is slow
  CACHE_BYTES = 24 << 20,        // a job that moves more pushes its own result out of a last-level cache
  NEAR_BYTES = 432 << 10,        // stay in a second-level cache, however their pages fall
  LEAST_IN_TURNS = 1 << 20,      // bytes of the result in one call of the kernel, for the two to lie far apart
};

// Capped, so that a sum cannot overflow.
static ptrdiff_t bytes_of(const qk_plan *plan, int operand) {
  ptrdiff_t bytes = size(plan, operand);
  for (int dim = 0; dim < plan->nest->ndim; dim++) bytes *= stride(plan, dim, operand) ? plan->nest->extent[dim] : 1;
  return QK_MIN(bytes, (ptrdiff_t)1 << 40);
}

ptrdiff_t qk_bytes_moved(const qk_plan *plan) {
  ptrdiff_t total = 0;
  for (int i = 0; i < plan->nest->count; i++) total += bytes_of(plan, i);
  return total;
}

// It has the most accesses that could straddle cache lines.
static int widest_array(const qk_plan *plan) {
  int widest = 0;
  for (int i = 1; i < plan->nest->count; i++)
    if (plan->access[i] == QK_DENSE && size(plan, i) > size(plan, widest)) widest = i;
  return widest;
}

static bool has_long_runs(const qk_plan *plan) { return plan->span * size(plan, 0) >= SHORTEST_STREAMED; }

// Short runs can be streamed if they adjoin, and no end needs an ordinary store.
static bool has_whole_runs(const qk_plan *plan) {
  const bool whole_blocks = plan->span % WHOLE_BLOCKS == 0 || plan->kernel == plan->job->short_rows;
  return whole_blocks && !plan->staged_count && access_over(plan, plan->flat + 1, 0) == QK_DENSE &&
         qk_can_stream(plan->nest->base[0]);
}

// Stores around the caches take a way of their own, with about a third of the speed that a thread has to the last-level
// cache. The share of the result that keeps both ways busy is the fastest, if the rest fits.
static int choose_streaming(const qk_plan *plan) {
  if (!crowds_cache(plan) || !(has_long_runs(plan) || has_whole_runs(plan))) return 0;
  const ptrdiff_t moved = plan->moved, result = bytes_of(plan, 0);
  int every = (int)QK_MIN(16, (7 * result * plan->threads + moved) / (2 * moved));
  while (every > 1 && moved - result / every > CACHE_BYTES) every--;
  if (every <= 1) return 1;
  const ptrdiff_t rows = has_long_runs(plan) ? 1 : plan->nest->extent[plan->flat + 1];
  const bool can_take_turns = plan->job->fused_lanes && plan->kernel == plan->job->kernel &&
                              (!plan->staged_count || plan->only_patterns) &&
                              rows * plan->span * size(plan, 0) >= LEAST_IN_TURNS;
  return can_take_turns ? every : moved > CACHE_BYTES;
}

void qk_choose_caching(qk_plan *plan, const qk_runtime *runtime) {
  const ptrdiff_t moved = plan->moved;
  const qk_job *job = plan->job;
  const bool dense_result =
      !job->reduces && plan->access[0] == QK_DENSE && (uintptr_t)plan->nest->base[0] % size(plan, 0) == 0;
  // So large a result comes from the OS, which leaves its pages in the cache when it clears them.
  const bool cached_result = plan->in_place || (job->new_result && bytes_of(plan, 0) > CACHE_BYTES);
  plan->streamed_every = dense_result && !cached_result ? choose_streaming(plan) : 0;
  // Prefetching only gets in the way within the caches, and in a job that mostly waits for the lines of its result.
  plan->far = plan->streamed_every
                  ? plan->streamed_every == 1
                  : moved > CACHE_BYTES && (cached_result || job->reduces || moved > 2 * bytes_of(plan, 0));
  const bool looks_up = job->planes_input;  // which is slower with a relay
  plan->relays = plan->far && runtime->relays && !looks_up && moved - bytes_of(plan, 0) > CACHE_BYTES;
  const bool aligns_itself = job->fused_lanes && !plan->in_place && !plan->staged_count;
  plan->aligns = plan->streamed_every ? has_long_runs(plan) : dense_result && plan->span >= 8192 && !aligns_itself;
  plan->aligned = plan->streamed_every ? 0 : widest_array(plan);
  plan->aligned_shift = __builtin_ctz(size(plan, plan->aligned));
}

// A lone thread cuts up a job that is a few times its second-level cache, so that it can start at either end.
ptrdiff_t qk_count_tasks(const qk_plan *plan) {
  const ptrdiff_t moved = plan->moved;
  if (plan->threads == 1 && !plan->job->reduces && moved > 11 * NEAR_BYTES / 8 && moved < 16 * NEAR_BYTES)
    return qk_ceil_div(moved, NEAR_BYTES);
  return qk_tasks_for(plan->threads, plan->nanoseconds);
}

// No hardware prefetcher follows short rows that lie apart, as those of a transposing tile or of a matmul's strip do.
static bool prefetches_rows(const qk_plan *plan) {
  if (plan->elements < 1 << 17 || plan->job->reduces) return false;
  if (plan->transposes) return plan->tile_cols < plan->span && plan->tile_rows > 1;
  const ptrdiff_t row_bytes = plan->span * size(plan, 0);
  return !plan->staged_count && row_bytes <= 4096 && qk_abs(stride(plan, plan->flat + 1, 0)) >= 2 * row_bytes;
}

static int32_t prefetch_distance(const qk_plan *plan, int operand) {
  const ptrdiff_t row_stride = stride(plan, plan->flat + 1, operand);
  if (plan->access[operand] == QK_STAGED || (!operand && plan->streamed_every)) return 0;
  if (prefetches_rows(plan)) return plan->access[operand] == QK_DENSE ? (int32_t)(4 * row_stride) : 0;
  const bool is_input = operand || plan->job->reduces;
  if (!plan->far || !is_input || bytes_of(plan, operand) <= NEAR_BYTES) return 0;
  return plan->relays ? 384 : 6 << 10;
}

// A repeating row that does not stay in the first-level cache distracts the hardware's prefetcher.
static int16_t relay_distance(const qk_plan *plan) {
  if (!plan->relays || prefetches_rows(plan)) return 0;
  for (int i = 1; i < plan->nest->count; i++) {
    const ptrdiff_t row = plan->access[i] == QK_STAGED ? plan->tile_cols : plan->access[i] == QK_DENSE ? plan->span : 1;
    if (row * size(plan, i) > 8 << 10 && bytes_of(plan, i) <= NEAR_BYTES) return 8 << 10;
  }
  return 1152;
}

void qk_describe_stream(qk_stream *stream, const qk_plan *plan, int operand) {
  const bool staged = plan->access[operand] == QK_STAGED;
  const ptrdiff_t row_stride = stride(plan, plan->flat + 1, operand);
  *stream = (qk_stream){
      .step = staged                              ? size(plan, operand)
              : plan->access[operand] == QK_SPLAT ? 0
                                                  : stride(plan, 0, operand),
      .row_stride = row_stride,
      .plane_stride = plan->planes > 1 ? stride(plan, plan->flat + 2, operand) : 0,
      .splat = plan->access[operand] == QK_SPLAT,
      .ahead = prefetch_distance(plan, operand),
      .far = plan->far || prefetches_rows(plan),
      .relay = relay_distance(plan),
      .in_place = plan->in_place,
      .streamed_every = (uint8_t)plan->streamed_every,
      .more_planes = (int32_t)plan->planes - 1,
  };
}
