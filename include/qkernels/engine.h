// Matmul engines: one way of multiplying (floats, words, bytes or bfloat16 pairs) on one ISA.
//
// Codes are unsigned, in panels of 16 columns. A panel is a sequence of 64-byte lines with a 32-bit lane per column.
// With 8 bits a lane holds 4 consecutive k (a quad). With 4 bits it holds 8 (an octet), the first quad in the low
// nibbles. K is padded to whole octets.
//
// K is cut into segments, within which all parameters are constant, and runs of segments form chunks. A tile kernel
// sums each segment in registers, in order of k, scales the sum and adds it to the totals. Neither that order nor the
// cuts depend on the tile's shape, which is why a row's result does not depend on the other rows.
#pragma once
#include "qkernels/array.h"

enum { QK_PANEL = 16, QK_OCTET = 8, QK_CHUNK_LANES = 256, QK_CHUNK_SEGMENTS = 32, QK_TILE_ROWS = 8 };

// A line of 16 values per panel and group. A stride is 0 where the parameter does not vary.
typedef struct {
  const char *data;  // NULL for zeros
  ptrdiff_t panel_stride, group_stride, batch_stride;
} qk_weight_part;

typedef struct {
  qk_weight_part codes, scale, zero_point, offset;  // zero points are uint8; offsets float32
  qk_weight_part column_sums;  // int32, of the codes less their zero points; NULL unless they are needed and fit
  ptrdiff_t k, n, group_size;
  int bits;
  int zero_bias;     // is added to each stored zero point
  bool half_scales;  // float16, not float32
  bool near_zeros;   // all zero points lie among the codes
  bool in_memory;    // the codes have probably left the caches
} qk_weights;

typedef struct {
  int32_t octets, group;
} qk_segment;

typedef struct {
  const qk_segment *segments;
  ptrdiff_t start;    // in k
  int count, length;  // of segments; in k, without the padding
} qk_chunk;

// A chunk of one row of activations, in the form that an engine multiplies. Pairs are ordered k0 k2, k1 k3.
typedef struct {
  int32_t lanes[QK_CHUNK_LANES];
  struct {
    float scale;  // the step of the segment's integers
    union {
      float sum;           // its real sum, for offsets
      int32_t zero_point;  // or, in the first segment, the row's, for `column_sums`
    };
    int32_t correction;  // for bytes: the sum of its integers times the lowering's `correction_factor`
  } segment[QK_CHUNK_SEGMENTS];
} qk_record;

typedef struct {
  qk_type type;
  int32_t subtracted;  // from integer activations
  int32_t correction_factor;
  bool needs_sums;
} qk_lowering;

// The weights of a chunk, already unpacked, for when many rows will share them.
typedef struct {
  _Alignas(QK_LINE) char lines[QK_CHUNK_LANES + 1][QK_LINE];  // the spare line staggers panels in the cache
} qk_expanded_panel;

typedef struct {
  const qk_weights *weights;
  const qk_chunk *chunk;
  const qk_record *x;   // one per row
  ptrdiff_t row_tiles;  // how many times the kernel's rows there are
  ptrdiff_t panel, panels;
  qk_expanded_panel *expanded;  // from `panel` on
  char *totals;                 // from `panel` on; float32, or int32 if `exact`
  ptrdiff_t totals_stride;
  const char *column_sums;  // unless NULL, each row ends by subtracting these times its zero point
  bool starts;              // the totals hold nothing yet
  bool exact;               // no scales
  bool dequantized;         // the expanded weights include their scales and offsets
} qk_tile;

typedef void qk_tile_kernel(const qk_tile *tile);
typedef enum { QK_FROM_BYTES, QK_FROM_NIBBLES, QK_FROM_EXPANDED } qk_source;

typedef struct qk_engine {
  const char *name;
  int k_per_lane;
  int longest_segment;       // in k, before a sum could overflow
  int code_offset;           // what the engine subtracts from 8-bit codes
  bool needs_near_zeros;     // to multiply 4-bit codes without expanding them first
  int best_rows;             // of a tile, when there are many
  int most_unexpanded_rows;  // for more, unpacking once pays for storing the weights and loading them again
  float products_per_nanosecond;
  void (*lower)(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *to);
  qk_tile_kernel *expand;      // NULL if unpacking costs too little to share
  qk_tile_kernel *dequantize;  // floats only: expands with any group size
  // By source, rows - 1, and the logarithm of the panels taken at once; NULL where there is none.
  qk_tile_kernel *tiles[3][QK_TILE_ROWS][4];
} qk_engine;
