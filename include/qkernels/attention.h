// Attention, in blocks of keys, so that the scores are never stored whole.
//
// The queries of all the heads that share a key head are the rows of one problem, ordered by query and then by head.
// Each row keeps the largest score so far, the sum of its weights and its weighted values, and rescales them when a
// block brings a larger score.
#pragma once
#include "qkernels/runtime.h"

// The arrays are in native byte order. All have the axes (..., heads, rows, columns), and broadcast along the first.
typedef struct {
  qk_array q, k, v;
  qk_array mask, k_scale, v_scale;  // absent without data
  qk_array out;                     // float32, with dense rows
  ptrdiff_t heads, key_heads, queries, keys, width, value_width;
  bool is_causal;
  ptrdiff_t window;  // 0 if there is none
  float scale;
  bool may_lower;  // to 16-bit integers
} qk_attention;

// A part of one of those arrays.
typedef struct {
  char *data;
  qk_type type;
  ptrdiff_t head_stride, row_stride, column_stride;
} qk_slab;

// One key head, and the query heads that share it.
typedef struct {
  const qk_attention *job;
  qk_slab q, k, v, mask, k_scale, v_scale, out;
  ptrdiff_t group, rows;
} qk_head;

typedef struct {
  ptrdiff_t start, end;
} qk_interval;

// The keys that a row's position lets it see. Both ends grow with the row.
QK_INLINE qk_interval qk_visible_keys(const qk_head *head, ptrdiff_t row) {
  const qk_attention *job = head->job;
  if (!job->is_causal) return (qk_interval){0, job->keys};
  const ptrdiff_t end = QK_MAX(0, row / head->group + job->keys - job->queries + 1);
  return (qk_interval){job->window ? QK_MAX(0, end - job->window) : 0, end};
}

QK_INLINE char *qk_query_row(const qk_head *head, const qk_slab *slab, ptrdiff_t row) {
  return slab->data + row % head->group * slab->head_stride + row / head->group * slab->row_stride;
}

enum {
  QK_FEW_ROWS = 8,
  QK_KEY_BLOCK = 64,
  QK_TILE_QUERIES = 64,  // a multiple of every kernel's tile
  QK_MOST_QUERIES = 256,
  QK_PADDED_WIDTH = 16,  // rows in buffers are a multiple of this long
};

// What some keys contribute to a few rows.
typedef struct {
  float largest[QK_FEW_ROWS];  // score, in units of ln 2
  float weight[QK_FEW_ROWS];
  float values[];  // [row][padded value width]
} qk_contribution;

// The kernels' scratch memory, for up to `rows` rows.
QK_INLINE ptrdiff_t qk_attention_bytes(const qk_attention *job, ptrdiff_t rows) {
  const ptrdiff_t widths = qk_round_up(job->width, QK_PADDED_WIDTH) + qk_round_up(job->value_width, QK_PADDED_WIDTH);
  const ptrdiff_t per_row = widths + 4;
  const ptrdiff_t per_block = 2 * widths + 4 * QK_TILE_QUERIES;
  return (qk_round_up(rows, QK_TILE_QUERIES) * per_row + QK_KEY_BLOCK * per_block) * sizeof(float);
}

typedef struct qk_attention_kernels {
  // For a head of few rows. Their vectors run along the width, and the keys may be any part of the head's.
  void (*attend_few)(const qk_head *head, qk_interval keys, qk_contribution *to, char *scratch);
  // For some rows of any head, from a multiple of QK_TILE_QUERIES on. Their vectors run across the rows.
  void (*attend_many)(const qk_head *head, qk_interval rows, char *scratch);
  void (*attend_many_in_words)(const qk_head *head, qk_interval rows, char *scratch);  // NULL if it is no faster
} qk_attention_kernels;

typedef struct {
  int threads;  // 0 if memory ran out
  const char *kernel;
} qk_attention_report;

qk_attention_report qk_run_attention(const qk_runtime *runtime, const qk_attention *job);
