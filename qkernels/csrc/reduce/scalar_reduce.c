#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_reduce
#include "kernel.inc"
