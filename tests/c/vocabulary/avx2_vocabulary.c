#include "qkernels/simd/avx2.h"

#define CHECK_VOCABULARY check_avx2_vocabulary
#include "vocabulary.inc"
