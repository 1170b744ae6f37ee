// Multiplies a task's records by its columns: for each few sheets, chunk by chunk, tile by tile.
#include "task.h"

// A run of tiles of the same height.
typedef struct {
  qk_tile_shape shape;
  ptrdiff_t height;
  ptrdiff_t count;
} band;

// How some rows are multiplied by one kind of sheet.
typedef struct {
  qk_route route;
  band bands[QK_TILE_ROWS];  // each is lower than the one before
  int band_count;
  int sheets;  // that the widest tile takes
} tiling;

static void add_band(tiling *tiles, qk_tile_shape shape, ptrdiff_t height, ptrdiff_t count) {
  if (!shape.run || count == 0) return;
  tiles->bands[tiles->band_count++] = (band){shape, height, count};
  tiles->sheets = QK_MAX(tiles->sheets, shape.sheets);
}

static void choose_tiles(tiling *tiles, const qk_schedule *schedule, ptrdiff_t rows, bool is_whole_sheet,
                         bool in_sixteens) {
  const qk_engine *engine = schedule->engine;
  tiles->route = qk_choose_route(schedule, rows, is_whole_sheet, in_sixteens);
  tiles->band_count = 0;
  const bool mostly_gathers = schedule->matmul->weights.is_plain && rows <= QK_TILE_ROWS && !tiles->route.expands;
  tiles->sheets = mostly_gathers ? QK_TILE_SHEETS : 1;
  const qk_tile_shape *by_height = engine->tiles[tiles->route.source];
  for (ptrdiff_t height = QK_MIN(rows, QK_TILE_ROWS); rows > 0; height--) {
    if (!by_height[height].run || height > rows) continue;
    ptrdiff_t count = rows / height;
    // A last tile of one or two rows is slow, so it shares with the one before.
    const bool leaves_too_few = height > 4 && rows % height > 0 && rows % height <= 2;
    if (leaves_too_few) count--;
    add_band(tiles, by_height[height], height, count);
    rows -= height * count;
  }
}

// The most columns that one tile writes, whether it reads its codes in place or prepared. It writes them all, even
// where the matrix ends sooner.
static ptrdiff_t widest_tile(const qk_schedule *schedule, ptrdiff_t rows) {
  tiling in_place, prepared;
  choose_tiles(&in_place, schedule, rows, true, true);
  choose_tiles(&prepared, schedule, rows, false, false);
  return QK_MAX(in_place.sheets, prepared.sheets) * QK_SHEET;
}

ptrdiff_t qk_columns_written(const qk_schedule *schedule, ptrdiff_t rows, ptrdiff_t columns) {
  if (schedule->is_small || schedule->is_thin) return columns;
  return qk_round_up(columns, widest_tile(schedule, rows));
}

static qk_plain plain_sheets(const qk_matmul_task *task, ptrdiff_t column, ptrdiff_t k, int sheets) {
  const qk_weights *weights = &task->matmul->weights;
  return (qk_plain){
      .data = (char *)task->matrix + k * weights->k_stride + column * weights->column_stride,
      .k_stride = weights->k_stride,
      .column_stride = weights->column_stride,
      .columns = QK_MIN(weights->format->n - column, sheets * QK_SHEET),
  };
}

// Makes one sheet's chunk ready for the tiles, as the `index`th of theirs. Returns the codes that they will read.
static const char *prepare_sheet(const qk_matmul_task *task, qk_route route, const qk_chunk *chunk, ptrdiff_t column,
                                 int index) {
  const qk_schedule *schedule = task->schedule;
  const qk_format *format = schedule->format;
  const qk_sheet sheet = qk_sheet_of(format, task->matrix, column);
  qk_parameters *parameters = task->space->parameters + index;
  const bool has_parameters = schedule->parameter_use.needs_scales || schedule->constants.has_zero_points;
  if (has_parameters)
    schedule->codec->decode_parameters(format, sheet, &chunk->stretch, schedule->parameter_use, parameters);

  const char *codes = qk_in_sheet(sheet, chunk->stretch.codes);
  if (route.widens) {
    char *widened = task->space->widened + index * QK_WIDENED_BYTES;
    const bool looks_up = format->has_codebook && schedule->engine->multiplies_integers;
    if (!task->matmul->weights.is_plain)
      schedule->codec->widen(format, sheet, &chunk->stretch, looks_up, schedule->parameter_use.prefetch_bytes, widened);
    codes = widened;
  }
  if (!route.expands) return codes;
  const qk_expansion expansion = {
      .constants = &schedule->constants,
      .format = format,
      .chunk = chunk,
      .parameters = parameters,
      .codes = codes,
      .width = sheet.width,
  };
  schedule->engine->expand(&expansion, &task->space->expanded[index]);
  return task->space->expanded[index].lines[0];
}

static const char *prepare_sheets(const qk_matmul_task *task, qk_route route, const qk_chunk *chunk, ptrdiff_t column,
                                  int sheets) {
  const qk_schedule *schedule = task->schedule;
  if (task->matmul->weights.is_plain) {
    const qk_plain codes = plain_sheets(task, column, chunk->stretch.start, sheets);
    schedule->codec->gather(codes, chunk->stretch.length, schedule->format->zero_bias, task->space->widened);
  }
  const char *first = prepare_sheet(task, route, chunk, column, 0);
  for (int i = 1; i < sheets; i++) prepare_sheet(task, route, chunk, column + i * QK_SHEET, i);
  return first;
}

// Few rows follow their own stream of codes. With many, the tiles of the first band share out the next chunk's.
static void plan_prefetching(qk_tile *tile, const qk_matmul_task *task, const tiling *tiles, ptrdiff_t column) {
  enum { FEWEST_SHARING_TILES = 4 };
  const qk_format *format = task->schedule->format;
  const qk_stretch *stretch = &tile->chunk->stretch;
  const ptrdiff_t sheet_bytes = QK_SHEET * format->column_bytes;
  const bool reads_in_place = !tiles->route.widens && !tiles->route.expands;
  const ptrdiff_t sharing_tiles = tiles->bands[0].count;
  tile->next = tile->codes;
  if (task->matmul->weights.is_plain) return;
  const char *sheet = task->matrix + column * format->column_bytes;
  if (reads_in_place && sharing_tiles < FEWEST_SHARING_TILES) {
    tile->ahead = task->schedule->parameter_use.prefetch_bytes / QK_MIN(tile->sheets, 2);
    tile->turn = sheet + sheet_bytes - tile->ahead;
    tile->ahead_after_turn = tile->ahead + (tile->sheets - 1) * sheet_bytes;
    return;
  }
  const ptrdiff_t octet_bytes = QK_SHEET * format->bits;
  const bool ends_sheet = stretch->start + stretch->length == format->k;
  const ptrdiff_t chunk_end = QK_SHEET * stretch->codes + stretch->length / QK_OCTET * octet_bytes;
  tile->next = sheet + (ends_sheet ? tile->sheets * sheet_bytes : chunk_end);
  const ptrdiff_t with_parameters = octet_bytes + octet_bytes / 4;
  tile->next_step = QK_MIN(qk_ceil_div(with_parameters, sharing_tiles), QK_LINE / 2);
}

static void multiply_chunk(const qk_matmul_task *task, const qk_span *span, ptrdiff_t c, const tiling *tiles,
                           ptrdiff_t column, int sheets) {
  const qk_schedule *schedule = task->schedule;
  qk_tile tile = {
      .constants = &schedule->constants,
      .chunk = &span->chunks[c],
      .x = span->records + c * task->rows,
      .sheets = sheets,
      .sheet_stride = tiles->route.expands  ? (ptrdiff_t)sizeof(qk_expanded_sheet)
                      : tiles->route.widens ? QK_WIDENED_BYTES
                                            : QK_SHEET * schedule->format->column_bytes,
      .parameters = task->space->parameters,
      .totals = task->totals + (column - task->first_column) * sizeof(float),
      .totals_stride = task->totals_stride,
      .starts = c == 0 && span->starts_totals,
      .row_starts = task->space->row_starts,
  };
  const bool subtracts_sums = task->column_sums && span->ends_k && c == span->count - 1 && !schedule->has_long_sums;
  if (subtracts_sums) tile.column_sums = task->column_sums + column;
  tile.codes = prepare_sheets(task, tiles->route, tile.chunk, column, sheets);
  plan_prefetching(&tile, task, tiles, column);
  for (const band *band = tiles->bands; band < tiles->bands + tiles->band_count; band++) {
    tile.row_tiles = band->count;
    band->shape.run(&tile);
    tile.x += band->height * band->count;
    tile.totals += band->height * band->count * tile.totals_stride;
    if (tile.row_starts) tile.row_starts += band->height * band->count * QK_START_BYTES;
    tile.ahead = 0;
    tile.ahead_after_turn = 0;
  }
}

static void multiply_columns(const qk_matmul_task *task, const qk_span *span, const tiling *tiles, ptrdiff_t start,
                             ptrdiff_t end) {
  for (ptrdiff_t column = start; column < end; column += tiles->sheets * QK_SHEET) {
    const int sheets = (int)QK_MIN(tiles->sheets, qk_ceil_div(end - column, QK_SHEET));
    for (ptrdiff_t c = 0; c < span->count; c++) multiply_chunk(task, span, c, tiles, column, sheets);
  }
}

static void read_thin_columns(const qk_matmul_task *task, const qk_chunk *chunk, qk_thin_product *to) {
  const qk_schedule *schedule = task->schedule;
  const qk_weights *weights = &task->matmul->weights;
  if (weights->is_plain && weights->k_stride == 1) {
    for (int column = 0; column < to->n; column++) {
      const char *codes = plain_sheets(task, column, chunk->stretch.start, 1).data;
      schedule->engine->convert_thin(codes, to->length, schedule->format->zero_bias != 0, to->weights[column]);
    }
    return;
  }
  const float *rows =
      (const float *)prepare_sheets(task, qk_choose_route(schedule, task->rows, false, false), chunk, 0, 1);
  for (int column = 0; column < to->n; column++)
    for (int k = 0; k < to->length; k++) to->weights[column][k] = rows[k * QK_SHEET + column];
}

static void multiply_thin(const qk_matmul_task *task, const qk_span *span) {
  qk_thin_product product;
  product.n = (int)task->columns;
  product.rows = task->rows;
  product.totals = task->totals;
  product.totals_stride = task->totals_stride;
  product.exact = task->matmul->exact;
  for (ptrdiff_t c = 0; c < span->count; c++) {
    product.length = (int)span->chunks[c].stretch.length;
    product.x = span->records + c * task->rows;
    product.starts = c == 0 && span->starts_totals;
    read_thin_columns(task, &span->chunks[c], &product);
    task->schedule->engine->multiply_thin(&product);
  }
}

void qk_multiply_span(const qk_matmul_task *task, const qk_span *span) {
  if (task->schedule->is_thin) return multiply_thin(task, span);
  bool in_sixteens = true;
  for (ptrdiff_t c = 0; c < span->count; c++) in_sixteens &= span->chunks[c].in_sixteens;
  const ptrdiff_t end = task->first_column + task->columns;
  tiling tiles;
  choose_tiles(&tiles, task->schedule, task->rows, true, in_sixteens);
  const bool ends_narrow = qk_sheet_of(task->schedule->format, task->matrix, end - 1).width < QK_SHEET;
  if (!ends_narrow) return multiply_columns(task, span, &tiles, task->first_column, end);

  // The sheets that could share a tile with the narrow one go its way.
  const ptrdiff_t tile_columns = widest_tile(task->schedule, task->rows);
  const ptrdiff_t last_tile = task->first_column + (task->columns - 1) / tile_columns * tile_columns;
  multiply_columns(task, span, &tiles, task->first_column, last_tile);
  choose_tiles(&tiles, task->schedule, task->rows, false, in_sixteens);
  multiply_columns(task, span, &tiles, last_tile, end);
}

void qk_multiply_small(const qk_matmul_task *task) {
  const qk_schedule *schedule = task->schedule;
  const qk_matmul *matmul = task->matmul;
  const qk_format *format = schedule->format;
  float *weights = (float *)task->space->expanded->lines;
  if (matmul->weights.is_plain) {
    schedule->engine->convert_small(plain_sheets(task, 0, 0, 1), (int)format->k, format->zero_bias != 0, weights);
  } else {
    prepare_sheet(task, qk_choose_route(schedule, task->rows, format->n > QK_PANEL, false), schedule->chunks, 0, 0);
  }
  const ptrdiff_t rows_at_once = schedule->x.is_even ? task->rows : 1;
  for (ptrdiff_t row = 0; row < task->rows; row += rows_at_once) {
    schedule->engine->multiply_small(&(qk_small_product){
        .weights = weights,
        .k = (int)format->k,
        .n = (int)format->n,
        .type = matmul->x.type,
        .zero_point = x_zero_point(task, 0),
        .x = address_of_row(task, &schedule->x, row),
        .x_stride = schedule->x.row_stride,
        .rows = rows_at_once,
        .totals = task->totals + row * task->totals_stride,
        .totals_stride = task->totals_stride,
        .exact = matmul->exact,
    });
  }
}
