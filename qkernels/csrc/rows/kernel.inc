// The including file has picked a vocabulary and defined KERNELS.
#include <math.h>

#include "qkernels/rows.h"
#include "qkernels/simd/across.h"
#include "qkernels/simd/elements.h"
#include "../binary/steps.inc"
#include "../binary/functions.inc"
#include "exponential.inc"
#include "reductions.inc"
#include "transforms.inc"

const qk_row_kernels KERNELS = {
    .reduce_along = reduce_along,
    .reduce_across = reduce_across_rows,
    .reduce_few_rows = reduce_few_rows,
    .sum_moments = sum_moments,
    .sum_squares = sum_squares,
    .sum_exponentials = sum_exponentials,
    .normalize = normalize,
    .transform_columns = transform_columns,
    .rotate = rotate,
};
