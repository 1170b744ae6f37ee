#include "qkernels/simd/scalar.h"

#define BLOCK 8
#define KERNELS qk_scalar_binary
#define LOOPS qk_scalar_loops
#include "kernel.inc"
