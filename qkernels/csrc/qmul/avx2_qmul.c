#include "qkernels/simd/avx2.h"
#include "x86.inc"

#define KERNELS qk_avx2_qmul
#include "kernel.inc"
