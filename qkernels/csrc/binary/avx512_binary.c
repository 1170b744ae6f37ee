#include "qkernels/simd/avx512.h"

#define BLOCK 16
#define KERNELS qk_avx512_binary
#define FIND_FUSED qk_avx512_find_fused
#include "kernel.inc"
