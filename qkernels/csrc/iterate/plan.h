// How a loop nest is cut into tiles.
//
//                  the run: loops 0 to `run_loop`, walked as `run_length` elements
//                +-----------+-----------+------+
//     rows: the  |   tile    |           |      |  tile_rows
//     next loop  +-----------+-----------+------+
//                |           |           |      |
//                +-----------+-----------+------+     The remaining loops repeat this plane.
//                  tile_cols
//
// Joining several loops into the run lets short rows fill vectors. The loops below `run_loop` make one period of it.
// An operand that is neither dense nor constant along the run is staged: copied, a tile at a time, through a dense
// buffer. A staged operand that is the same in each period is a pattern, and is copied only once.
#pragma once
#include "qkernels/job.h"

enum {
  QK_SHORTEST_RUN = 256,      // elements; shorter runs mostly join the next loop
  QK_LONGEST_PATTERN = 4096,  // elements; up to this, a repeating operand is worth unrolling once
  QK_WHOLE_BLOCKS = 256,      // elements; a multiple of every kernel's block
};

typedef enum { QK_DENSE, QK_SPLAT, QK_STAGED } qk_access;

typedef struct {
  const qk_job *job;  // only while planning
  const qk_tuning *tuning;
  qk_nest *nest;
  ptrdiff_t elements;
  ptrdiff_t bytes_moved;  // of all operands
  bool in_place;

  // The run.
  qk_kernel *kernel;
  int run_loop;
  ptrdiff_t period;
  ptrdiff_t run_length;
  uint8_t access[QK_MAX_OPERANDS];
  int staged_count;
  bool only_patterns;  // there are staged operands, and all are patterns

  // The caches.
  bool streams_result;
  bool prefetches_runs;
  bool aligns;  // tiles start on the cache lines of `aligned_operand`
  int aligned_operand;
  int aligned_shift;  // the logarithm of the size of its elements

  // The tiles.
  ptrdiff_t tile_cols, tile_rows;
  ptrdiff_t col_tiles, row_tiles, tiles;
  ptrdiff_t periods_per_tile;  // the most that a tile touches
  ptrdiff_t planes;            // that the kernel takes at once: 1, or all of the loop after the rows
  bool transposes;
  bool folds;       // the whole tiles of a long run go to the kernel together, as its rows
  bool joins_rows;  // a task may run its tiles as one

  // The threads.
  double nanoseconds;
  int threads;
  ptrdiff_t tasks;
} qk_plan;

// The nest must not be empty. This rearranges it.
void qk_make_plan(qk_plan *plan, const qk_runtime *runtime, const qk_job *job, qk_nest *nest);
uint32_t qk_paths_of(const qk_plan *plan);

// What all tiles of an operand have in common.
qk_stream qk_describe_stream(const qk_plan *plan, int operand);

// The stages of planning, in their order.
void qk_order_loops(qk_plan *plan);
void qk_choose_run(qk_plan *plan);
void qk_choose_caching(qk_plan *plan);
void qk_cut_into_tiles(qk_plan *plan);

QK_INLINE ptrdiff_t loop_stride(const qk_plan *plan, int loop, int operand) {
  return qk_nest_strides(plan->nest, loop)[operand];
}
QK_INLINE ptrdiff_t period_stride(const qk_plan *plan, int operand) {
  return loop_stride(plan, plan->run_loop, operand);
}
QK_INLINE ptrdiff_t row_stride(const qk_plan *plan, int operand) {
  return loop_stride(plan, plan->run_loop + 1, operand);
}
QK_INLINE ptrdiff_t row_count(const qk_plan *plan) { return plan->nest->extent[plan->run_loop + 1]; }
QK_INLINE int element_size(const qk_plan *plan, int operand) { return qk_size(plan->job->operands[operand].type); }
QK_INLINE bool is_result(const qk_plan *plan, int operand) { return qk_is_result(plan->job, operand); }
QK_INLINE bool crowds_cache(const qk_plan *plan) { return plan->bytes_moved > qk_crowding_bytes(plan->tuning); }

// Of its distinct elements. This is capped, so that a sum of all operands cannot overflow.
static inline ptrdiff_t operand_bytes(const qk_plan *plan, int operand) {
  const ptrdiff_t cap = (ptrdiff_t)1 << 40;
  ptrdiff_t bytes = element_size(plan, operand);
  for (int loop = 0; loop < plan->nest->ndim; loop++)
    if (loop_stride(plan, loop, operand)) bytes *= plan->nest->extent[loop];
  return QK_MIN(bytes, cap);
}

// How a kernel could reach an operand, if the run went up to `last_loop`.
static inline qk_access access_over(const qk_plan *plan, int last_loop, int operand) {
  if (plan->job->operands[operand].swapped) return QK_STAGED;
  bool is_dense = true;
  bool is_constant = true;
  ptrdiff_t dense_stride = element_size(plan, operand);
  for (int loop = 0; loop <= last_loop; loop++) {
    const ptrdiff_t extent = plan->nest->extent[loop];
    is_dense &= loop_stride(plan, loop, operand) == dense_stride || extent == 1;
    is_constant &= loop_stride(plan, loop, operand) == 0;
    dense_stride *= extent;
  }
  if (is_constant && !is_result(plan, operand)) return QK_SPLAT;
  const bool is_accumulator = plan->job->reduces && operand > 0;  // which a kernel takes with any step
  return is_dense || is_accumulator ? QK_DENSE : QK_STAGED;
}
