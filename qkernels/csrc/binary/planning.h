// What plan.c and caching.c share.
#pragma once
#include "plan.h"

enum { WHOLE_BLOCKS = 256 };  // elements; a multiple of every kernel's block

static inline ptrdiff_t stride(const qk_plan *plan, int dim, int operand) {
  return qk_nest_strides(plan->nest, dim)[operand];
}
static inline int size(const qk_plan *plan, int operand) { return qk_size(plan->job->operands[operand].type); }

static inline qk_access access_over(const qk_plan *plan, int flat, int operand) {
  bool dense = true, constant = true;
  ptrdiff_t bytes = size(plan, operand);
  for (int dim = 0; dim <= flat; bytes *= plan->nest->extent[dim++]) {
    dense &= stride(plan, dim, operand) == bytes || plan->nest->extent[dim] == 1;
    constant &= stride(plan, dim, operand) == 0;
  }
  if (plan->job->operands[operand].swapped) return QK_STAGED;
  if (constant && (operand || plan->job->reduces)) return QK_SPLAT;
  return dense || (operand && plan->job->reduces) ? QK_DENSE : QK_STAGED;
}

// From here on a job pushes some of its own result out of a last-level cache that others share.
static inline bool crowds_cache(const qk_plan *plan) { return plan->moved > 14 << 20; }

ptrdiff_t qk_bytes_moved(const qk_plan *plan);
void qk_choose_caching(qk_plan *plan, const qk_runtime *runtime);  // after the run, and before the tiles
ptrdiff_t qk_count_tasks(const qk_plan *plan);
