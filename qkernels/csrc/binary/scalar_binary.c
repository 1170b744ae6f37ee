#include "qkernels/simd/scalar.h"

#define BLOCK 8
#define KERNELS qk_scalar_binary
#include "kernel.inc"
