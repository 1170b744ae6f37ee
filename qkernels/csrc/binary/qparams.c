#include "qkernels/qparams.h"

#include "qkernels/simd/scalar.h"

void qk_merge_extremes(int32_t *highs, uint32_t *lows, ptrdiff_t count, int copies, ptrdiff_t copy_stride) {
  for (ptrdiff_t from = copy_stride; from < copies * copy_stride; from += copy_stride)
    for (ptrdiff_t i = 0; i < count; i++) {
      highs[i] = QK_MAX(highs[i], highs[from + i]);
      lows[i] = QK_MAX(lows[i], lows[from + i]);
    }
}

bool qk_choose_qparams(const float *highs, const float *lows, ptrdiff_t count, qk_type code, bool symmetric,
                       float *scales, char *zero_points) {
  const qk_range codes = qk_type_range(code);
  const float lowest = (float)codes.low, highest = (float)codes.high, steps = highest - lowest;
  const float half_steps = (float)((codes.high - codes.low) / 2);
  const int size = qk_size(code), stored_bits = code == QK_S4 ? 15 : (1 << 8 * size) - 1;
  vi32 finite = v_int(-1);
  for (ptrdiff_t i = 0; i < count; i += LANES) {
    const ptrdiff_t lanes = QK_MIN(LANES, count - i);
    vi32 bits[2];
    v_pad(bits, 1, (const char *)(highs + i), 4 * lanes);
    v_pad(bits + 1, 1, (const char *)(lows + i), 4 * lanes);
    // Without negative values, the unsigned maximum is the highest value again.
    const vf32 high = (vf32)bits[0], low = (vf32)(bits[1] & bits[1] >> 31), width = high - low;
    finite &= (high < __builtin_inff()) & (low > -__builtin_inff());
    vf32 scale = symmetric ? v_at_least(high, -low) / half_steps : width / steps;
    if (!v_all(scale < __builtin_inff()))
      scale = v_select_f(scale < __builtin_inff(), scale, (high / 2 - low / 2) / (steps / 2));
    scale = v_select_f(width == 0, v_float(1), v_at_least(scale, v_float(0x1p-126f)));
    const vf32 zero_point =
        symmetric ? v_float(lowest + half_steps + 1) : v_at_most(lowest - low / scale, v_float(highest));
    const vi32 rounded = v_round(zero_point) & stored_bits;
    const vi32 packed = size == 1 ? v_pack_u8((vi32[4]){rounded}) : v_pack_u16(rounded, rounded);
    v_copy((char *)(scales + i), (const char *)&scale, 4 * lanes);
    v_copy_short(zero_points + i * size, &packed, size * lanes);
  }
  return v_all(finite);
}
