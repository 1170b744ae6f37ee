// What is settled once per matmul: the engine, the cuts along K, and the tasks.
#pragma once
#include "qkernels/matmul.h"

typedef struct {
  const qk_matmul *matmul;
  const qk_engine *engine;
  const char *reason;
  bool dequantizes;  // groups end inside octets
  bool always_expands;
  // The bytes engine takes int8 activations without a zero point; the columns' sums make up for that.
  bool uses_column_sums;
  bool has_short_segments;  // of bytes: scaling their sums overlaps with the next products only in a small tile
  qk_chunk *chunks;
  ptrdiff_t chunk_count;
  // Leading axes along which the weights change make batches; the others make rows.
  ptrdiff_t batches, rows;
  // A task is a block of rows by a strip of columns.
  ptrdiff_t block_rows, blocks, strip_columns, strips;
  double nanoseconds;
  int threads;
} qk_schedule;

// Returns false if memory ran out; else free `chunks` afterwards.
bool qk_make_schedule(qk_schedule *schedule, const qk_runtime *runtime, const qk_matmul *matmul);

QK_INLINE bool qk_is_batch_axis(const qk_matmul *matmul, int back) { return qk_stride(&matmul->weight_batch, back); }
QK_INLINE bool qk_expands(const qk_schedule *s, ptrdiff_t rows) {
  return s->always_expands || (s->engine->expand && rows > s->engine->most_unexpanded_rows);
}
