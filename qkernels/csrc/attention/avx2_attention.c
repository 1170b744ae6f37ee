#include "qkernels/simd/avx2.h"

#define KERNELS qk_avx2_attention
#include "../matmul/x86.inc"
#include "kernel.inc"
