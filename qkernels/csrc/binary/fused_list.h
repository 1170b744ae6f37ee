// The programs that have a loop of their own: LOOP(load, stored type, steps...). float32 is stored as S32.
// Any other program gives the same results in the interpreter, in up to twice the time while its data is cached.
// clang-format off: it is a table
LOAD(F32, F32, 0) LOAD(F16, F16, 0) LOAD(BF16, BF16, 0)
LOAD(S8, S8, 1) LOAD(U8, U8, 1) LOAD(S32, S32, 1)
LOAD(integer_S8, S8, 0) LOAD(integer_U8, U8, 0) LOAD(integer_S32, S32, 0)

#define ARITHMETIC(type) \
  FLOAT_STEP(add, type) FLOAT_STEP(sub, type) FLOAT_STEP(mul, type) \
  FLOAT_STEP(div, type) FLOAT_STEP(min, type) FLOAT_STEP(max, type) FLOAT_STEP(flip, type)
ARITHMETIC(F32) ARITHMETIC(F16) ARITHMETIC(BF16) FLOAT_STEP(add, S32) FLOAT_STEP(mul, S8)
QK_NARROW_COMPARISONS(FLOAT_STEP, F32)
#define COMPARISON_LOOP(name, type) LOOP(type, U8, name##_##type)
FLOAT_STEP(where, BOOL)
BARE_STEP(relu) BARE_STEP(round_small)
INTEGER_STEP(add, S32) INTEGER_STEP(add_small, S32) INTEGER_STEP(mul_small, S32) INTEGER_STEP(shl_small, S32)
INTEGER_STEP(mul_small, S8) INTEGER_STEP(mul_small, U8)
INTEGER_STEP(high_single, S32) INTEGER_STEP(high_double, S32) INTEGER_STEP(high_double_up, S32)
INTEGER_STEP(finish_shift, S32)
QK_NARROW_STEPS(NARROW_STEP)
#define ACTIVATIONS(X, ...) \
  X(exp, __VA_ARGS__) X(tanh, __VA_ARGS__) X(sigmoid, __VA_ARGS__) \
  X(silu, __VA_ARGS__) X(gelu, __VA_ARGS__) X(gelu_tanh, __VA_ARGS__)
#define ACTIVATION_STEP(name, ...) BARE_STEP(name)
#define ACTIVATION_LOOP(name, type, stored) LOOP(type, stored, name)
ACTIVATIONS(ACTIVATION_STEP, )

#define TO_FLOATS(from, ...) \
  LOOP(from, S32, ##__VA_ARGS__) LOOP(from, F16, ##__VA_ARGS__) LOOP(from, BF16, ##__VA_ARGS__)
#define TO_BYTES(from, ...) LOOP(from, S8, ##__VA_ARGS__) LOOP(from, U8, ##__VA_ARGS__)
#define TO_INTEGERS(from, ...) LOOP(from, S32, ##__VA_ARGS__, round) TO_BYTES(from, ##__VA_ARGS__, round)
#define TO_ANY(...) TO_FLOATS(__VA_ARGS__) TO_INTEGERS(__VA_ARGS__)

// Casts, scaling and shifting, dequantizing and quantizing.
#define FROM_ANY(from) \
  TO_ANY(from, mul_F32) TO_ANY(from, add_F32) TO_FLOATS(from) TO_FLOATS(from, sub_F32, mul_F32) \
  TO_BYTES(from, quantize)

#define WITHIN_FLOAT(type, stored) \
  ACTIVATIONS(ACTIVATION_LOOP, type, stored) \
  LOOP(type, stored, div_##type) LOOP(type, stored, min_##type) LOOP(type, stored, max_##type) \
  LOOP(type, stored, sub_##type) LOOP(type, stored, relu) LOOP(type, stored, add_##type, relu) \
  LOOP(type, stored, mul_F32, add_##type) LOOP(type, stored, mul_F32, add_##type, relu) \
  LOOP(type, stored, flip_##type, where_BOOL, flip_##type)
#define FROM_FLOAT(type, stored) \
  FROM_ANY(type) TO_INTEGERS(type) WITHIN_FLOAT(type, stored) \
  TO_BYTES(type, quantize, integer_add_small_S32) TO_BYTES(type, mul_F32, round_small, integer_add_small_S32)

#define WITHIN_HALF(type) LOOP(type, type, add_##type) LOOP(type, type, mul_##type) LOOP(type, type, mul_F32, add_F32)
#define FROM_HALF(type) FROM_FLOAT(type, type) WITHIN_HALF(type)

// Rescaling, as accelerators do it.
#define FROM_INTEGER(type) \
  FROM_ANY(type) TO_FLOATS(type, mul_F32, add_F32) LOOP(type, S32, mul_F32, mul_F32) \
  LOOP(type, S32, mul_F32, mul_S8, round) LOOP(type, S8, mul_F32, mul_S8, round) \
  TO_INTEGERS(type, mul_F32, mul_F32) TO_INTEGERS(type, mul_F32, mul_F32, add_S32) \
  LOOP(integer_##type, S32) TO_BYTES(integer_##type)

#define FROM_BYTE(type) \
  FROM_INTEGER(type) LOOP(type, type, mul_F32, quantize) LOOP(type, type, sub_F32, mul_F32, quantize) \
  LOOP(integer_##type, S32, integer_mul_small_##type) LOOP(integer_##type, type, integer_mul_small_##type) \
  LOOP(integer_##type, S32, integer_mul_small_S32, integer_shl_small_S32) \
  LOOP(integer_##type, type, integer_mul_small_S32, integer_shl_small_S32)

#define REQUANTIZE(rounding) \
  LOOP(integer_S32, S8, integer_high_##rounding##_S32, integer_finish_shift_S32) \
  TO_BYTES(integer_S32, integer_high_##rounding##_S32, integer_finish_shift_S32, integer_add_small_S32)

#define NARROW_LOAD_S8 narrow_1
#define NARROW_LOAD_U8 narrow_1
#define NARROW_LOAD_BOOL narrow_1
#define NARROW_LOAD_S16 narrow_2
#define NARROW_LOAD_U16 narrow_2
#define NARROW_LOOP(name, type) LOOP(NARROW_LOAD_##type, S32, narrow_##name##_##type)

#ifdef ONLY_BF16
#define FUSED_LOOPS LOOP(F32, BF16) WITHIN_FLOAT(BF16, BF16) WITHIN_HALF(BF16)
#else
#define FUSED_LOOPS \
  FROM_FLOAT(F32, S32) FROM_HALF(F16) FROM_HALF(BF16) FROM_BYTE(S8) FROM_BYTE(U8) FROM_INTEGER(S32) \
  LOOP(integer_S32, S32, integer_add_S32) REQUANTIZE(single) REQUANTIZE(double) REQUANTIZE(double_up) \
  QK_NARROW_COMPARISONS(COMPARISON_LOOP, F32) \
  LOOP(narrow_1, S32, narrow_xor_U8, narrow_where_U8, narrow_xor_U8) \
  LOOP(narrow_1, S32) LOOP(narrow_2, S32) QK_NARROW_STEPS(NARROW_LOOP)
#endif
// clang-format on
