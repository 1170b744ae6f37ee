#include "qkernels/simd/avx512.h"

#define CHECK_VOCABULARY check_avx512_vbmi_vocabulary
#include "vocabulary.inc"
