#include "qkernels/simd/neon.h"

#define KERNELS qk_neon_lookup
#define COST 3
#include "lookup.inc"
