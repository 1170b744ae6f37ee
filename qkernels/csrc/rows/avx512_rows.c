#include "qkernels/simd/avx512.h"

#define KERNELS qk_avx512_rows
#include "kernel.inc"
