// The table of back ends. The build defines QK_BUILT_<name> for each that the compiler could make.
#include "qkernels/attention.h"
#include "qkernels/binary.h"
#include "qkernels/conv.h"
#include "qkernels/layout.h"
#include "qkernels/qmul.h"
#include "qkernels/reduce.h"
#include "qkernels/rows.h"

#define DECLARE(isa) \
  extern const qk_attention_kernels qk_##isa##_attention; \
  extern const qk_binary_kernels qk_##isa##_binary; \
  extern const qk_codec_kernels qk_##isa##_codec; \
  extern const qk_conv_engine qk_##isa##_conv_floats, qk_##isa##_conv_words, qk_##isa##_conv_bytes; \
  extern const qk_fused_loops qk_##isa##_loops; \
  extern const qk_layout_kernels qk_##isa##_layout; \
  extern const qk_lookup_kernels qk_##isa##_lookup; \
  extern const qk_qmul_kernels qk_##isa##_qmul; \
  extern const qk_reduce_kernels qk_##isa##_reduce; \
  extern const qk_row_kernels qk_##isa##_rows; \
  extern const qk_engine qk_##isa##_floats, qk_##isa##_words, qk_##isa##_bytes, qk_##isa##_pairs;
DECLARE(scalar)
DECLARE(avx2)
DECLARE(avx2_vnni)
DECLARE(avx512)
DECLARE(avx512_vnni)
DECLARE(avx512_vbmi)
DECLARE(avx512_bf16)
DECLARE(neon)
DECLARE(neon_dotprod)
DECLARE(neon_i8mm)

// A back end takes these from its vocabulary. It names the others, which a later instruction set may improve.
#define FROM_VOCABULARY(isa) \
  .binary = &qk_##isa##_binary, .layout = &qk_##isa##_layout, .reduce = &qk_##isa##_reduce, \
  .codec = &qk_##isa##_codec, .rows = &qk_##isa##_rows, .floats = &qk_##isa##_floats, .conv_floats = &qk_##isa##_conv_floats
#define ALL_FROM(isa) FROM_VOCABULARY(isa), .lookup = &qk_##isa##_lookup, .qmul = &qk_##isa##_qmul
#define WORDS_FROM(isa) .words = &qk_##isa##_words, .conv_words = &qk_##isa##_conv_words, .attention = &qk_##isa##_attention
#define INTEGER_ENGINES(isa) WORDS_FROM(isa), .bytes = &qk_##isa##_bytes
#define VNNI_ENGINES(isa) INTEGER_ENGINES(isa), .conv_bytes = &qk_##isa##_conv_bytes

enum {
  AVX2 = QK_HAS(avx2) | QK_HAS(fma) | QK_HAS(f16c),
  AVX512 = AVX2 | QK_HAS(avx512f) | QK_HAS(avx512bw) | QK_HAS(avx512dq) | QK_HAS(avx512vl),
  AVX512_VNNI = AVX512 | QK_HAS(avx512_vnni),
  AVX512_BF16 = AVX512_VNNI | QK_HAS(avx512_bf16),
  DOTPROD = QK_HAS(neon) | QK_HAS(dotprod),
};

// Most CPUs with VNNI can also permute bytes across a vector, so these two back ends have a row for each case.
#define WITH_VNNI FROM_VOCABULARY(avx512), VNNI_ENGINES(avx512_vnni), .qmul = &qk_avx512_vnni_qmul
#define VNNI_ROW .name = "avx512_vnni", WITH_VNNI, .loops = {&qk_avx512_loops}
#define BF16_ROW \
  .name = "avx512_bf16", WITH_VNNI, .bf16 = &qk_avx512_bf16_pairs, .loops = {&qk_avx512_bf16_loops, &qk_avx512_loops}

const qk_backend qk_backends[] = {
#ifdef QK_BUILT_avx512_bf16
    {BF16_ROW, .features = AVX512_BF16 | QK_HAS(avx512vbmi), .lookup = &qk_avx512_vbmi_lookup},
    {BF16_ROW, .features = AVX512_BF16, .lookup = &qk_avx512_lookup},
#endif
#if defined(QK_BUILT_avx512_vnni) && defined(QK_BUILT_avx512_vbmi)
    {VNNI_ROW, .features = AVX512_VNNI | QK_HAS(avx512vbmi), .lookup = &qk_avx512_vbmi_lookup},
#endif
#ifdef QK_BUILT_avx512_vnni
    {VNNI_ROW, .features = AVX512_VNNI, .lookup = &qk_avx512_lookup},
#endif
#ifdef QK_BUILT_avx512
    {.name = "avx512", .features = AVX512, ALL_FROM(avx512), INTEGER_ENGINES(avx512), .loops = {&qk_avx512_loops}},
#endif
#ifdef QK_BUILT_avx2_vnni
    {.name = "avx2_vnni",
     .features = AVX2 | QK_HAS(avx_vnni),
     ALL_FROM(avx2),
     VNNI_ENGINES(avx2_vnni),
     .loops = {&qk_avx2_loops}},
#endif
#ifdef QK_BUILT_avx2
    {.name = "avx2", .features = AVX2, ALL_FROM(avx2), INTEGER_ENGINES(avx2), .loops = {&qk_avx2_loops}},
#endif
#ifdef QK_BUILT_neon_i8mm
    {.name = "neon_i8mm",
     .features = DOTPROD | QK_HAS(i8mm),
     ALL_FROM(neon),
     WORDS_FROM(neon),
     .bytes = &qk_neon_i8mm_bytes,
     .conv_bytes = &qk_neon_dotprod_conv_bytes,
     .loops = {&qk_neon_loops}},
#endif
#ifdef QK_BUILT_neon_dotprod
    {.name = "neon_dotprod",
     .features = DOTPROD,
     ALL_FROM(neon),
     WORDS_FROM(neon),
     .bytes = &qk_neon_dotprod_bytes,
     .conv_bytes = &qk_neon_dotprod_conv_bytes,
     .loops = {&qk_neon_loops}},
#endif
#ifdef QK_BUILT_neon
    {.name = "neon", .features = QK_HAS(neon), ALL_FROM(neon), WORDS_FROM(neon), .loops = {&qk_neon_loops}},
#endif
    {.name = "scalar", .features = 0, ALL_FROM(scalar), WORDS_FROM(scalar)},
    {0},
};
