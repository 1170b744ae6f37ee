#include "qkernels/simd/avx2.h"

#define KERNELS qk_avx2_codec
#include "kernel.inc"
