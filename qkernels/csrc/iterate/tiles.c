// Chooses the size of a tile.
#include "plan.h"

enum {
  UNSTAGED_TILE = 4 << 10,  // elements; without buffers, tiles only share out the work
  SHARING_ROWS = 16,        // of a tile whose rows all use the same buffers
  LONG_RUN_TILES = 16,      // a run of more tiles than this needs no further rows to be worth a call
  ROWS_PER_THREAD = 8,      // with so many, threads can share whole rows evenly
  TRANSPOSED_BYTES = 256,   // of each row of a transposed operand, per tile
  TRANSPOSED_COLS = 640,    // per tile, at most
  STAGGERED_COLS = 192,     // in place of a power of two
  ALIASING_BYTES = 1024,    // rows that are a multiple of this apart fall into few sets of the cache
  CACHE_WAYS = 8,
};

// What the staged operands need together.
typedef struct {
  ptrdiff_t bytes;   // per element
  bool rows_repeat;  // so that one row of each buffer serves all
} buffers;

static buffers find_buffers(const qk_plan *plan) {
  buffers found = {.bytes = 0, .rows_repeat = true};
  for (int i = 0; i < plan->nest->count; i++) {
    if (plan->access[i] != QK_STAGED) continue;
    found.bytes += element_size(plan, i);
    found.rows_repeat &= !row_stride(plan, i);
  }
  return found;
}

static ptrdiff_t round_down(ptrdiff_t value, ptrdiff_t unit) { return value / unit * unit; }

// The fewest periods that make a multiple of `elements`, which is a power of two.
static ptrdiff_t periods_to_fill(const qk_plan *plan, ptrdiff_t elements) {
  const ptrdiff_t power_of_two_in_period = plan->period & -plan->period;
  return QK_MAX(1, elements / power_of_two_in_period);
}

// Long enough that the kernel's rows cost little, and short enough that filling the buffers does. 0 if none fits.
static ptrdiff_t pattern_length(const qk_plan *plan, ptrdiff_t budget) {
  for (ptrdiff_t block = QK_WHOLE_BLOCKS; block >= QK_LINE; block /= 2) {
    ptrdiff_t length = plan->period * periods_to_fill(plan, block);
    if (length > QK_MAX(budget, QK_LONGEST_PATTERN)) continue;
    while (length * 4 <= budget && length * length < 16 * plan->run_length) length *= 2;
    return length;
  }
  return 0;
}

// All buffers together stay in the first-level cache, beside the arrays that pass through it.
static void fit_first_level(qk_plan *plan, buffers staged) {
  const ptrdiff_t buffer_bytes = QK_MIN(plan->tuning->l1_bytes / 2, 16 << 10);
  const ptrdiff_t budget = staged.bytes ? buffer_bytes / staged.bytes : UNSTAGED_TILE;
  const ptrdiff_t pattern = plan->only_patterns ? pattern_length(plan, budget) : 0;
  plan->tile_cols = pattern ? pattern : QK_MAX(QK_WHOLE_BLOCKS, round_down(budget, QK_WHOLE_BLOCKS));
  plan->tile_rows = QK_MAX(1, budget / plan->run_length);
  if (staged.bytes && staged.rows_repeat) plan->tile_rows = QK_MAX(plan->tile_rows, SHARING_ROWS);
  if (plan->only_patterns && plan->run_length > LONG_RUN_TILES * plan->tile_cols) plan->tile_rows = 1;
  if (!staged.bytes && row_count(plan) >= ROWS_PER_THREAD * plan->threads) plan->tile_cols = plan->run_length;
}

// The loop along which a staged operand's elements are adjacent, if that is not the innermost; else 0.
static int transposed_loop(const qk_plan *plan, int operand) {
  const int size = element_size(plan, operand);
  if (plan->access[operand] != QK_STAGED || qk_abs(loop_stride(plan, 0, operand)) <= size) return 0;
  for (int loop = 1; loop < plan->nest->ndim; loop++)
    if (qk_abs(loop_stride(plan, loop, operand)) == size) return loop;
  return 0;
}

// For an operand that is adjacent from one period to the next.
static void transpose_periods(qk_plan *plan, int size, ptrdiff_t most_elements) {
  const ptrdiff_t wanted = qk_round_up(qk_ceil_div(plan->tile_cols, plan->period), TRANSPOSED_BYTES / size);
  const ptrdiff_t affordable = QK_MAX(1, most_elements / plan->period);
  plan->tile_cols = plan->period * QK_MIN(wanted, affordable);
}

// For an operand that is adjacent along a loop beyond the run, which becomes the rows.
static void transpose_rows(qk_plan *plan, int loop, int size, ptrdiff_t most_elements) {
  for (; loop > plan->run_loop + 1; loop--) qk_nest_swap(plan->nest, loop, loop - 1);
  const ptrdiff_t rows = QK_MIN(TRANSPOSED_BYTES / size, row_count(plan));
  const ptrdiff_t widest = QK_MAX(TRANSPOSED_COLS, plan->tile_cols / rows);
  const ptrdiff_t even_cols = qk_ceil_div(plan->run_length, qk_ceil_div(plan->run_length, widest));
  plan->tile_cols = QK_MIN(plan->run_length, qk_round_up(even_cols, QK_LINE));
  const bool rows_evict_each_other = plan->tile_cols * size % ALIASING_BYTES == 0 && rows > CACHE_WAYS;
  if (rows_evict_each_other) plan->tile_cols = STAGGERED_COLS;
  const ptrdiff_t affordable = most_elements / (plan->tile_cols + plan->period);
  plan->tile_rows = QK_MAX(1, QK_MIN(rows, affordable));
}

// Resizes the tile so that every cache line of a transposed operand is used whole. Returns false if there is none.
static bool fit_transposed(qk_plan *plan, buffers staged) {
  for (int i = 0; i < plan->nest->count; i++) {
    const int loop = transposed_loop(plan, i);
    if (!loop || loop < plan->run_loop) continue;
    // However many buffers there are, each must hold the head of a run, which may be nearly a line of bytes.
    const ptrdiff_t buffer_bytes = QK_MIN(plan->tuning->l2_bytes / 4, 256 << 10);
    const ptrdiff_t most_elements = QK_MAX(buffer_bytes / staged.bytes, QK_SHORTEST_RUN);
    if (loop == plan->run_loop) {
      transpose_periods(plan, element_size(plan, i), most_elements);
    } else {
      transpose_rows(plan, loop, element_size(plan, i), most_elements);
    }
    return true;
  }
  return false;
}

static bool rows_line_up(const qk_plan *plan) { return row_stride(plan, plan->aligned_operand) % QK_LINE == 0; }

// The rows of a tile start at the same column, which cannot align them all unless they line up.
static void reconcile_rows_with_alignment(qk_plan *plan, buffers staged) {
  if (!plan->aligns || plan->tile_rows == 1 || rows_line_up(plan)) return;
  const bool needs_its_rows = staged.bytes && (plan->transposes || staged.rows_repeat);
  if (needs_its_rows) {
    plan->aligns = false;
    plan->streams_result = false;
  } else {
    plan->tile_rows = 1;
  }
}

// Whole periods, and if possible also whole blocks of the kernel.
static void round_to_periods(qk_plan *plan) {
  const ptrdiff_t periods = QK_MAX(1, plan->tile_cols / plan->period);
  const ptrdiff_t per_block = periods_to_fill(plan, plan->transposes ? QK_LINE : QK_WHOLE_BLOCKS);
  plan->tile_cols = plan->period * (periods > per_block ? round_down(periods, per_block) : periods);
}

static bool takes_planes(const qk_plan *plan) {
  const int loop = plan->run_loop + 2;
  const int input = plan->job->planes_input;
  if (!input || loop >= plan->nest->ndim || plan->nest->extent[loop] > INT32_MAX) return false;
  for (int i = 1; i < plan->nest->count; i++)
    if (i != input && loop_stride(plan, loop, i)) return false;
  return plan->joins_rows && !plan->aligns && plan->row_tiles >= plan->threads;
}

static void count_tiles(qk_plan *plan) {
  qk_nest *nest = plan->nest;
  // An aligned tile may start within a period, and so touch one more.
  const ptrdiff_t periods = qk_ceil_div(plan->tile_cols, plan->period) + plan->aligns;
  plan->periods_per_tile = QK_MIN(periods, nest->extent[plan->run_loop]);
  plan->col_tiles = qk_ceil_div(plan->run_length, plan->tile_cols);
  plan->row_tiles = qk_ceil_div(row_count(plan), plan->tile_rows);
  plan->folds = plan->only_patterns && plan->tile_cols % plan->period == 0;
  plan->joins_rows = !plan->staged_count && plan->col_tiles == 1 && (!plan->aligns || rows_line_up(plan));

  const int plane_loop = plan->run_loop + 2;
  plan->planes = 1;
  if (takes_planes(plan)) {
    plan->planes = nest->extent[plane_loop];
    nest->extent[plane_loop] = 1;
  }
  plan->tiles = plan->col_tiles * plan->row_tiles;
  for (int loop = plane_loop; loop < nest->ndim; loop++) plan->tiles *= nest->extent[loop];
}

void qk_cut_into_tiles(qk_plan *plan) {
  const buffers staged = find_buffers(plan);
  fit_first_level(plan, staged);
  plan->transposes = staged.bytes && fit_transposed(plan, staged);
  plan->tile_rows = QK_MIN(plan->tile_rows, row_count(plan));
  reconcile_rows_with_alignment(plan, staged);
  if (staged.bytes && !plan->aligns && plan->tile_cols < plan->run_length) round_to_periods(plan);
  plan->tile_cols = QK_MIN(plan->tile_cols, plan->run_length);
  count_tiles(plan);
}
