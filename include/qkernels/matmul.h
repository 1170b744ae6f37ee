// The matmul driver: it picks an engine, cuts the work into tasks and feeds their products to a chain.
#pragma once
#include "qkernels/program.h"
#include "qkernels/engine.h"

typedef enum { QK_COMPUTE_F32, QK_COMPUTE_INT16, QK_COMPUTE_BF16, QK_COMPUTE_INT8 } qk_compute;

// Up to these K, an exact sum and a column's sum fit int32.
enum { QK_SHORT_K = 32768, QK_SUMMABLE_K = 1 << 23 };

enum { QK_PRODUCT_SLOT = 1 };  // in the chain that follows the product

// The arrays broadcast against the product's leading axes, all but N, and so leave out their own last axis.
typedef struct {
  qk_weights weights;
  qk_array x;             // rows of adjacent, native elements
  qk_array weight_batch;  // its strides count whole matrices
  qk_array x_zero_point;  // int32
  bool has_x_zero_point;
  bool is_shifted;   // x has that, or is uint8
  bool has_columns;  // the result has an axis for N
  qk_compute compute;
  ptrdiff_t x_group_size;
  bool exact;  // the product is the integer sum, without scales
  // Past QK_SHORT_K the driver finishes an exact sum itself, in 64 bits: it adds this int32 bias, and gives
  // the chain an int32 or a float32, as the product's slot asks.
  qk_array long_bias;
  ptrdiff_t long_bias_stride;
  int ndim;
  ptrdiff_t shape[QK_MAX_RANK];
  const qk_job *chain;
  bool only_copies;  // the chain stores the product as it is
} qk_matmul;

typedef struct {
  int threads;                           // 0 if memory ran out
  const char *engine, *source, *reason;  // `reason` is NULL if this is the engine that was asked for
} qk_matmul_report;

// NULL unless the back end multiplies codes of these bits as bytes.
QK_INLINE const qk_engine *qk_bytes_engine(const qk_backend *backend, int bits) {
  return backend->bytes && backend->bytes->tiles[bits == 4][0][0] ? backend->bytes : NULL;
}

qk_matmul_report qk_run_matmul(const qk_runtime *runtime, const qk_matmul *matmul);
