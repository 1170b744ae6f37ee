#include "qkernels/simd/avx512.h"

#define KERNELS qk_avx512_vnni_attention
#define VNNI(op) _mm512_##op##_epi32
#include "../matmul/x86.inc"
#include "kernel.inc"
