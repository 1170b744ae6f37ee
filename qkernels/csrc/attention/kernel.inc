// The including file has picked a vocabulary, and defined KERNELS and REGISTERS. If it has the hooks for words that
// matmul/kernel.inc lists, many rows can be multiplied as 16-bit integers.
#include <float.h>
#include <math.h>

#include "qkernels/attention.h"
#include "qkernels/program.h"
#include "qkernels/simd/across.h"
#include "qkernels/simd/elements.h"
#include "../binary/steps.inc"
#include "../binary/functions.inc"
#include "../rows/exponential.inc"
#include "blocks.inc"
#include "few.inc"
#include "tiles.inc"
#include "many.inc"

const qk_attention_kernels KERNELS = {
    .attend_few = attend_few,
    .attend_many = attend_many_in_floats,
#ifdef HAS_WORDS
    .attend_many_in_words = attend_many_in_words,
#endif
};
