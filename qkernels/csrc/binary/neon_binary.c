#include "qkernels/simd/neon.h"

#define BLOCK 16
#define KERNELS qk_neon_binary
#define LOOPS qk_neon_loops
#include "kernel.inc"
