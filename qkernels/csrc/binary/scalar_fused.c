#include "qkernels/simd/scalar.h"

#define LOOPS qk_scalar_loops
#include "fused.inc"
