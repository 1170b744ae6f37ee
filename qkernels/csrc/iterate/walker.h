// Walks the tiles of a planned job.
#pragma once
#include "staging.h"

// It needs only its nest and its kernel's context, and may run again after the nest's bases have changed.
typedef struct {
  qk_plan plan;
  qk_staging staging;
  qk_context context;
  ptrdiff_t copy_stride;
  char *scratch;  // the kernel's, for each thread in turn
  ptrdiff_t scratch_bytes;
  qk_stream streams[QK_MAX_OPERANDS];  // all but their data
} qk_walker;

// `runs` is how often the job is expected to run. Returns false if there is no memory.
bool qk_prepare_walker(qk_walker *walker, const qk_runtime *runtime, const qk_job *job, qk_nest *nest, ptrdiff_t runs);
int qk_walk(qk_walker *walker);  // returns the number of threads
void qk_release_walker(qk_walker *walker);
