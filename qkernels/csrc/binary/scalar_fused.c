#include "qkernels/simd/scalar.h"

#define FIND_FUSED qk_scalar_find_fused
#include "fused.inc"
