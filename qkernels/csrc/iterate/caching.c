// How a plan uses the caches: what it streams around them, what it aligns, and what it prefetches.
#include "plan.h"

enum {
  SHORTEST_ALIGNED_RUN = 8192,  // elements; aligning a run takes one more call of the kernel
  PAGE_BYTES = 4096,            // a hardware prefetcher needs about this much to get going
  ROWS_AHEAD = 4,
};

// Such runs are cut where the result's cache lines start, which the kernel for groups could not take.
static bool has_long_runs(const qk_plan *plan) {
  if (plan->kernel == plan->job->groups_kernel) return false;
  return plan->run_length * element_size(plan, 0) >= plan->tuning->shortest_streamed_bytes;
}

// Short runs can be streamed if they adjoin, and no end needs an ordinary store.
static bool has_whole_runs(const qk_plan *plan) {
  const bool has_whole_blocks = plan->run_length % QK_WHOLE_BLOCKS == 0 || plan->kernel == plan->job->groups_kernel;
  const bool runs_adjoin = access_over(plan, plan->run_loop + 1, 0) == QK_DENSE;
  return has_whole_blocks && runs_adjoin && !plan->staged_count && qk_can_stream(plan->nest->base[0]);
}

// Then its lines need not be fetched before they are written, which is all that streaming would save.
static bool result_is_cached(const qk_plan *plan) {
  // So large a new array comes from the OS, which leaves each page in the cache when it clears it.
  const bool comes_from_the_os = plan->job->new_result && operand_bytes(plan, 0) > 24 << 20;
  return plan->in_place || comes_from_the_os;
}

// It has the most accesses that could straddle cache lines.
static int widest_array(const qk_plan *plan) {
  int widest = 0;
  for (int i = 1; i < plan->nest->count; i++)
    if (plan->access[i] == QK_DENSE && element_size(plan, i) > element_size(plan, widest)) widest = i;
  return widest;
}

// Its buffer is emptied in whole periods, so tiles cannot start wherever a cache line does.
static bool stages_a_result(const qk_plan *plan) {
  for (int i = 0; i < plan->nest->count; i++)
    if (is_result(plan, i) && plan->access[i] == QK_STAGED) return true;
  return false;
}

void qk_choose_caching(qk_plan *plan) {
  const bool is_aligned_to_its_type = (uintptr_t)plan->nest->base[0] % element_size(plan, 0) == 0;
  const bool has_dense_result = is_result(plan, 0) && !stages_a_result(plan) && is_aligned_to_its_type;
  // Where the inputs outweigh the result, they push it out of the cache sooner.
  const bool is_mostly_result = 2 * operand_bytes(plan, 0) >= plan->bytes_moved;
  const bool overflows_cache = plan->bytes_moved > qk_overflowing_bytes(plan->tuning);
  const bool loses_result = is_mostly_result ? overflows_cache : crowds_cache(plan);
  const bool can_stream = has_dense_result && (has_long_runs(plan) || has_whole_runs(plan));
  plan->streams_result = loses_result && !result_is_cached(plan) && can_stream;

  // Prefetching only gets in the way within the caches, and in a job that mostly waits for the lines of its result.
  const bool fetches_result = is_result(plan, 0) && !plan->streams_result && !result_is_cached(plan);
  plan->prefetches_runs = crowds_cache(plan) && !(fetches_result && is_mostly_result);

  if (plan->streams_result) {
    plan->aligns = has_long_runs(plan);
    plan->aligned_operand = 0;
  } else {
    const bool kernel_aligns = plan->job->fused_lanes && !plan->in_place && !plan->staged_count;
    plan->aligns = has_dense_result && plan->run_length >= SHORTEST_ALIGNED_RUN && !kernel_aligns;
    plan->aligned_operand = widest_array(plan);
  }
  plan->aligned_shift = __builtin_ctz(element_size(plan, plan->aligned_operand));
}

// No hardware prefetcher follows short rows that lie apart, as those of a transposing tile or of a matmul's strip do.
static bool prefetches_rows(const qk_plan *plan) {
  const bool outgrows_l2 = plan->elements >= plan->tuning->l2_bytes / 8;
  if (!outgrows_l2 || plan->job->reduces) return false;
  if (plan->transposes) return plan->tile_cols < plan->run_length && plan->tile_rows > 1;
  const ptrdiff_t row_bytes = plan->run_length * element_size(plan, 0);
  const bool rows_lie_apart = qk_abs(row_stride(plan, 0)) >= 2 * row_bytes;
  return !plan->staged_count && row_bytes <= PAGE_BYTES && rows_lie_apart;
}

static void choose_prefetching(qk_stream *stream, const qk_plan *plan, int operand) {
  const qk_access access = plan->access[operand];
  if (access == QK_STAGED || (operand == 0 && plan->streams_result)) return;
  if (prefetches_rows(plan)) {
    if (access == QK_DENSE) stream->ahead = (int32_t)(ROWS_AHEAD * stream->row_stride);
    return;
  }
  const bool stays_in_l2 = operand_bytes(plan, operand) <= plan->tuning->l2_bytes / 2;
  if (!plan->prefetches_runs || is_result(plan, operand) || stays_in_l2) return;
  stream->ahead = plan->tuning->prefetch_bytes;
  stream->relay = (int16_t)plan->tuning->relay_bytes;
}

qk_stream qk_describe_stream(const qk_plan *plan, int operand) {
  qk_stream stream = {.row_stride = row_stride(plan, operand), .splat = plan->access[operand] == QK_SPLAT};
  if (plan->access[operand] == QK_DENSE) stream.step = loop_stride(plan, 0, operand);
  if (plan->access[operand] == QK_STAGED) stream.step = element_size(plan, operand);
  if (plan->planes > 1) stream.plane_stride = loop_stride(plan, plan->run_loop + 2, operand);
  choose_prefetching(&stream, plan, operand);
  if (operand == 0) {
    stream.prefetches = plan->prefetches_runs || prefetches_rows(plan);
    stream.in_place = plan->in_place;
    stream.is_streamed = plan->streams_result;
    stream.more_planes = (int32_t)plan->planes - 1;
  }
  return stream;
}
