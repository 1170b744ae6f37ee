// Reductions, softmax, norms and rotations: work that needs whole rows, between two elementwise jobs.
//
//     x -> load job -> a tile of 32-bit lanes -> row kernels -> a tile -> store job -> result
//
// A job that would only copy is skipped wherever the kernels can reach the array itself.
#pragma once
#include "qkernels/program.h"

typedef enum {
  QK_SUM,
  QK_MEAN,
  QK_MINIMUM,
  QK_MAXIMUM,
  QK_ABSMAX,
  QK_SOFTMAX,
  QK_RMS_NORM,
  QK_LAYER_NORM,
  QK_ROPE
} qk_row_op;

QK_INLINE bool qk_is_reduction(qk_row_op op) { return op <= QK_ABSMAX; }

enum { QK_SHORTEST_ALONG = 16 };  // Shorter rows are transposed, so that they fill vectors.

enum { QK_SHORT_REDUCTION = 32 };  // So many values can be added up in a lane.

// Rows of adjacent lanes.
typedef struct {
  char *const *rows;
  ptrdiff_t count, length;
} qk_block;

// What a reduction has found so far.
typedef union {
  double real;
  int64_t integer;
} qk_total;

// Each row becomes (x - centre) * factor * gain + bias. All but the factors may be NULL.
typedef struct {
  const float *centres, *factors;  // by row
  const float *gain, *bias;        // by column
} qk_normalization;

typedef struct {
  char *const *cos, *const *sin;  // by row
  ptrdiff_t pairs;
  bool interleaved;
} qk_rotation;

// Those that take totals fold the block into them; for QK_SOFTMAX, that is a maximum that may miss a NaN.
// Those that write may do so in place.
typedef struct qk_row_kernels {
  void (*reduce_along)(qk_row_op op, bool is_float, qk_block x, qk_total *by_row);
  void (*reduce_across)(qk_row_op op, bool is_float, qk_block x, qk_total *by_column);
  // A whole reduction across up to QK_SHORT_REDUCTION rows, into 32-bit lanes.
  void (*reduce_few_rows)(qk_row_op op, bool is_float, qk_block x, char *to);
  void (*sum_moments)(qk_block x, qk_total *sums, qk_total *squares);  // by row, in one sweep
  void (*sum_squares)(qk_block x, const float *centres, qk_total *by_row);
  void (*sum_exponentials)(qk_block x, const float *centres, char *const *to, qk_total *by_row);
  void (*normalize)(qk_block x, const qk_normalization *how, char *const *to);
  // Softmax or a norm down each column of fewer than QK_SHORTEST_ALONG rows. The gain and the bias run down them too.
  void (*transform_columns)(qk_row_op op, qk_block x, const qk_normalization *how, float epsilon, char *const *to);
  void (*rotate)(qk_block x, const qk_rotation *how, char *const *to);
} qk_row_kernels;

enum { QK_ROWS_SLOT = 1 };  // of the kernels' output, in the store job

typedef struct {
  qk_row_op op;
  const qk_job *load;         // it has the shape of x, and its result has a type but no memory
  const qk_array *plain_x;    // unless NULL, the load only copies this
  const qk_job *store;        // it has the result's shape
  bool stores_plainly;        // it only copies
  uint64_t reduced_axes;      // a bit for each axis of x; only a reduction has others than the last
  bool keeps_axes;            // the result has them, with length 1 for a reduction
  double epsilon;             // of a norm
  const float *gain, *bias;   // dense, or NULL
  const qk_array *cos, *sin;  // float32, dense along their last axis
  ptrdiff_t pairs;
  bool interleaved;
} qk_rows_job;

// Returns the number of threads, or 0 if memory ran out.
int qk_run_rows(const qk_runtime *runtime, const qk_rows_job *job);
