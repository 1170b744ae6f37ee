// The matmul driver: it picks an engine, cuts the work into tasks and feeds their products to a chain.
#pragma once
#include "qkernels/engine.h"
#include "qkernels/program.h"

typedef enum { QK_COMPUTE_F32, QK_COMPUTE_INT16, QK_COMPUTE_BF16, QK_COMPUTE_INT8 } qk_compute;

enum { QK_PRODUCT_SLOT = 1 };      // in the chain that follows the product
enum { QK_SUMMABLE_K = 1 << 23 };  // up to this, a column's sum fits int32

// Up to this K, an exact sum does.
QK_INLINE ptrdiff_t qk_short_k(qk_type x) { return x == QK_S16 ? 128 : 32768; }

typedef struct {
  const qk_format *format;
  // Its strides count whole matrices if they are packed, and bytes if they are plain.
  qk_array matrices;
  bool is_plain;  // an array of bytes with these strides, which is packed a piece at a time
  ptrdiff_t k_stride, column_stride;
  // Of the codes less their zero points, for N rounded up to QK_COLUMN_SUMS. NULL unless they are needed and fit.
  const int32_t *column_sums;
} qk_weights;

enum { QK_COLUMN_SUMS = 2 * QK_SHEET };  // the widest tile of integers

// The arrays broadcast against the product's leading axes, all but N, and so leave out their own last axis. One without
// data is absent.
typedef struct {
  qk_weights weights;
  qk_array x;             // rows of adjacent, native elements
  qk_array x_zero_point;  // int32
  qk_array x_scales;      // float32, for each group of an integer x
  ptrdiff_t x_scale_stride;
  ptrdiff_t x_group_size;
  const float *balance;  // unless NULL, K gains and then K means: the product is (x * gains) @ weights + x @ means
  qk_compute compute;
  bool has_columns;  // the result has an axis for N
  bool exact;        // the product is the integer sum, without scales
  bool wraps;        // that sum keeps its low 32 bits, and does not saturate
  // Past `qk_short_k` the driver finishes an exact sum itself, in 64 bits: it adds this int32 bias, and gives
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

// NULL unless the back end multiplies these codes as bytes.
QK_INLINE const qk_engine *qk_bytes_engine(const qk_backend *backend, const qk_format *format) {
  const bool fits = backend->bytes && format->integer_unit && format->highest_byte <= backend->bytes->highest_byte;
  return fits ? backend->bytes : NULL;
}

// Whether an exact product is better off, or only possible, with the columns' sums. They make up for a zero point that
// the activations have no room to lose.
QK_INLINE bool qk_wants_column_sums(const qk_backend *backend, const qk_format *format, qk_type x,
                                    bool has_zero_point) {
  if (x == QK_S16) return has_zero_point;
  const bool is_shifted = x == QK_U8 || (x == QK_S8 && has_zero_point);
  return is_shifted && format->k <= QK_SUMMABLE_K && qk_bytes_engine(backend, format);
}

qk_matmul_report qk_run_matmul(const qk_runtime *runtime, const qk_matmul *matmul);
