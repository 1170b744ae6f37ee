#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_layout
#include "kernel.inc"
