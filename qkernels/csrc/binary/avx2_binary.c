#include "qkernels/simd/avx2.h"

#define BLOCK 8
#define KERNELS qk_avx2_binary
#define FIND_FUSED qk_avx2_find_fused
#include "kernel.inc"
