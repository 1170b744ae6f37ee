#include "qkernels/simd/avx512.h"

#define BLOCK 16
#define KERNELS qk_avx512_binary
#include "kernel.inc"
