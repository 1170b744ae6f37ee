#include "qkernels/simd/avx2.h"

#define KERNELS qk_avx2_rows
#include "kernel.inc"
