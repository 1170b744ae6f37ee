#include "qkernels/simd/neon.h"

#define KERNELS qk_neon_layout
#include "layout.inc"
