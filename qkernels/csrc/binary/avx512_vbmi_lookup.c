#include "qkernels/simd/avx512.h"

#define KERNELS qk_avx512_vbmi_lookup
#define COST 1
#include "lookup.inc"
