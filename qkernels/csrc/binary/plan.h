// How a loop nest is cut into tiles.
//
// The loops up to `flat` are walked as one run of `span` elements, so that short rows still fill vectors. A tile is
// `tile_cols` of that run, by `tile_rows` of the next loop. An operand that is neither dense nor constant along the
// run is staged: copied, a tile at a time, through a dense buffer.
#pragma once
#include "qkernels/job.h"
#include "qkernels/layout.h"

typedef enum { QK_DENSE, QK_SPLAT, QK_STAGED } qk_access;

typedef struct {
  const qk_job *job;
  const qk_nest *nest;
  qk_kernel *kernel;
  int flat;
  ptrdiff_t period;  // elements in the loops below `flat`
  ptrdiff_t span, tile_cols, tile_rows, col_tiles, row_tiles, tiles;
  bool aligns;  // tiles start on the cache lines of operand `aligned`
  int aligned;
  bool far, past_cache;
  int staged_count;
  uint8_t access[QK_MAX_OPERANDS];
} qk_plan;

void qk_make_plan(qk_plan *plan, const qk_job *job, qk_nest *nest, int threads);

// The elements before the first tile that starts on a cache line.
QK_INLINE ptrdiff_t qk_head(const qk_plan *plan, char *const *origin) {
  char *start = origin[plan->aligned];
  return plan->aligns ? (qk_align(start) - start) / qk_size(plan->job->operands[plan->aligned].type) : 0;
}

// The most steps of loop `flat` that a tile touches.
QK_INLINE ptrdiff_t qk_periods_per_tile(const qk_plan *plan) {
  const ptrdiff_t straddling =
      plan->aligns ? qk_ceil_div(plan->tile_cols, plan->period) + 1 : plan->tile_cols / plan->period;
  return QK_MIN(straddling, plan->nest->extent[plan->flat]);
}

// Describes a tile of a staged operand. The last loop of the box is the rows. The one before it holds loop `flat`,
// and takes the returned number of steps for each step of that.
ptrdiff_t qk_describe_box(qk_box *box, const qk_plan *plan, int operand);
