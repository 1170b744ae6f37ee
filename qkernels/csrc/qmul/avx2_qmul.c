#include "qkernels/simd/avx2.h"

QK_INLINE vi32 subtract_in_half(vi32 a, vi32 b, int high) { return MM2(sub_epi16, a, b) & (high ? ~0xffff : 0xffff); }
QK_INLINE vi32 join_low_halves(vi32 a, vi32 b) {
  return (vi32)_mm256_blend_epi16((native)a, (native)((vu32)b << 16), 0xaa);
}
#include "x86.inc"

#define KERNELS qk_avx2_qmul
#include "kernel.inc"
