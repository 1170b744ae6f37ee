// Matmul engines: one way of multiplying (floats, words, bytes or bfloat16 pairs) on one instruction set.
//
// K is cut into chunks that fit the first-level cache, and a chunk into segments, within which all parameters are
// constant. The segments that share a scale of the activations make a run. A tile kernel sums each segment in
// registers, in order of k, scales the sum, and adds each run to the totals. Neither that order nor the cuts depend on
// the tile's shape or on where it reads its weights, which is why a row's result does not depend on the other rows.
#pragma once
#include "qkernels/weights.h"

enum { QK_CHUNK_LANES = 256, QK_CHUNK_SEGMENTS = 32, QK_TILE_ROWS = 8, QK_TILE_SHEETS = 4 };
enum { QK_START_BYTES = QK_TILE_SHEETS * QK_SHEET_LINE };  // the widest tile's row of totals

typedef struct {
  _Alignas(4) uint8_t octets;
  uint8_t group;  // among those of the chunk
  bool ends_run;
} qk_segment;

typedef struct {
  qk_stretch stretch;
  int length;  // with the padding
  int count;
  bool in_sixteens;    // each segment is a multiple of 16 long
  bool has_long_runs;  // of several segments
  qk_segment segments[QK_CHUNK_SEGMENTS];
} qk_chunk;

// A chunk of one row of activations, in the form that an engine multiplies, followed by zeros up to a whole segment.
// Pairs are ordered k0 k2, k1 k3.
typedef struct {
  int32_t lanes[QK_CHUNK_LANES];
  // By segment.
  float scale[QK_CHUNK_SEGMENTS];  // of its integers
  union {
    float sum[QK_CHUNK_SEGMENTS];  // of its values before that scale, for offsets
    int32_t zero_point;            // or the row's, for the columns' sums
  };
  int32_t correction[QK_CHUNK_SEGMENTS];  // with which its sums start
} qk_record;

typedef struct {
  qk_type type;
  int32_t subtracted;  // from integer activations
  int32_t correction_factor;
  bool needs_sums;
  // Unless NULL, the row's float32 scales: one for each `group_size` integers.
  const char *scales;
  ptrdiff_t scale_stride, group_size;
  // Unless NULL, floats are multiplied by their gains, and their products with the means are added to `mean_product`.
  const float *gains, *means;
  float *mean_product;
} qk_lowering;

// What a tile kernel reads.
typedef enum {
  QK_FROM_2_BITS,
  QK_FROM_3_BITS,
  QK_FROM_4_BITS,
  QK_FROM_5_BITS,
  QK_FROM_6_BITS,
  QK_FROM_8_BITS,          // which widened codes are too
  QK_FROM_CODEBOOK,        // by 4-bit indices
  QK_FROM_SHORT_CODEBOOK,  // likewise, if bfloat16 holds its entries
  QK_FROM_FLOAT16,
  QK_FROM_BFLOAT16,
  QK_FROM_E4M3,
  QK_FROM_E5M2,
  QK_FROM_EXPANDED,
  QK_SOURCES,
} qk_source;

// Engines read an 8-bit float by moving its bits into a float16. For E4M3 that gives a value this many times too small,
// which the scales make up for.
enum { QK_E4M3_UNIT = 256 };

// The weights of a chunk as the lanes that an engine multiplies, for when many rows will share them.
typedef struct {
  _Alignas(QK_LINE) char lines[QK_CHUNK_LANES + 1][QK_SHEET_LINE];  // the spare line staggers sheets in the cache
} qk_expanded_sheet;

// What is the same for all tiles of a product.
typedef struct {
  _Alignas(QK_LINE) float codebook[QK_CODEBOOK];
  uint8_t byte_codebook[QK_CODEBOOK];
  int32_t flipped_bits;  // of each quad of 8-bit codes, for an engine that needs them signed
  int zero_bias;
  bool has_zero_points;  // that differ from `zero_bias`
  bool has_offsets;
  bool exact;        // the totals are int32, and there are no scales
  bool dequantized;  // the expanded weights include their scales and offsets
} qk_tile_constants;

// Some rows by some sheets, over one chunk.
typedef struct {
  const qk_tile_constants *constants;
  const qk_chunk *chunk;
  const qk_record *x;   // one per row
  ptrdiff_t row_tiles;  // how many times the kernel's rows there are
  int sheets;
  const char *codes;
  ptrdiff_t sheet_stride;
  const qk_parameters *parameters;  // one per sheet
  // A kernel that takes several sheets at once writes totals for all of them, even if there are fewer.
  char *totals;
  ptrdiff_t totals_stride;
  bool starts;                 // the totals hold nothing yet
  const char *row_starts;      // unless NULL, they then start from these QK_START_BYTES for each row, and not from 0
  const int32_t *column_sums;  // unless NULL, each row ends by subtracting these times its zero point
  // Few rows prefetch the codes as they go: `ahead` bytes, or `ahead_after_turn` once they have come to `turn`.
  ptrdiff_t ahead, ahead_after_turn;
  const char *turn;
  // Many rows share out the fetching of what the next tile will need.
  const char *next;
  ptrdiff_t next_step;
} qk_tile;

typedef void qk_tile_kernel(const qk_tile *tile);

typedef struct {
  qk_tile_kernel *run;  // NULL if there is none
  int sheets;           // that it takes at once
} qk_tile_shape;

// One sheet's chunk, to be expanded. The codes are widened, or else floats in a sheet of `width` columns.
typedef struct {
  const qk_tile_constants *constants;
  const qk_format *format;
  const qk_chunk *chunk;
  const qk_parameters *parameters;
  const char *codes;
  int width;
} qk_expansion;

// A few rows by a small matrix, whose weights are float32 rows of QK_SHEET values.
typedef struct {
  const float *weights;
  int k, n;
  qk_type type;  // of x
  int32_t zero_point;
  const char *x;
  ptrdiff_t x_stride;
  ptrdiff_t rows;
  char *totals;  // only `n` of each row are written
  ptrdiff_t totals_stride;
  bool exact;
} qk_small_product;

enum { QK_SMALL_K = 32, QK_THIN_N = 4 };

// A chunk of some rows by a few columns, which are float32 and dense along K.
typedef struct {
  _Alignas(QK_LINE) float weights[QK_THIN_N][QK_CHUNK_LANES];
  int length, n;
  const qk_record *x;
  ptrdiff_t rows;
  char *totals;
  ptrdiff_t totals_stride;
  bool starts, exact;
} qk_thin_product;

typedef struct qk_engine {
  const char *name;
  int k_per_lane;
  bool multiplies_integers;
  int longest_segment;         // in k, before a sum could overflow
  int longest_narrow_segment;  // likewise for codes of up to 4 bits
  int highest_byte;            // that it can multiply
  bool needs_signed_bytes;
  bool needs_near_zeros;     // to read 4-bit codes
  bool prefers_codebooks;    // to subtracting a constant zero point from 4-bit codes
  int most_unexpanded_rows;  // for more, unpacking once pays for storing the weights and loading them again
  float products_per_nanosecond;
  void (*lower)(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *to);
  void (*expand)(const qk_expansion *from, qk_expanded_sheet *to);  // NULL for bytes, which widening expands
  qk_tile_shape tiles[QK_SOURCES][QK_TILE_ROWS + 1];                // by height
  // Floats only.
  void (*convert_small)(qk_plain codes, int k, bool is_signed, float *weights);
  void (*multiply_small)(const qk_small_product *product);
  void (*convert_thin)(const char *codes, int length, bool is_signed, float *weights);
  void (*multiply_thin)(const qk_thin_product *product);
} qk_engine;
