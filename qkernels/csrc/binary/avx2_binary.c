#include "qkernels/simd/avx2.h"

#define BLOCK 8
#define KERNELS qk_avx2_binary
#include "kernel.inc"
