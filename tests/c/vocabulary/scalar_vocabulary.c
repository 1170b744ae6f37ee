#include "qkernels/simd/scalar.h"

#define CHECK_VOCABULARY check_scalar_vocabulary
#include "vocabulary.inc"
