#include "qkernels/simd/neon.h"

#define KERNELS qk_neon_reduce
#include "kernel.inc"
