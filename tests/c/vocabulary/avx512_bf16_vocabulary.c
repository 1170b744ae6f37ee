#include "qkernels/simd/avx512.h"

#define CHECK_VOCABULARY check_avx512_bf16_vocabulary
#include "vocabulary.inc"
