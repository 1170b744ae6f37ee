#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_rows
#include "kernel.inc"
