// The table of back ends. The build defines QK_BUILT_<name> for each that the compiler could make.
#include "qkernels/binary.h"
#include "qkernels/engine.h"
#include "qkernels/layout.h"
#include "qkernels/qmul.h"

#define DECLARE(isa) \
  extern const qk_binary_kernels qk_##isa##_binary; \
  extern const qk_layout_kernels qk_##isa##_layout; \
  extern const qk_qmul_kernels qk_##isa##_qmul; \
  extern const qk_lookup_kernels qk_##isa##_lookup; \
  extern const qk_engine qk_##isa##_floats, qk_##isa##_words, qk_##isa##_bytes;
DECLARE(scalar)
DECLARE(avx2)
DECLARE(avx512)
DECLARE(neon)
extern const qk_lookup_kernels qk_avx512_vbmi_lookup;
extern const qk_qmul_kernels qk_avx512_vnni_qmul;
extern const qk_fused_loops qk_avx512_bf16_loops;
extern const qk_engine qk_avx2_vnni_words, qk_avx2_vnni_bytes, qk_avx512_vnni_words, qk_avx512_vnni_bytes,
    qk_avx512_bf16_pairs, qk_neon_dotprod_bytes, qk_neon_i8mm_bytes;

// A higher tier replaces only the kernels that it improves.
#define KERNELS(isa, lookup, integers) \
  &qk_##isa##_binary, &qk_##isa##_layout, &qk_##integers##_qmul, &qk_##lookup##_lookup, &qk_##isa##_floats
#define BASE(isa) KERNELS(isa, isa, isa)
#define INTEGERS(isa) &qk_##isa##_words, &qk_##isa##_bytes

#define AVX2 (QK_HAS(avx2) | QK_HAS(fma) | QK_HAS(f16c))
#define AVX512 (AVX2 | QK_HAS(avx512f) | QK_HAS(avx512bw) | QK_HAS(avx512dq) | QK_HAS(avx512vl))
#define AVX512_VNNI (AVX512 | QK_HAS(avx512_vnni))
#define DOTPROD (QK_HAS(neon) | QK_HAS(dotprod))

// Most CPUs of these tiers can also permute bytes across a vector.
#ifdef QK_BUILT_avx512_vbmi
#define AVX512_TIER(name, features, integers, ...) \
  {name, features | QK_HAS(avx512vbmi), KERNELS(avx512, avx512_vbmi, integers), INTEGERS(integers), __VA_ARGS__}, \
      {name, features, KERNELS(avx512, avx512, integers), INTEGERS(integers), __VA_ARGS__}
#else
#define AVX512_TIER(name, features, integers, ...) \
  {name, features, KERNELS(avx512, avx512, integers), INTEGERS(integers), __VA_ARGS__}
#endif

const qk_backend qk_backends[] = {
#ifdef QK_BUILT_avx512_bf16
    AVX512_TIER("avx512_bf16", AVX512_VNNI | QK_HAS(avx512_bf16), avx512_vnni, &qk_avx512_bf16_pairs,
                &qk_avx512_bf16_loops),
#endif
#ifdef QK_BUILT_avx512_vnni
    AVX512_TIER("avx512_vnni", AVX512_VNNI, avx512_vnni),
#endif
#ifdef QK_BUILT_avx512
    {"avx512", AVX512, BASE(avx512), INTEGERS(avx512)},
#endif
#ifdef QK_BUILT_avx2_vnni
    {"avx2_vnni", AVX2 | QK_HAS(avx_vnni), BASE(avx2), INTEGERS(avx2_vnni)},
#endif
#ifdef QK_BUILT_avx2
    {"avx2", AVX2, BASE(avx2), INTEGERS(avx2)},
#endif
#ifdef QK_BUILT_neon_i8mm
    {"neon_i8mm", DOTPROD | QK_HAS(i8mm), BASE(neon), &qk_neon_words, &qk_neon_i8mm_bytes},
#endif
#ifdef QK_BUILT_neon_dotprod
    {"neon_dotprod", DOTPROD, BASE(neon), &qk_neon_words, &qk_neon_dotprod_bytes},
#endif
#ifdef QK_BUILT_neon
    {"neon", QK_HAS(neon), BASE(neon), &qk_neon_words},
#endif
    {"scalar", 0, BASE(scalar), &qk_scalar_words},
    {0},
};
