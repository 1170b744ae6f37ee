#include "qkernels/simd/neon.h"

#define BLOCK 16
#define KERNELS qk_neon_binary
#define FIND_FUSED qk_neon_find_fused
#include "kernel.inc"
