// Runs a job once.
#include <stdlib.h>

#include "walker.h"

enum { FEWEST_PLANNED_ELEMENTS = 4096 };

// A small job on scalars and plain arrays needs no plan. Returns false for any other, and does nothing.
static bool run_unplanned(const qk_job *job) {
  const ptrdiff_t elements = qk_job_size(job);
  if (job->group_size || job->more_results || job->scratch_bytes || elements == 0 ||
      elements >= FEWEST_PLANNED_ELEMENTS)
    return false;
  qk_stream streams[QK_MAX_STREAMS];
  for (int i = 0; i < job->count; i++) {
    const qk_array *operand = &job->operands[i];
    const bool is_scalar = i > 0 && operand->ndim == 0;
    if (operand->swapped || !(is_scalar || qk_is_c_contiguous(job, operand))) return false;
    streams[i] = (qk_stream){.data = operand->data, .step = is_scalar ? 0 : qk_size(operand->type), .splat = is_scalar};
    if (i > 0 && operand->data == streams[0].data) streams[0].in_place = true;
  }
  job->kernel(job->context, streams, 1, elements);
  return true;
}

int qk_run_nest(const qk_runtime *runtime, const qk_job *job, qk_nest *nest) {
  for (int loop = 0; loop < nest->ndim; loop++)
    if (nest->extent[loop] == 0) return 1;
  qk_walker walker;
  if (!qk_prepare_walker(&walker, runtime, job, nest, 1)) return 0;
  if (runtime->paths) *runtime->paths |= qk_paths_of(&walker.plan);
  const int threads = qk_walk(&walker);
  qk_release_walker(&walker);
  return threads;
}

static int run_groups(const qk_runtime *runtime, const qk_job *job, qk_nest *nest, bool last_group) {
  qk_nest_fill(nest, job);
  qk_nest_split_groups(nest, job, last_group);
  return qk_run_nest(runtime, job, nest);
}

int qk_run(const qk_runtime *runtime, const qk_job *job) {
  if (run_unplanned(job)) {
    if (runtime->paths) *runtime->paths |= 1 << QK_PATH_unplanned;
    return 1;
  }
  void *memory = malloc(qk_nest_bytes(job));
  if (!memory) return 0;
  qk_nest nest;
  qk_nest_place(&nest, job, memory);
  int threads = run_groups(runtime, job, &nest, false);
  if (threads && qk_ragged_group(job) && !run_groups(runtime, job, &nest, true)) threads = 0;
  free(memory);
  return threads;
}
