#include "qkernels/simd/neon.h"

#define CHECK_VOCABULARY check_neon_vocabulary
#include "vocabulary.inc"
