#include "qkernels/simd/neon.h"

#define BLOCK 16
#define KERNELS qk_neon_binary
#include "kernel.inc"
