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
  const qk_job *job;  // only while planning
  const qk_nest *nest;
  qk_kernel *kernel;
  int flat;
  ptrdiff_t period;  // elements in the loops below `flat`
  ptrdiff_t elements, span, tile_cols, tile_rows, col_tiles, row_tiles, tiles, tasks;
  ptrdiff_t periods_per_tile;  // the most steps of loop `flat` that a tile touches
  ptrdiff_t moved;             // bytes, of all operands
  double nanoseconds;
  ptrdiff_t planes;  // that the kernel takes at once: 1, or all of loop `flat + 2`
  int threads;
  bool aligns;  // tiles start on the cache lines of operand `aligned`
  int aligned, aligned_shift;
  bool far, relays, in_place, transposes;
  int streamed_every;  // as in a qk_stream
  bool only_patterns;  // there are staged operands, and each only repeats along the run
  bool folds;          // the whole tiles of a long run go to the kernel together, as its rows
  bool joins_rows;     // a task may run its tiles as one
  int staged_count;
  uint8_t access[QK_MAX_OPERANDS];
} qk_plan;

// The nest must not be empty.
void qk_make_plan(qk_plan *plan, const qk_runtime *runtime, const qk_job *job, qk_nest *nest);

// The elements before the first tile that starts on a cache line.
QK_INLINE ptrdiff_t qk_head(const qk_plan *plan, char *const *origin) {
  char *start = origin[plan->aligned];
  return plan->aligns ? (qk_align(start) - start) >> plan->aligned_shift : 0;
}

// What all tiles of an operand have in common.
void qk_describe_stream(qk_stream *stream, const qk_plan *plan, int operand);

// Describes a tile of a staged operand. The last loop of the box is the rows. The one before it holds loop `flat`,
// and takes the returned number of steps for each step of that.
ptrdiff_t qk_describe_box(qk_box *box, const qk_plan *plan, int operand);
