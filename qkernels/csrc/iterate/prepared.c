// Plans a job once, to run it many times.
#include <stdlib.h>
#include <string.h>

#include "walker.h"

enum { EXPECTED_RUNS = 64 };

// The shifts, the nest's memory and a copy of the kernel's context follow this, in the same allocation.
struct qk_prepared {
  qk_nest nest;
  ptrdiff_t *shifts;  // of each of the nest's bases from its operand's data
  ptrdiff_t bytes;
  bool is_one_call;  // of the kernel
  qk_walker walker;
};

static bool is_one_call(const qk_plan *plan) {
  const bool is_one_plane = plan->tiles == plan->col_tiles * plan->row_tiles;
  const bool needs_fence = plan->streams_result;
  return plan->tasks == 1 && is_one_plane && !plan->staged_count && !plan->aligns && !needs_fence;
}

qk_prepared *qk_prepare(const qk_runtime *runtime, const qk_job *job) {
  if (!qk_job_size(job) || qk_ragged_group(job)) return NULL;
  const ptrdiff_t nest_offset = sizeof(qk_prepared) + job->count * sizeof(ptrdiff_t);
  const ptrdiff_t context_offset = nest_offset + qk_nest_bytes(job);
  const ptrdiff_t bytes = context_offset + job->context_bytes;
  char *memory = malloc(bytes);
  if (!memory) return NULL;

  qk_prepared *prepared = (qk_prepared *)memory;
  qk_nest *nest = &prepared->nest;
  qk_nest_place(nest, job, memory + nest_offset);
  qk_nest_fill(nest, job);
  qk_nest_split_groups(nest, job, false);
  if (!qk_prepare_walker(&prepared->walker, runtime, job, nest, EXPECTED_RUNS)) {
    free(memory);
    return NULL;
  }
  prepared->shifts = (ptrdiff_t *)(prepared + 1);
  for (int i = 0; i < job->count; i++) prepared->shifts[i] = nest->base[i] - job->operands[i].data;
  prepared->walker.context.bytes = memcpy(memory + context_offset, job->context.bytes, job->context_bytes);
  prepared->bytes = bytes + prepared->walker.staging.memory_bytes + prepared->walker.plan.threads * job->scratch_bytes;
  prepared->is_one_call = is_one_call(&prepared->walker.plan) && !job->scratch_bytes;
  return prepared;
}

ptrdiff_t qk_prepared_bytes(const qk_prepared *prepared) { return prepared->bytes; }

static void call_kernel(const qk_prepared *prepared, char *const *data) {
  const qk_walker *walker = &prepared->walker;
  qk_stream streams[QK_MAX_STREAMS];
  for (int i = 0; i < prepared->nest.count; i++) {
    streams[i] = walker->streams[i];
    streams[i].data = data[i] + prepared->shifts[i];
  }
  walker->plan.kernel(walker->context, streams, row_count(&walker->plan), walker->plan.run_length);
}

int qk_run_prepared(qk_prepared *prepared, char *const *data) {
  if (prepared->is_one_call) {
    call_kernel(prepared, data);
    return 1;
  }
  for (int i = 0; i < prepared->nest.count; i++) {
    char *base = data[i] + prepared->shifts[i];
    // Writing only what has changed leaves the line in the other threads' caches.
    if (prepared->nest.base[i] != base) prepared->nest.base[i] = base;
  }
  return qk_walk(&prepared->walker);
}

void qk_free_prepared(qk_prepared *prepared) {
  if (prepared) qk_release_walker(&prepared->walker);
  free(prepared);
}
