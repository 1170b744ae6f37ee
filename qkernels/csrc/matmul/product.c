// Multiplies a task's records by its columns: for each block of panels, chunk by chunk, tile by tile.
#include "task.h"

// A run of tiles of the same height.
typedef struct {
  qk_tile_kernel *const *kernels;  // by the logarithm of their panels
  int widest;                      // of those logarithms
  ptrdiff_t height;
  ptrdiff_t count;
} band;

// Many rows go in tiles of the best height. The others go in tiles whose heights differ by at most a row.
typedef struct {
  band best, taller, shorter;
} bands;

static qk_source packed_source(const qk_schedule *schedule) {
  return schedule->matmul->weights.bits == 4 ? QK_FROM_NIBBLES : QK_FROM_BYTES;
}

static band make_band(const qk_schedule *schedule, bool expands, ptrdiff_t height, ptrdiff_t count) {
  if (count == 0) return (band){0};
  const qk_engine *engine = schedule->engine;
  const bool reads_expanded = expands && engine->tiles[QK_FROM_EXPANDED][height - 1][0];
  const bool must_stay_small = schedule->has_short_segments && height > 4;
  return (band){
      .kernels = engine->tiles[reads_expanded ? QK_FROM_EXPANDED : packed_source(schedule)][height - 1],
      .widest = must_stay_small ? 1 : 3,
      .height = height,
      .count = count,
  };
}

static bands cut_into_bands(const qk_schedule *schedule, ptrdiff_t rows) {
  const qk_engine *engine = schedule->engine;
  const bool expands = qk_expands(schedule, rows);
  const bool has_many_rows = expands || (!engine->expand && rows > 2 * QK_TILE_ROWS);
  const ptrdiff_t best_tiles = has_many_rows ? rows / engine->best_rows : 0;
  bands cut = {.best = make_band(schedule, expands, engine->best_rows, best_tiles)};
  rows -= best_tiles * engine->best_rows;
  if (rows == 0) return cut;

  int tallest = QK_TILE_ROWS;
  while (!engine->tiles[packed_source(schedule)][tallest - 1][0]) tallest--;
  const ptrdiff_t tiles = qk_ceil_div(rows, tallest);
  const ptrdiff_t taller_tiles = rows % tiles;  // these get one row more than the rest
  cut.taller = make_band(schedule, expands, rows / tiles + 1, taller_tiles);
  cut.shorter = make_band(schedule, expands, rows / tiles, tiles - taller_tiles);
  return cut;
}

// Covers the block's panels with the widest kernels that there are, and moves the block on to the next band's rows.
static void run_band(const band *band, qk_tile *block) {
  if (band->count == 0) return;
  qk_tile tile = *block;
  tile.row_tiles = band->count;
  ptrdiff_t panels_left = block->panels;
  for (int logarithm = band->widest; panels_left > 0; logarithm--) {
    tile.panels = panels_left >> logarithm << logarithm;
    if (!band->kernels[logarithm] || tile.panels == 0) continue;
    band->kernels[logarithm](&tile);
    panels_left -= tile.panels;
    tile.panel += tile.panels;
    tile.expanded += tile.panels;
    tile.totals += tile.panels * QK_LINE;
    if (tile.column_sums) tile.column_sums += tile.panels * QK_LINE;
  }
  const ptrdiff_t rows = band->height * band->count;
  block->x += rows;
  block->totals += rows * block->totals_stride;
}

static ptrdiff_t block_panels(const qk_schedule *schedule, ptrdiff_t rows) {
  const int k_per_lane = schedule->engine->k_per_lane;
  if (qk_expands(schedule, rows)) {
    // Floats need so few sums in flight that their block can fit the first-level cache.
    const bool has_tall_float_tiles = k_per_lane == 1 && rows > 4;
    return has_tall_float_tiles ? QK_BLOCK_PANELS / 2 : QK_BLOCK_PANELS;
  }
  // One row needs more sums in flight, unless it multiplies bytes, which wait for memory instead.
  const bool waits_for_sums = rows == 1 && k_per_lane < 4;
  return waits_for_sums ? 2 * QK_BLOCK_PANELS : QK_BLOCK_PANELS;
}

// Sets the totals to the product over some of the chunks.
static void multiply_chunks(const qk_matmul_task *task, ptrdiff_t first_chunk, ptrdiff_t end_chunk) {
  const qk_schedule *schedule = task->schedule;
  const ptrdiff_t panels = qk_ceil_div(task->columns, QK_PANEL);
  const ptrdiff_t width = block_panels(schedule, task->rows);
  const bands cut = cut_into_bands(schedule, task->rows);
  qk_tile_kernel *expand = schedule->dequantizes ? schedule->engine->dequantize : schedule->engine->expand;
  const bool subtracts_sums = schedule->uses_column_sums && !has_long_sums(task->matmul);
  for (ptrdiff_t done = 0; done < panels; done += width) {
    for (ptrdiff_t c = first_chunk; c < end_chunk; c++) {
      qk_tile block = {
          .weights = &task->weights,
          .chunk = &schedule->chunks[c],
          .x = task->space->records + c * task->rows,
          .panel = task->first_column / QK_PANEL + done,
          .panels = QK_MIN(width, panels - done),
          .expanded = task->space->expanded,
          .totals = task->totals + done * QK_LINE,
          .totals_stride = task->totals_stride,
          .starts = c == first_chunk,
          .exact = task->matmul->exact,
          .dequantized = schedule->dequantizes,
      };
      if (subtracts_sums && c == end_chunk - 1)
        block.column_sums = task->weights.column_sums.data + block.panel * QK_LINE;
      if (qk_expands(schedule, task->rows)) expand(&block);
      run_band(&cut.best, &block);
      run_band(&cut.taller, &block);
      run_band(&cut.shorter, &block);
    }
  }
}

// Gives the chain the sums of a row, with their bias, as the int32 or float32 that its slot asks for.
static void finish_long_row(const qk_matmul_task *task, ptrdiff_t row) {
  const qk_matmul *matmul = task->matmul;
  const char *bias = address_of_row(task, &matmul->long_bias, row);
  qk_constant *totals = (qk_constant *)(task->totals + row * task->totals_stride);
  for (ptrdiff_t i = 0; i < task->columns; i++) {
    const ptrdiff_t column = task->first_column + i;
    int64_t sum =
        task->space->long_totals[row * task->columns + i] + int32_at(bias + column * matmul->long_bias_stride);
    if (task->schedule->uses_column_sums) {
      const int64_t zero_point = task->space->records[row].segment[0].zero_point;
      sum -= zero_point * int32_at(task->weights.column_sums.data + column * sizeof(int32_t));
    }
    if (matmul->chain->operands[QK_PRODUCT_SLOT].type == QK_F32) {
      totals[i].real = (float)sum;
    } else {
      totals[i].integer = (int32_t)QK_MAX(INT32_MIN, QK_MIN(sum, INT32_MAX));
    }
  }
}

// Sums parts of K that are short enough for int32, and adds those up in 64 bits.
static void multiply_in_64_bits(const qk_matmul_task *task) {
  const qk_schedule *schedule = task->schedule;
  const ptrdiff_t chunks_at_once = QK_SHORT_K / (schedule->engine->k_per_lane * QK_CHUNK_LANES);
  int64_t *long_totals = task->space->long_totals;
  memset(long_totals, 0, task->rows * task->columns * sizeof *long_totals);
  for (ptrdiff_t c = 0; c < schedule->chunk_count; c += chunks_at_once) {
    multiply_chunks(task, c, QK_MIN(c + chunks_at_once, schedule->chunk_count));
    for (ptrdiff_t row = 0; row < task->rows; row++) {
      const int32_t *part = (const int32_t *)(task->totals + row * task->totals_stride);
      for (ptrdiff_t i = 0; i < task->columns; i++) long_totals[row * task->columns + i] += part[i];
    }
  }
  for (ptrdiff_t row = 0; row < task->rows; row++) finish_long_row(task, row);
}

void qk_multiply(const qk_matmul_task *task) {
  if (has_long_sums(task->matmul)) return multiply_in_64_bits(task);
  if (task->schedule->chunk_count > 0) return multiply_chunks(task, 0, task->schedule->chunk_count);
  for (ptrdiff_t row = 0; row < task->rows; row++)
    memset(task->totals + row * task->totals_stride, 0, task->columns * sizeof(float));
}
