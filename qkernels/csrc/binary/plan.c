#include "plan.h"

enum {
  SHORTEST_RUN = 256,        // elements; shorter runs join the next loop
  LONGEST_PATTERN = 4096,    // elements; up to this, a repeating operand is worth unrolling once
  WHOLE_BLOCKS = 256,        // elements; a multiple of every kernel's block
  STAGING_BYTES = 16 << 10,  // all buffers together, so that they stay in the first-level cache
  MOST_STAGING_BYTES = 256 << 10,
  TRANSPOSED_BYTES = 128,    // of each row of a transposed operand, per tile
  UNSTAGED_TILE = 16 << 10,  // elements
  NEAR_BYTES = 4 << 20,      // up to this, the CPU prefetches well enough by itself
  CACHE_BYTES = 24 << 20,    // a job that moves more pushes its own result out of a last-level cache
};

static ptrdiff_t stride(const qk_plan *plan, int dim, int operand) { return qk_nest_strides(plan->nest, dim)[operand]; }
static int size(const qk_plan *plan, int operand) { return qk_size(plan->job->operands[operand].type); }

static qk_access access_over(const qk_plan *plan, int flat, int operand) {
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

// Beyond what any cache holds, the figure does not matter.
static ptrdiff_t bytes_of(const qk_plan *plan, int operand) {
  ptrdiff_t bytes = size(plan, operand);
  for (int dim = 0; dim < plan->nest->ndim; dim++) bytes *= stride(plan, dim, operand) ? plan->nest->extent[dim] : 1;
  return QK_MIN(bytes, CACHE_BYTES + 1);
}

static ptrdiff_t bytes_moved(const qk_plan *plan) {
  ptrdiff_t total = 0;
  for (int i = 0; i < plan->nest->count; i++) total += bytes_of(plan, i);
  return total;
}

static bool has_short_rows(const qk_plan *plan) {
  const ptrdiff_t cols = plan->nest->extent[0];
  if (!plan->job->short_rows || cols % 16 || cols > 512 || plan->nest->extent[1] < 8) return false;
  for (int i = 0; i < plan->nest->count; i++) {
    const bool per_row =
        access_over(plan, 0, i) == QK_SPLAT && (!stride(plan, 1, i) || stride(plan, 1, i) == size(plan, i));
    if (i < 2 ? access_over(plan, 1, i) != QK_DENSE : !per_row) return false;
  }
  return size(plan, 0) == 1 || bytes_moved(plan) <= CACHE_BYTES;  // it does not store around the caches
}

static void choose_run(qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  plan->flat = 0;
  plan->period = 1;
  // Accumulators cannot be staged, so reductions deal with short rows themselves.
  plan->kernel = has_short_rows(plan) ? plan->job->short_rows : plan->job->kernel;
  const bool flattens = plan->kernel == plan->job->kernel && (!plan->job->reduces || nest->count == 1);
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

// It has the most accesses that could straddle cache lines.
static int widest_array(const qk_plan *plan) {
  int widest = 0;
  for (int i = 1; i < plan->nest->count; i++)
    if (plan->access[i] == QK_DENSE && size(plan, i) > size(plan, widest)) widest = i;
  return widest;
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
      qk_nest_swap(nest, dim, plan->flat + 1);
      plan->tile_rows = QK_MIN(across, nest->extent[plan->flat + 1]);
      plan->tile_cols = qk_round_up(qk_ceil_div(plan->tile_cols, plan->tile_rows), WHOLE_BLOCKS);
      plan->tile_rows = QK_MAX(1, QK_MIN(plan->tile_rows, most / (plan->tile_cols + plan->period)));
    }
    return true;
  }
  return false;
}

void qk_make_plan(qk_plan *plan, const qk_job *job, qk_nest *nest, int threads) {
  plan->job = job;
  plan->nest = nest;
  qk_nest_simplify(nest, !job->reduces);
  if (!nest->ndim) nest->strides[0] = size(plan, 0);  // a single element
  choose_run(plan);

  ptrdiff_t staged_bytes = 0;
  bool rows_repeat = true;
  plan->staged_count = 0;
  for (int i = 0; i < nest->count; i++) {
    plan->access[i] = (uint8_t)access_over(plan, plan->flat, i);
    if (plan->access[i] != QK_STAGED) continue;
    plan->staged_count++;
    staged_bytes += size(plan, i);
    rows_repeat &= !stride(plan, plan->flat + 1, i);
  }
  const ptrdiff_t *rows = &nest->extent[plan->flat + 1];
  const ptrdiff_t budget = staged_bytes  ? STAGING_BYTES / staged_bytes
                           : threads > 1 ? UNSTAGED_TILE
                                         : 64 * UNSTAGED_TILE;
  plan->tile_cols = QK_MAX(WHOLE_BLOCKS, budget / WHOLE_BLOCKS * WHOLE_BLOCKS);
  plan->tile_rows = QK_MAX(1, budget / plan->span);
  if (staged_bytes && rows_repeat)
    plan->tile_rows = QK_MAX(plan->tile_rows, 16);  // the buffers are filled once for all
  const bool transposes = staged_bytes && fit_transposed(plan, nest, staged_bytes);
  plan->tile_rows = QK_MIN(plan->tile_rows, *rows);

  const bool dense_result =
      !job->reduces && plan->access[0] == QK_DENSE && (uintptr_t)nest->base[0] % size(plan, 0) == 0;
  const ptrdiff_t moved = bytes_moved(plan);
  // So large a result comes from the OS, which leaves its pages in the cache when it clears them.
  const bool cached_result = is_in_place(nest) || (job->new_result && bytes_of(plan, 0) > CACHE_BYTES);
  plan->past_cache = dense_result && plan->kernel == job->kernel && plan->span >= SHORTEST_RUN && moved > CACHE_BYTES &&
                     !cached_result;
  // Prefetching slows a job that mostly waits for the lines of its result.
  plan->far = moved > CACHE_BYTES || (moved > NEAR_BYTES && (job->reduces || moved >= 2 * bytes_of(plan, 0)));
  plan->aligns = dense_result && (plan->span >= 8192 || plan->past_cache);
  plan->aligned = plan->past_cache ? 0 : widest_array(plan);
  if (plan->aligns && plan->tile_rows > 1 && stride(plan, plan->flat + 1, plan->aligned) % QK_LINE) {
    if (staged_bytes && (transposes || rows_repeat))
      plan->aligns = plan->past_cache = false;
    else
      plan->tile_rows = 1;
  }
  if (!plan->aligns) {
    // Whole periods, and if possible also whole blocks.
    const ptrdiff_t periods = QK_MAX(1, plan->tile_cols / plan->period);
    const ptrdiff_t per_block = QK_MAX(1, WHOLE_BLOCKS / (plan->period & -plan->period));
    plan->tile_cols = plan->period * (periods > per_block ? periods / per_block * per_block : periods);
  }
  plan->tile_cols = QK_MIN(plan->tile_cols, plan->span);
  plan->col_tiles = qk_ceil_div(plan->span, plan->tile_cols);
  plan->row_tiles = qk_ceil_div(*rows, plan->tile_rows);
  plan->tiles = plan->col_tiles * plan->row_tiles;
  for (int dim = plan->flat + 2; dim < nest->ndim; dim++) plan->tiles *= nest->extent[dim];
}

// If the operand's elements fill a range of memory, any part of that range may be read.
static void find_gapless_range(qk_box *box, const qk_plan *plan, int operand) {
  const qk_nest *nest = plan->nest;
  const char *low = nest->base[operand];
  ptrdiff_t filled = box->size;
  uint64_t pending = 0;
  for (int dim = 0; dim < nest->ndim; dim++) pending |= (uint64_t)(stride(plan, dim, operand) != 0) << dim;
  for (int dim = 0; dim < nest->ndim; dim++) {
    const ptrdiff_t step = stride(plan, dim, operand), reach = (nest->extent[dim] - 1) * step;
    if (!(pending >> dim & 1) || qk_abs(step) > filled) continue;
    low += QK_MIN(reach, 0);
    filled += qk_abs(reach);
    pending ^= 1ull << dim;
    dim = -1;
  }
  box->low = pending ? NULL : low;
  box->high = pending ? NULL : low + filled;
}

ptrdiff_t qk_describe_box(qk_box *box, const qk_plan *plan, int operand) {
  box->size = size(plan, operand);
  box->swapped = plan->job->operands[operand].swapped;
  box->is_result = operand == 0 && !plan->job->reduces;
  find_gapless_range(box, plan, operand);
  int last = -1;
  ptrdiff_t extent = 1;
  for (int dim = 0; dim <= plan->flat; dim++) {
    extent = dim < plan->flat ? plan->nest->extent[dim] : qk_periods_per_tile(plan);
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
