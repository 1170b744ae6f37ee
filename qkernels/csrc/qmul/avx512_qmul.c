#include "qkernels/simd/avx512.h"
#include "x86.inc"

#define KERNELS qk_avx512_qmul
#include "kernel.inc"
