#include "qkernels/simd/scalar.h"

#define KERNELS qk_scalar_lookup
#define COST 5
#include "lookup.inc"
