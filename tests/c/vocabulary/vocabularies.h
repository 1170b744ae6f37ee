// Each vocabulary, under each set of flags that changes one of its ops. As in the library, a file's name gives its
// flags.
#pragma once
#include "qkernels/runtime.h"

void check_scalar_vocabulary(void);
void check_avx2_vocabulary(void);
void check_avx512_vocabulary(void);
void check_avx512_vbmi_vocabulary(void);
void check_avx512_bf16_vocabulary(void);
void check_neon_vocabulary(void);

enum {
  AVX2 = QK_HAS(avx2) | QK_HAS(fma) | QK_HAS(f16c),
  AVX512 = AVX2 | QK_HAS(avx512f) | QK_HAS(avx512bw) | QK_HAS(avx512dq) | QK_HAS(avx512vl),
};

static const struct {
  const char *name;
  uint32_t features;
  void (*check)(void);
} VOCABULARIES[] = {
#ifdef QK_BUILT_avx512_bf16
    {.name = "avx512_bf16", .features = AVX512 | QK_HAS(avx512_bf16), .check = check_avx512_bf16_vocabulary},
#endif
#ifdef QK_BUILT_avx512_vbmi
    {.name = "avx512_vbmi", .features = AVX512 | QK_HAS(avx512vbmi), .check = check_avx512_vbmi_vocabulary},
#endif
#ifdef QK_BUILT_avx512
    {.name = "avx512", .features = AVX512, .check = check_avx512_vocabulary},
#endif
#ifdef QK_BUILT_avx2
    {.name = "avx2", .features = AVX2, .check = check_avx2_vocabulary},
#endif
#ifdef QK_BUILT_neon
    {.name = "neon", .features = QK_HAS(neon), .check = check_neon_vocabulary},
#endif
    {.name = "scalar", .features = 0, .check = check_scalar_vocabulary},
};
