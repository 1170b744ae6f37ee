// Chooses the runs and the tiles.
#include "planning.h"

enum {
  SHORTEST_RUN = 256,        // elements; shorter runs mostly join the next loop
  LONGEST_PATTERN = 4096,    // elements; up to this, a repeating operand is worth unrolling once
  STAGING_BYTES = 16 << 10,  // all buffers together, so that they stay in the first-level cache
  MOST_STAGING_BYTES = 256 << 10,
  TRANSPOSED_BYTES = 256,   // of each row of a transposed operand, per tile
  TRANSPOSED_COLS = 640,    // per tile, at most
  STAGGERED_COLS = 192,     // in place of a power of two
  UNSTAGED_TILE = 4 << 10,  // elements
  TURN_BYTES = 4 << 10,     // of the result, where cached and streamed rows take turns
};

// Each loop that joins a run at least doubles it, and a box has two loops more than those.
_Static_assert(SHORTEST_RUN <= 1 << (QK_BOX_RANK - 2), "a box has room for the loops of any run");

static const float STAGING_NANOSECONDS = 0.012f;  // per byte
// For a fused loop to start a row, and to pack a lone vector.
static const float ROW_NANOSECONDS = 0.75f, PACKING_NANOSECONDS = 1.5f;

// Whether the second loop only repeats the operands that are not dense across it.
static bool only_repeats(const qk_plan *plan) {
  ptrdiff_t bytes = 0;
  for (int i = 0; i < plan->nest->count; i++) {
    if (access_over(plan, 1, i) != QK_STAGED) continue;
    if (stride(plan, 1, i)) return false;
    bytes += size(plan, i) * plan->nest->extent[0];
  }
  return bytes <= LONGEST_PATTERN * 4;
}

static bool has_short_rows(const qk_plan *plan) {
  const ptrdiff_t cols = plan->nest->extent[0];
  if (!plan->job->short_rows || cols % 16 || cols > 512 || plan->nest->extent[1] < 8) return false;
  for (int i = 0; i < plan->nest->count; i++) {
    const bool per_row =
        access_over(plan, 0, i) == QK_SPLAT && (!stride(plan, 1, i) || stride(plan, 1, i) == size(plan, i));
    if (i < 2 ? access_over(plan, 1, i) != QK_DENSE : !per_row) return false;
  }
  return true;
}

// Whether the kernel takes these rows in less time than staging them into longer runs would.
static bool takes_rows_as_they_are(const qk_plan *plan) {
  const qk_job *job = plan->job;
  const ptrdiff_t cols = plan->nest->extent[0], lanes = job->fused_lanes;
  if (cols >= SHORTEST_RUN || plan->nest->extent[1] < 8 || crowds_cache(plan)) return false;
  int staged_bytes = 0;
  for (int i = 0; i < plan->nest->count; i++) {
    if (access_over(plan, 0, i) == QK_STAGED) return false;
    if (access_over(plan, 1, i) == QK_STAGED && stride(plan, 1, i)) staged_bytes += size(plan, i);
  }
  if (!lanes || cols < lanes) return staged_bytes && job->shortest_row && cols >= job->shortest_row;
  if (plan->in_place) return false;
  const ptrdiff_t lone_vectors = qk_ceil_div(cols % (4 * lanes), lanes), overlap = -cols & (lanes - 1);
  return STAGING_NANOSECONDS * (float)(staged_bytes * cols) >
         ROW_NANOSECONDS + PACKING_NANOSECONDS * (float)(job->packs * lone_vectors) + job->nanoseconds * (float)overlap;
}

static void choose_run(qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  plan->flat = 0;
  plan->period = 1;
  // Accumulators cannot be staged, so reductions deal with short rows themselves.
  plan->kernel = has_short_rows(plan) ? plan->job->short_rows : plan->job->kernel;
  const bool flattens =
      plan->kernel == plan->job->kernel && (!plan->job->reduces || nest->count == 1) && !takes_rows_as_they_are(plan);
  while (flattens && plan->flat + 1 < nest->ndim && plan->period * nest->extent[plan->flat] < SHORTEST_RUN)
    plan->period *= nest->extent[plan->flat++];
  if (flattens && !plan->flat && nest->extent[0] <= LONGEST_PATTERN && nest->extent[1] >= 64 && only_repeats(plan))
    plan->period = nest->extent[plan->flat++];
  plan->span = plan->period * nest->extent[plan->flat];
}

// The loop along which a staged operand's elements are adjacent, if that is not the innermost; else 0.
static int transposed_loop(const qk_plan *plan, int operand) {
  if (plan->access[operand] != QK_STAGED || qk_abs(stride(plan, 0, operand)) <= size(plan, operand)) return 0;
  for (int dim = 1; dim < plan->nest->ndim; dim++)
    if (qk_abs(stride(plan, dim, operand)) == size(plan, operand)) return dim;
  return 0;
}

static bool is_in_place(const qk_nest *nest) {
  for (int i = 1; i < nest->count; i++)
    if (nest->base[i] == nest->base[0]) return true;
  return false;
}

// Sizes the tile so that every cache line of a transposed operand is used whole.
static bool fit_transposed(qk_plan *plan, qk_nest *nest, ptrdiff_t staged_bytes) {
  for (int i = 0; i < nest->count; i++) {
    const int dim = transposed_loop(plan, i);
    if (!dim || dim < plan->flat) continue;
    const ptrdiff_t most = MOST_STAGING_BYTES / staged_bytes, across = TRANSPOSED_BYTES / size(plan, i);
    if (dim == plan->flat) {
      plan->tile_cols = plan->period * QK_MIN(qk_round_up(qk_ceil_div(plan->tile_cols, plan->period), across),
                                              QK_MAX(1, most / plan->period));
    } else {
      for (int at = dim; at > plan->flat + 1; at--) qk_nest_swap(nest, at, at - 1);
      plan->tile_rows = QK_MIN(across, nest->extent[plan->flat + 1]);
      const ptrdiff_t widest = QK_MAX(TRANSPOSED_COLS, plan->tile_cols / plan->tile_rows);
      plan->tile_cols = QK_MIN(plan->span, qk_round_up(qk_ceil_div(plan->span, qk_ceil_div(plan->span, widest)), 64));
      // Rows that are a large power of two apart in the buffer would push each other out of the cache.
      if (plan->tile_cols * size(plan, i) % 1024 == 0 && plan->tile_rows > 8) plan->tile_cols = STAGGERED_COLS;
      plan->tile_rows = QK_MAX(1, QK_MIN(plan->tile_rows, most / (plan->tile_cols + plan->period)));
    }
    return true;
  }
  return false;
}

// Long enough that the kernel's rows cost little, and short enough that filling the buffers does.
static ptrdiff_t pattern_length(const qk_plan *plan, ptrdiff_t budget) {
  const ptrdiff_t power_of_two = plan->period & -plan->period;
  for (ptrdiff_t block = WHOLE_BLOCKS; block >= QK_LINE; block /= 2) {
    ptrdiff_t length = plan->period * QK_MAX(1, block / power_of_two);
    if (length > QK_MAX(budget, LONGEST_PATTERN)) continue;
    while (length * 4 <= budget && length * length < 16 * plan->span) length *= 2;
    return length;
  }
  return 0;
}

static bool takes_planes(const qk_plan *plan) {
  const int dim = plan->flat + 2, input = plan->job->planes_input;
  if (!input || dim >= plan->nest->ndim || plan->nest->extent[dim] > INT32_MAX) return false;
  for (int i = 1; i < plan->nest->count; i++)
    if (i != input && stride(plan, dim, i)) return false;
  return plan->joins_rows && !plan->aligns && plan->row_tiles >= plan->threads;
}

static void cut_into_tiles(qk_plan *plan, qk_nest *nest) {
  ptrdiff_t staged_bytes = 0;
  bool rows_repeat = true;
  for (int i = 0; i < nest->count; i++) {
    if (plan->access[i] != QK_STAGED) continue;
    staged_bytes += size(plan, i);
    rows_repeat &= !stride(plan, plan->flat + 1, i);
  }
  const ptrdiff_t *rows = &nest->extent[plan->flat + 1];
  const bool takes_turns = plan->streamed_every > 1 && plan->aligns;
  const ptrdiff_t budget = takes_turns    ? TURN_BYTES / size(plan, 0)
                           : staged_bytes ? STAGING_BYTES / staged_bytes
                                          : UNSTAGED_TILE;
  const ptrdiff_t pattern = plan->only_patterns ? pattern_length(plan, budget) : 0;
  plan->tile_cols = pattern ? pattern : QK_MAX(WHOLE_BLOCKS, budget / WHOLE_BLOCKS * WHOLE_BLOCKS);
  plan->tile_rows = QK_MAX(1, budget / plan->span);
  if (staged_bytes && rows_repeat) plan->tile_rows = QK_MAX(plan->tile_rows, 16);  // they share the buffers
  if ((plan->only_patterns || takes_turns) && plan->span > 16 * plan->tile_cols) plan->tile_rows = 1;
  if (!staged_bytes && !takes_turns && *rows >= 8 * plan->threads) plan->tile_cols = plan->span;
  const bool transposes = plan->transposes = staged_bytes && fit_transposed(plan, nest, staged_bytes);
  plan->tile_rows = QK_MIN(plan->tile_rows, *rows);

  const bool rows_line_up = stride(plan, plan->flat + 1, plan->aligned) % QK_LINE == 0;
  if (plan->aligns && plan->tile_rows > 1 && !rows_line_up) {
    if (staged_bytes && (transposes || rows_repeat))
      plan->aligns = plan->streamed_every = 0;
    else
      plan->tile_rows = 1;
  }
  if (!plan->aligns && staged_bytes) {
    // Whole periods, and if possible also whole blocks.
    const ptrdiff_t periods = QK_MAX(1, plan->tile_cols / plan->period);
    const ptrdiff_t per_block = QK_MAX(1, (transposes ? QK_LINE : WHOLE_BLOCKS) / (plan->period & -plan->period));
    if (plan->tile_cols < plan->span)
      plan->tile_cols = plan->period * (periods > per_block ? periods / per_block * per_block : periods);
  }
  plan->tile_cols = QK_MIN(plan->tile_cols, plan->span);
  plan->periods_per_tile = QK_MIN(qk_ceil_div(plan->tile_cols, plan->period) + plan->aligns, nest->extent[plan->flat]);
  plan->col_tiles = qk_ceil_div(plan->span, plan->tile_cols);
  plan->row_tiles = qk_ceil_div(*rows, plan->tile_rows);
  plan->folds = (plan->only_patterns && plan->tile_cols % plan->period == 0) || (takes_turns && !staged_bytes);
  plan->joins_rows = !staged_bytes && plan->col_tiles == 1 && (!plan->aligns || rows_line_up);
  plan->tiles = plan->col_tiles * plan->row_tiles;
  if (takes_planes(plan)) plan->planes = nest->extent[plan->flat + 2], nest->extent[plan->flat + 2] = 1;
  for (int dim = plan->flat + 2; dim < nest->ndim; dim++) plan->tiles *= nest->extent[dim];
}

static bool spans_all_loops(const qk_plan *plan, int operand) {
  for (int dim = 0; dim < plan->nest->ndim; dim++)
    if (qk_abs(stride(plan, dim, operand)) < size(plan, operand)) return false;
  return true;
}

// Usually the loops follow the result. But if more bytes lie in the order of an input, it is the result that is
// transposed. The nest is in the result's order.
static int choose_leader(const qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  if (nest->ndim < 2 || stride(plan, 0, 0) != size(plan, 0) || nest->extent[0] < 16) return 0;
  for (int dim = 1; dim < nest->ndim; dim++) {
    int leader = 0, lead = 0;
    for (int i = 0; i < nest->count && nest->extent[dim] >= 16; i++) {
      if (!stride(plan, 0, i) || !stride(plan, dim, i)) continue;
      if (stride(plan, 0, i) == size(plan, i)) lead -= size(plan, i);
      if (stride(plan, dim, i) != size(plan, i)) continue;
      lead += size(plan, i);
      if (spans_all_loops(plan, i)) leader = i;
    }
    if (leader && lead > 0) return leader;
  }
  return 0;
}

void qk_make_plan(qk_plan *plan, const qk_runtime *runtime, const qk_job *job, qk_nest *nest) {
  plan->job = job;
  plan->nest = nest;
  qk_nest_simplify(nest, 0, !job->reduces);
  const int leader = job->reduces ? 0 : choose_leader(plan);
  if (leader) qk_nest_simplify(nest, leader, false);
  if (!nest->ndim) nest->strides[0] = size(plan, 0);  // a single element
  plan->elements = plan->planes = 1;
  for (int dim = 0; dim < nest->ndim; dim++) plan->elements *= nest->extent[dim];
  plan->in_place = is_in_place(nest);
  plan->moved = qk_bytes_moved(plan);
  choose_run(plan);

  int patterns = 0;
  float nanoseconds = job->nanoseconds;
  plan->staged_count = 0;
  for (int i = 0; i < nest->count; i++) {
    plan->access[i] = (uint8_t)access_over(plan, plan->flat, i);
    if (plan->access[i] != QK_STAGED) continue;
    plan->staged_count++;
    if (i && !stride(plan, plan->flat, i))
      patterns++;
    else if (!job->reduces)  // whose caller has settled the threads
      nanoseconds += STAGING_NANOSECONDS * (float)size(plan, i);
  }
  plan->only_patterns = patterns && patterns == plan->staged_count;
  plan->nanoseconds = (double)plan->elements * nanoseconds;
  plan->threads = qk_threads_for(runtime, plan->nanoseconds);
  qk_choose_caching(plan, runtime);
  cut_into_tiles(plan, nest);
  plan->tasks = QK_MIN(plan->tiles, qk_count_tasks(plan));
}

// If the operand's elements fill a range of memory, any part of that range may be read.
static void find_gapless_range(qk_box *box, const qk_plan *plan, int operand) {
  const qk_nest *nest = plan->nest;
  ptrdiff_t low = 0, filled = box->size;
  uint64_t pending = 0;  // a bit per loop; each has two steps or more, and there are under 2^63 elements
  for (int dim = 0; dim < nest->ndim; dim++) pending |= (uint64_t)(stride(plan, dim, operand) != 0) << dim;
  for (int dim = 0; dim < nest->ndim; dim++) {
    const ptrdiff_t step = stride(plan, dim, operand), reach = (nest->extent[dim] - 1) * step;
    if (!(pending >> dim & 1) || qk_abs(step) > filled) continue;
    low += QK_MIN(reach, 0);
    filled += qk_abs(reach);
    pending ^= 1ull << dim;
    dim = -1;
  }
  box->low = low;
  box->high = pending ? low : low + filled;
}

ptrdiff_t qk_describe_box(qk_box *box, const qk_plan *plan, int operand) {
  box->size = size(plan, operand);
  box->swapped = plan->job->operands[operand].swapped;
  box->is_result = operand == 0 && !plan->job->reduces;
  box->far = crowds_cache(plan);
  find_gapless_range(box, plan, operand);
  int last = -1;
  ptrdiff_t extent = 1;
  for (int dim = 0; dim <= plan->flat; dim++) {
    extent = dim < plan->flat ? plan->nest->extent[dim] : plan->periods_per_tile;
    if (last >= 0 && stride(plan, dim, operand) == box->stride[last] * box->extent[last]) {
      box->extent[last] *= extent;
    } else {
      box->stride[++last] = stride(plan, dim, operand);
      box->extent[last] = extent;
    }
  }
  box->stride[last + 1] = stride(plan, plan->flat + 1, operand);
  box->extent[last + 1] = box->stride[last + 1] ? plan->tile_rows : 1;
  box->ndim = last + 2;
  return box->extent[last] / extent;
}
