// Runs a matmul's tasks: lower a block of rows, multiply it by a strip of columns, and pass the totals to the chain.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "schedule.h"

enum { PRODUCT = 1 };  // its slot in the chain
enum { BLOCK_PANELS = 4 };
enum { MOST_BANDS = 3 };  // one of the best tiles, and two of even ones whose heights differ by a row

typedef struct {
  _Alignas(QK_LINE) ptrdiff_t lowered;  // which block the records hold, counting from 1
  qk_nest nest;
  qk_record *records;  // [chunk][row]
  qk_expanded_panel *expanded;
  char *totals;
  int64_t *long_totals;
} workspace;

typedef struct {
  qk_schedule schedule;
  qk_runtime alone;     // for the chain, within a task
  int row_axis;         // the innermost, in places before the last leading axis; -1 if there is none
  ptrdiff_t even_rows;  // this many consecutive rows are evenly spaced in all of the chain's operands
  ptrdiff_t totals_stride;
  workspace *workspaces;
  atomic_bool out_of_memory, outgrew_a_table;
} run;

typedef struct {
  run *run;
  const qk_schedule *schedule;
  const qk_matmul *matmul;
  workspace *space;
  qk_weights weights;  // of this batch
  ptrdiff_t batch, first_row, rows, first_column, columns;
  char *totals;
  ptrdiff_t totals_stride;
} task;

// The offset of a row of the task in an array whose last `skipped` axes are not leading ones.
static ptrdiff_t row_offset(const task *t, const qk_array *array, ptrdiff_t row, int skipped) {
  const qk_matmul *m = t->matmul;
  ptrdiff_t offset = 0, left[2] = {t->first_row + row, t->batch};
  for (int back = 0; back < m->ndim && array->ndim; back++) {
    ptrdiff_t *index = &left[qk_is_batch_axis(m, back)];
    const ptrdiff_t extent = m->shape[m->ndim - 1 - back];
    offset += *index % extent * qk_stride(array, back + skipped);
    *index /= extent;
  }
  return offset;
}

static const char *row_of(const task *t, const qk_array *array, ptrdiff_t row) {
  return array->data + row_offset(t, array, row, 0);
}

static int32_t int32_at(const char *address) {
  int32_t value;
  memcpy(&value, address, sizeof value);
  return value;
}

static int32_t x_zero_point(const task *t, ptrdiff_t row) {
  return t->matmul->has_x_zero_point ? int32_at(row_of(t, &t->matmul->x_zero_point, row)) : 0;
}

static void lower_rows(const task *t) {
  const qk_schedule *s = t->schedule;
  const qk_weights *w = &t->weights;
  qk_lowering how = {t->matmul->x.type, 0, w->zero_point.data ? -1 : -w->zero_bias, w->offset.data};
  const char *next = row_of(t, &t->matmul->x, 0);
  for (ptrdiff_t row = 0; row < t->rows; row++) {
    const char *x = next;
    if (row + 1 < t->rows) next = row_of(t, &t->matmul->x, row + 1);
    const int32_t zero_point = x_zero_point(t, row);
    how.subtracted = !s->uses_column_sums ? zero_point : how.type == QK_U8 ? 128 : 0;
    for (ptrdiff_t c = 0; c < s->chunk_count; c++) {
      qk_record *record = t->space->records + c * t->rows + row;
      const ptrdiff_t offset = s->chunks[c].start * qk_size(how.type);
      if (next != x) qk_prefetch_all(next + offset, s->chunks[c].length * qk_size(how.type));
      s->engine->lower(&how, &s->chunks[c], x + offset, record);
      if (s->uses_column_sums) record->segment[0].zero_point = zero_point - how.subtracted;
    }
  }
}

// A run of rows that takes the same kernels. `by_width` is indexed by the logarithm of their panels.
typedef struct {
  qk_tile_kernel *const *by_width;
  ptrdiff_t rows, count;
  int widest;
} band;

// Many rows go in the best tiles, and few in as even ones as possible. Returns the number of bands, or -1 if they do
// not fit their table.
static int cut_into_bands(const qk_schedule *s, ptrdiff_t rows, band *bands) {
  const qk_engine *engine = s->engine;
  const qk_source packed = s->matmul->weights.bits == 4 ? QK_FROM_NIBBLES : QK_FROM_BYTES;
  const bool expands = qk_expands(s, rows), many = expands || (!engine->expand && rows > 2 * QK_TILE_ROWS);
  int most = QK_TILE_ROWS, count = 0;
  while (!engine->tiles[packed][most - 1][0]) most--;
  for (; rows; count++) {
    if (count == MOST_BANDS) return -1;
    const ptrdiff_t tiles = qk_ceil_div(rows, most);
    band *b = &bands[count];
    if (many && rows >= engine->best_rows)
      b->rows = engine->best_rows, b->count = rows / b->rows;
    else
      b->rows = qk_ceil_div(rows, tiles), b->count = rows % tiles ? rows % tiles : tiles;
    b->by_width = engine->tiles[expands && engine->tiles[QK_FROM_EXPANDED][b->rows - 1][0] ? QK_FROM_EXPANDED : packed]
                               [b->rows - 1];
    b->widest = s->has_short_segments && b->rows > 4 ? 1 : 3;
    rows -= b->rows * b->count;
  }
  return count;
}

// Covers the block's panels with the widest kernels that there are, and moves on to the next band's rows.
static void run_band(const band *b, qk_tile *tile, const qk_tile *block, char *totals) {
  tile->row_tiles = b->count;
  for (ptrdiff_t done = 0, log = b->widest; done < block->panels; log--) {
    if (!b->by_width[log] || !(tile->panels = (block->panels - done) >> log << log)) continue;
    tile->panel = block->panel + done;
    tile->expanded = block->expanded + done;
    tile->totals = totals + done * QK_LINE;
    tile->column_sums = block->column_sums ? block->column_sums + done * QK_LINE : NULL;
    b->by_width[log](tile);
    done += tile->panels;
  }
  tile->x += b->rows * b->count;
}

static ptrdiff_t block_panels(const qk_schedule *s, ptrdiff_t rows) {
  // One row needs more sums in flight, unless it multiplies bytes, which wait for memory instead.
  if (!qk_expands(s, rows)) return rows == 1 && s->engine->k_per_lane < 4 ? 2 * BLOCK_PANELS : BLOCK_PANELS;
  // Floats need few enough sums in flight for a block that fits the first-level cache.
  return s->engine->k_per_lane == 1 && rows > 4 ? BLOCK_PANELS / 2 : BLOCK_PANELS;
}

static bool is_long(const qk_matmul *m) { return m->exact && m->weights.k > QK_SHORT_K; }

// Sets the totals to the product over some of the chunks.
static void multiply(const task *t, ptrdiff_t first_chunk, ptrdiff_t end_chunk) {
  const qk_schedule *s = t->schedule;
  const ptrdiff_t rows = t->rows, panels = qk_ceil_div(t->columns, QK_PANEL);
  const ptrdiff_t width = block_panels(s, rows);
  band bands[MOST_BANDS];
  const int band_count = cut_into_bands(s, rows, bands);
  if (band_count < 0) t->run->outgrew_a_table = true;
  qk_tile block = {.weights = &t->weights,
                   .expanded = t->space->expanded,
                   .totals_stride = t->totals_stride,
                   .exact = t->matmul->exact,
                   .dequantized = s->dequantizes};
  qk_tile tile = block;
  for (ptrdiff_t done = 0; done < panels; done += width) {
    block.panel = t->first_column / QK_PANEL + done;
    block.panels = QK_MIN(width, panels - done);
    for (ptrdiff_t c = first_chunk; c < end_chunk; c++) {
      tile.chunk = block.chunk = &s->chunks[c];
      tile.x = block.x = t->space->records + c * rows;
      tile.starts = c == first_chunk;
      if (qk_expands(s, rows)) (s->dequantizes ? s->engine->dequantize : s->engine->expand)(&block);
      const bool subtracts = s->uses_column_sums && c == end_chunk - 1 && !is_long(t->matmul);
      block.column_sums = subtracts ? t->weights.column_sums.data + block.panel * QK_LINE : NULL;
      for (int b = 0; b < band_count; b++)
        run_band(&bands[b], &tile, &block, t->totals + (tile.x - block.x) * t->totals_stride + done * QK_LINE);
    }
  }
  for (ptrdiff_t row = 0; !s->chunk_count && row < t->rows; row++)
    memset(t->totals + row * t->totals_stride, 0, 4 * t->columns);
}

static void multiply_in_64_bits(const task *t) {
  const qk_matmul *m = t->matmul;
  const ptrdiff_t at_once = QK_SHORT_K / (t->schedule->engine->k_per_lane * QK_CHUNK_LANES);
  memset(t->space->long_totals, 0, t->rows * t->columns * sizeof(int64_t));
  for (ptrdiff_t c = 0; c < t->schedule->chunk_count; c += at_once) {
    multiply(t, c, QK_MIN(c + at_once, t->schedule->chunk_count));
    for (ptrdiff_t row = 0; row < t->rows; row++)
      for (ptrdiff_t column = 0; column < t->columns; column++)
        t->space->long_totals[row * t->columns + column] += int32_at(t->totals + row * t->totals_stride + 4 * column);
  }
  for (ptrdiff_t row = 0; row < t->rows; row++) {
    const char *bias = row_of(t, &m->long_bias, row) + t->first_column * m->long_bias_stride;
    qk_constant *totals = (qk_constant *)(t->totals + row * t->totals_stride);
    for (ptrdiff_t column = 0; column < t->columns; column++) {
      int64_t sum = t->space->long_totals[row * t->columns + column] + int32_at(bias + column * m->long_bias_stride);
      if (t->schedule->uses_column_sums)
        sum -= (int64_t)t->space->records[row].segment[0].zero_point *
               int32_at(t->weights.column_sums.data + 4 * (t->first_column + column));
      if (m->chain->operands[PRODUCT].type == QK_F32)
        totals[column].real = (float)sum;
      else
        totals[column].integer = (int32_t)QK_MAX(INT32_MIN, QK_MIN(sum, INT32_MAX));
    }
  }
}

// Narrows the chain's loops to the task's columns and to evenly spaced rows. Loops that the product lacks stay whole.
static bool run_chain(const task *t, ptrdiff_t row, ptrdiff_t rows) {
  const qk_matmul *m = t->matmul;
  qk_nest *nest = &t->space->nest;
  qk_nest_fill(nest, m->chain);
  for (int i = 0; i < nest->count; i++)
    nest->base[i] += i == PRODUCT ? 0 : row_offset(t, &m->chain->operands[i], row, m->has_columns);
  nest->base[PRODUCT] = t->totals + row * t->totals_stride;
  for (int back = 0; back < m->ndim; back++)
    if (m->shape[m->ndim - 1 - back] > 1) nest->extent[back + m->has_columns] = 1;
  if (t->run->row_axis >= 0) {
    nest->extent[t->run->row_axis + m->has_columns] = rows;
    qk_nest_strides(nest, t->run->row_axis + m->has_columns)[PRODUCT] = t->totals_stride;
  }
  if (m->weights.n > 1) {
    for (int i = 0; i < nest->count; i++) nest->base[i] += t->first_column * nest->strides[i];
    nest->extent[0] = t->columns;
    nest->strides[PRODUCT] = 4;
  }
  return qk_run_nest(&t->run->alone, m->chain, nest);
}

// Where the chain would only copy the totals, and whole panels fit, they are summed in the result itself.
static bool sum_in_result(task *t) {
  const qk_matmul *m = t->matmul;
  const qk_array *result = &m->chain->operands[0];
  if (!m->only_copies || t->columns % QK_PANEL || qk_stride(result, 0) != 4 || result->swapped) return false;
  if (is_long(m) || t->first_row % t->run->even_rows + t->rows > t->run->even_rows) return false;
  t->totals = result->data + row_offset(t, result, 0, 1) + 4 * t->first_column;
  t->totals_stride = qk_stride(result, t->run->row_axis + 1);
  return true;
}

static void choose_batch(task *t) {
  qk_weights *w = &t->weights;
  *w = t->matmul->weights;
  const ptrdiff_t index = row_offset(t, &t->matmul->weight_batch, 0, 0);
  qk_weight_part *parts[] = {&w->codes, &w->scale, &w->zero_point, &w->offset, &w->column_sums};
  for (int i = 0; i < 5; i++)
    if (parts[i]->data) parts[i]->data += index * parts[i]->batch_stride;
  if (w->bits == 8) w->zero_bias -= t->schedule->engine->code_offset;
}

static void run_task(void *context, ptrdiff_t index, int worker) {
  run *r = context;
  const qk_schedule *s = &r->schedule;
  const ptrdiff_t block = index / s->strips;
  task t = {.run = r, .schedule = s, .matmul = s->matmul, .space = &r->workspaces[worker], .batch = block / s->blocks};
  t.first_row = block % s->blocks * s->block_rows;
  t.rows = QK_MIN(s->block_rows, s->rows - t.first_row);
  t.first_column = index % s->strips * s->strip_columns;
  t.columns = QK_MIN(s->strip_columns, s->matmul->weights.n - t.first_column);
  t.totals = t.space->totals;
  t.totals_stride = r->totals_stride;
  choose_batch(&t);
  if (t.space->lowered != block + 1) lower_rows(&t);
  t.space->lowered = block + 1;
  const bool finished = sum_in_result(&t);
  is_long(s->matmul) ? multiply_in_64_bits(&t) : multiply(&t, 0, s->chunk_count);
  for (ptrdiff_t row = 0, rows; !finished && row < t.rows; row += rows) {
    rows = QK_MIN(t.rows - row, r->even_rows - (t.first_row + row) % r->even_rows);
    if (!run_chain(&t, row, rows)) r->out_of_memory = true;
  }
}

static void find_even_rows(run *r, const qk_matmul *m) {
  r->row_axis = -1;
  r->even_rows = 1;
  for (int back = 0; back < m->ndim; back++) {
    const ptrdiff_t extent = m->shape[m->ndim - 1 - back];
    if (extent == 1 || qk_is_batch_axis(m, back)) continue;
    if (r->row_axis < 0) r->row_axis = back;
    for (int i = 0; i < m->chain->count; i++) {
      const qk_array *operand = &m->chain->operands[i];
      if (qk_stride(operand, back + m->has_columns) != r->even_rows * qk_stride(operand, r->row_axis + m->has_columns))
        return;
    }
    r->even_rows *= extent;
  }
}

// Returns the allocation to free, or NULL if there is no memory.
static void *allocate_workspaces(run *r) {
  const qk_schedule *s = &r->schedule;
  const ptrdiff_t rows = s->block_rows;
  r->totals_stride = 4 * s->strip_columns + QK_LINE;  // not a power of two, so that rows spread over the cache
  const ptrdiff_t records = s->chunk_count * rows * (ptrdiff_t)sizeof(qk_record), totals = rows * r->totals_stride;
  const ptrdiff_t expanded = qk_expands(s, rows) ? BLOCK_PANELS * sizeof(qk_expanded_panel) : 0;
  const ptrdiff_t nest = qk_round_up(qk_nest_bytes(s->matmul->chain), QK_LINE);
  const ptrdiff_t each = nest + records + expanded + totals * (is_long(s->matmul) ? 3 : 1);
  char *memory = malloc(QK_LINE + s->threads * (sizeof(workspace) + each));
  if (!memory) return NULL;
  r->workspaces = (workspace *)qk_align(memory);
  for (int i = 0; i < s->threads; i++) {
    char *at = (char *)(r->workspaces + s->threads) + i * each;
    workspace *space = &r->workspaces[i];
    space->lowered = 0;
    qk_nest_place(&space->nest, s->matmul->chain, at);
    space->records = (qk_record *)(at += nest);
    space->expanded = (qk_expanded_panel *)(at += records);
    space->totals = at += expanded;
    space->long_totals = (int64_t *)(at + totals);
  }
  return memory;
}

qk_matmul_report qk_run_matmul(const qk_runtime *runtime, const qk_matmul *matmul) {
  run r = {.alone = *runtime};
  r.alone.threads = 1;
  const qk_schedule *s = &r.schedule;
  if (!qk_make_schedule(&r.schedule, runtime, matmul)) return (qk_matmul_report){0};
  qk_matmul_report report = {1, s->engine->name, qk_expands(s, s->block_rows) ? "expanded" : "packed", s->reason};
  if (s->strips) {
    find_even_rows(&r, matmul);
    void *memory = allocate_workspaces(&r);
    if (memory)
      report.threads = runtime->parallel(run_task, &r, s->batches * s->blocks * s->strips, s->threads, s->nanoseconds);
    if (!memory || r.out_of_memory) report.threads = 0;
    report.outgrew_a_table = r.outgrew_a_table;
    free(memory);
  }
  free(s->chunks);
  return report;
}
