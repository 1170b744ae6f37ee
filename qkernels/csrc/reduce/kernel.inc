// The including file has picked a vocabulary and defined KERNELS.
#include "qkernels/reduce.h"
#include "qkernels/simd/elements.h"
#include "scans.inc"
#include "extremes.inc"

const qk_reduce_kernels KERNELS = {.scan = run_scan, .extremes = run_extremes, .fit_ranges = fit_ranges};
