#include "qkernels/simd/avx512.h"

#define KERNELS qk_avx512_attention
#include "../matmul/x86.inc"
#include "kernel.inc"
