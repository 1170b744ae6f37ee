// From the extremes of groups to their scales and zero points.
#pragma once
#include "qkernels/array.h"

// Folds each thread's accumulators, `copy_stride` elements apart, into the first thread's.
void qk_merge_extremes(int32_t *highs, uint32_t *lows, ptrdiff_t count, int copies, ptrdiff_t copy_stride);

// Returns false if an extreme is not finite.
bool qk_choose_qparams(const float *highs, const float *lows, ptrdiff_t count, qk_type code, bool symmetric,
                       float *scales, char *zero_points);
