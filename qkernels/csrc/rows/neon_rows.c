#include "qkernels/simd/neon.h"

#define KERNELS qk_neon_rows
#include "kernel.inc"
