#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_codec
#include "kernel.inc"
