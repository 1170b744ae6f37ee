// The instructions that need all the bits of a float64 operand. Each takes LANES values, as two vectors.

typedef VECTOR(double, LANES / 2) vf64;
typedef VECTOR(float, LANES / 2) half_vf32;
typedef VECTOR(int32_t, LANES / 2) half_vi32;

typedef struct {
  vf64 half[2];
} doubles;

typedef union {
  vi32 whole;
  half_vi32 half[2];
} halved;

QK_INLINE doubles load_doubles(const char *from) {
  return (doubles){{(vf64)v_load(from), (vf64)v_load(from + VBYTES)}};
}
QK_INLINE doubles splat_doubles(const char *from) {
  return (doubles){{(vf64)v_splat(from, 8), (vf64)v_splat(from, 8)}};
}

QK_INLINE vi32 doubles_to_odd(doubles x) {
  halved nearest, is_above, is_below;
  QK_UNROLL for (int i = 0; i < 2; i++) {
    const half_vf32 rounded = __builtin_convertvector(x.half[i], half_vf32);
    const vf64 widened = __builtin_convertvector(rounded, vf64);
    nearest.half[i] = (half_vi32)rounded;
    is_above.half[i] = __builtin_convertvector(x.half[i] > widened, half_vi32);
    is_below.half[i] = __builtin_convertvector(x.half[i] < widened, half_vi32);
  }
  return (vi32)round_to_odd((vf32)nearest.whole, is_above.whole, is_below.whole);
}

QK_INLINE vf64 replace_where(vi64 mask, double replacement, vf64 x) {
  return (vf64)((mask & (vi64)((vf64){0} + replacement)) | (~mask & (vi64)x));
}

// Half to even, saturated, and NaN to 0.
QK_INLINE vi32 doubles_to_integers(doubles x) {
  const double rounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  halved integers;
  QK_UNROLL for (int i = 0; i < 2; i++) {
    vf64 value = replace_where((vi64)(x.half[i] != x.half[i]), 0, x.half[i]);
    value = replace_where((vi64)(value > INT32_MAX), INT32_MAX, value);
    value = replace_where((vi64)(value < INT32_MIN), INT32_MIN, value);
    integers.half[i] = __builtin_convertvector((vi64)(value + rounder), half_vi32);
  }
  return integers.whole;
}

// A float with the sign of integers - x, or NaN. Rounding to odd never makes a difference 0.
QK_INLINE vi32 compare_doubles(vi32 integers, doubles x) {
  const halved value = {integers};
  QK_UNROLL for (int i = 0; i < 2; i++) x.half[i] = __builtin_convertvector(value.half[i], vf64) - x.half[i];
  return doubles_to_odd(x);
}

// Out of line, like the heavy steps. `step` is 0 where one element stands for all.
__attribute__((noinline)) static void run_on_doubles(int opcode, const char *from, ptrdiff_t step, vi32 *value,
                                                     int vectors) {
  for (int i = 0; i < vectors; i++) {
    const doubles x = step ? load_doubles(from + i * LANES * step) : splat_doubles(from);
    if (opcode == QK_OP_LOAD_TO_ODD) value[i] = doubles_to_odd(x);
    if (opcode == QK_OP_LOAD_ROUNDED) value[i] = doubles_to_integers(x);
    if (opcode == QK_OP_COMPARE_F64) value[i] = compare_doubles(value[i], x);
  }
}
