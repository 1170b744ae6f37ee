// The table of back ends. The build defines QK_BUILT_<name> for each that the compiler could make.
#include "qkernels/binary.h"
#include "qkernels/layout.h"
#include "qkernels/qmul.h"

#define DECLARE(isa) \
  extern const qk_binary_kernels qk_##isa##_binary; \
  extern const qk_layout_kernels qk_##isa##_layout; \
  extern const qk_qmul_kernels qk_##isa##_qmul;
DECLARE(scalar) DECLARE(avx2) DECLARE(avx512) DECLARE(neon)

#define BASE(isa) .binary = &qk_##isa##_binary, .layout = &qk_##isa##_layout, .qmul = &qk_##isa##_qmul

#define AVX2 (QK_HAS(avx2) | QK_HAS(fma) | QK_HAS(f16c))
#define AVX512 (AVX2 | QK_HAS(avx512f) | QK_HAS(avx512bw) | QK_HAS(avx512dq) | QK_HAS(avx512vl))

const qk_backend qk_backends[] = {
#ifdef QK_BUILT_avx512
    {"avx512", AVX512, BASE(avx512)},
#endif
#ifdef QK_BUILT_avx2
    {"avx2", AVX2, BASE(avx2)},
#endif
#ifdef QK_BUILT_neon
    {"neon", QK_HAS(neon), BASE(neon)},
#endif
    {"scalar", 0, BASE(scalar)},
    {0},
};
