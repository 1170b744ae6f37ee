// What is settled once per matmul: the engine, the cuts along K, and the tasks.
#pragma once
#include "qkernels/matmul.h"

// How an array's leading axes are addressed. Usually its rows are evenly spaced, and so are its batches.
typedef struct {
  const qk_array *array;
  int skipped;  // last axes, which are not leading ones
  bool is_even;
  ptrdiff_t row_stride, batch_stride;
} qk_leading;

// Where the tiles of a block of rows read their weights.
typedef struct {
  qk_source source;
  bool widens;   // first, into a buffer
  bool expands;  // then
} qk_route;

typedef struct {
  qk_tile_constants constants;
  const qk_matmul *matmul;
  const qk_format *format;
  const qk_tuning *tuning;
  const qk_codec_kernels *codec;
  const qk_engine *engine;
  const char *reason;
  bool is_small, is_thin;
  bool is_codebook_short;
  bool uses_column_sums;
  bool has_long_sums;  // an exact sum could leave int32
  qk_parameter_use parameter_use;

  // Leading axes along which the weights change make batches; the others make rows.
  ptrdiff_t batches, rows;
  qk_leading x, x_zero_point, x_scales, matrices, result;

  // A span is the chunks that a task lowers at once. If one covers all of K, it is here, and tasks share their records.
  ptrdiff_t span_capacity;
  qk_chunk *chunks;
  ptrdiff_t chunk_count;
  bool is_one_span;

  // A task is some batches of a block of rows by a strip of columns.
  ptrdiff_t task_batches, block_rows, blocks, strip_columns, strips;
  double nanoseconds;
  int threads;
} qk_schedule;

// Returns false if memory ran out; else free `chunks` afterwards.
bool qk_make_schedule(qk_schedule *schedule, const qk_runtime *runtime, const qk_matmul *matmul);
void qk_choose_engine(qk_schedule *schedule, const qk_backend *backend);
qk_route qk_choose_route(const qk_schedule *schedule, ptrdiff_t rows, bool is_whole_sheet, bool in_sixteens);

// Bounds on the length of a chunk, and on the chunks in all of K.
ptrdiff_t qk_longest_chunk(const qk_schedule *schedule);
ptrdiff_t qk_most_chunks(const qk_schedule *schedule);
// Cuts up to `span_capacity` chunks from `start` on, and returns how many.
ptrdiff_t qk_cut_span(const qk_schedule *schedule, ptrdiff_t start, qk_chunk *chunks);

ptrdiff_t qk_uneven_offset(const qk_matmul *matmul, const qk_array *array, int skipped, ptrdiff_t batch, ptrdiff_t row);

QK_INLINE ptrdiff_t qk_offset(const qk_matmul *matmul, const qk_leading *leading, ptrdiff_t batch, ptrdiff_t row) {
  if (leading->is_even) return batch * leading->batch_stride + row * leading->row_stride;
  return qk_uneven_offset(matmul, leading->array, leading->skipped, batch, row);
}

QK_INLINE bool qk_is_batch_axis(const qk_matmul *matmul, int back) {
  return qk_stride(&matmul->weights.matrices, back);
}
