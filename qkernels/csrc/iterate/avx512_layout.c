#include "qkernels/simd/avx512.h"

#define KERNELS qk_avx512_layout
#include "layout.inc"
