#include "qkernels/simd/neon.h"

#define KERNELS qk_neon_codec
#include "kernel.inc"
