#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_layout
#include "layout.inc"
