#include "qkernels/simd/avx2.h"

#define KERNELS qk_avx2_lookup
#define COST 9
#include "lookup.inc"
