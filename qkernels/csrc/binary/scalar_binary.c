#include "qkernels/simd/scalar.h"

#define BLOCK 8
#define KERNELS qk_scalar_binary
#define FIND_FUSED qk_scalar_find_fused
#include "kernel.inc"
