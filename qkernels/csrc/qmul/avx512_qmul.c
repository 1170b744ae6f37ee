#include "qkernels/simd/avx512.h"

QK_INLINE vi32 subtract_in_half(vi32 a, vi32 b, int high) {
  return (vi32)_mm512_maskz_sub_epi16(0x55555555u << high, (native)a, (native)b);
}
QK_INLINE vi32 join_low_halves(vi32 a, vi32 b) {
  const vi32 low_to_high = each_16_bytes(0x01000000, 0x05040000, 0x09080000, 0x0d0c0000);
  return (vi32)_mm512_mask_shuffle_epi8((native)a, 0xcccccccccccccccc, (native)b, (native)low_to_high);
}
#include "x86.inc"

#define KERNELS qk_avx512_qmul
#include "kernel.inc"
