#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_attention
#define REGISTERS 16
#include "kernel.inc"
