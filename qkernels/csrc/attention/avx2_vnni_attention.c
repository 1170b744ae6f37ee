#include "qkernels/simd/avx2.h"

#define KERNELS qk_avx2_vnni_attention
#define VNNI(op) _mm256_##op##_avx_epi32
#include "../matmul/x86.inc"
#include "kernel.inc"
