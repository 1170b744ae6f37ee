#include "qkernels/simd/avx512.h"

#define KERNELS qk_avx512_lookup
#define COST 3
#include "lookup.inc"
