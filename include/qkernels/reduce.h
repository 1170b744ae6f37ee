// The kernels that reduce an array: to its range, or to scales and zero points.
#pragma once
#include "qkernels/job.h"

// A scan widens `range` to hold an array's integers or, for floats, the bits of their float32 magnitudes.
typedef struct qk_scan {
  qk_type type;
  qk_range range;
} qk_scan;

// The accumulators of `extremes`: for each thread, a row of `count` highs and a row of lows.
typedef struct {
  char *data;
  ptrdiff_t count;
  ptrdiff_t pitch;  // of the rows, in bytes
  int copies;
} qk_extremes;

// How a range becomes a scale. A power of two follows the rule of OCP MX, and is symmetric too.
typedef enum { QK_ASYMMETRIC, QK_SYMMETRIC, QK_POWER_OF_TWO } qk_fit;

typedef struct qk_reduce_kernels {
  qk_kernel *scan;  // updates the context's scan from stream 0
  // Streams 1 and 2 accumulate the float32 bits of stream 0, whose type is in the context, by signed and by unsigned
  // maximum. From zeros, that gives the highest and the lowest value, and any NaN wins.
  qk_kernel *extremes;
  // Turns those into scales and zero points, `count` of each. Returns false if an extreme is not finite.
  bool (*fit_ranges)(const qk_extremes *found, qk_type code, qk_range codes, qk_fit fit, float *scales,
                     char *zero_points);
} qk_reduce_kernels;
