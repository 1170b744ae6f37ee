#include "qkernels/simd/neon.h"

#define KERNELS qk_neon_attention
#define REGISTERS 32
#include "kernel.inc"
