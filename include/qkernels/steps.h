// The table of steps. binary/steps.inc and binary/functions.inc define <name>_i and <name>_f for each row.
#pragma once
#include "qkernels/small_floats.h"

// Name, number of operands, and how the step runs on an integer and on a float value:
// LIGHT stays in registers, HEAVY loops over the block out of line, NONE does not exist, and the graph
// builds one that is in PARTS from other steps.
#define QK_PUBLIC_STEPS(X) \
  X(add, 1, LIGHT, LIGHT) \
  X(sub, 1, LIGHT, LIGHT) \
  X(mul, 1, HEAVY, LIGHT) \
  X(div, 1, NONE, LIGHT) \
  X(min, 1, LIGHT, LIGHT) \
  X(max, 1, LIGHT, LIGHT) \
  X(rsub, 1, HEAVY, LIGHT) \
  X(rdiv, 1, NONE, LIGHT) \
  X(prelu, 1, HEAVY, LIGHT) \
  X(eq, 1, LIGHT, LIGHT) \
  X(ne, 1, LIGHT, LIGHT) \
  X(lt, 1, LIGHT, LIGHT) \
  X(le, 1, LIGHT, LIGHT) \
  X(gt, 1, LIGHT, LIGHT) \
  X(ge, 1, LIGHT, LIGHT) \
  X(and, 1, LIGHT, NONE) \
  X(or, 1, LIGHT, NONE) \
  X(xor, 1, LIGHT, NONE) \
  X(shl, 1, HEAVY, NONE) \
  X(shr, 1, HEAVY, NONE) \
  X(shr_half_up, 1, HEAVY, NONE) \
  X(shr_half_away, 1, HEAVY, NONE) \
  X(shr_half_even, 1, HEAVY, NONE) \
  X(wrap, 1, LIGHT, NONE) \
  X(relu, 0, LIGHT, LIGHT) \
  X(abs, 0, LIGHT, LIGHT) \
  X(neg, 0, LIGHT, LIGHT) \
  X(square, 0, HEAVY, LIGHT) \
  X(round, 0, NONE, LIGHT) \
  X(round_half_away, 0, NONE, PARTS) \
  X(round_half_up, 0, NONE, PARTS) \
  X(floor, 0, NONE, PARTS) \
  X(ceil, 0, NONE, PARTS) \
  X(trunc, 0, NONE, PARTS) \
  X(sqrt, 0, NONE, HEAVY) \
  X(exp, 0, NONE, HEAVY) \
  X(log, 0, NONE, HEAVY) \
  X(tanh, 0, NONE, HEAVY) \
  X(erf, 0, NONE, HEAVY) \
  X(sigmoid, 0, NONE, HEAVY) \
  X(silu, 0, NONE, HEAVY) \
  X(gelu, 0, NONE, HEAVY) \
  X(gelu_tanh, 0, NONE, HEAVY) \
  X(elu, 0, NONE, HEAVY) \
  X(softplus, 0, NONE, HEAVY) \
  X(mish, 0, NONE, HEAVY) \
  X(hardsigmoid, 0, NONE, HEAVY) \
  X(hardswish, 0, NONE, HEAVY)

// For each small float, one step gives a value's code, and one gives the value that this code stands for.
#define QK_ENCODING_STEP(type, exponent_bits, mantissa_bits, largest, nan, X) X(encode_##type, 0, NONE, HEAVY)
#define QK_THROUGH_STEP(type, exponent_bits, mantissa_bits, largest, nan, X) X(through_##type, 0, NONE, HEAVY)

// Steps that users do not spell this way.
#define QK_INNER_STEPS(X) \
  X(flip, 1, NONE, LIGHT) \
  X(where, 1, LIGHT, LIGHT) \
  X(rescale_single, 3, HEAVY, NONE) \
  X(rescale_double, 3, HEAVY, NONE) \
  X(rescale_double_up, 3, HEAVY, NONE) \
  X(rescale_half_even, 3, HEAVY, NONE) \
  X(rescale_floor, 3, HEAVY, NONE) \
  X(high_single, 1, LIGHT, NONE) \
  X(high_double, 1, LIGHT, NONE) \
  X(high_double_up, 1, LIGHT, NONE) \
  X(finish_shift, 1, LIGHT, NONE) \
  X(to_float, 0, LIGHT, NONE) \
  X(to_odd_float, 0, HEAVY, NONE) \
  X(compare_float, 1, HEAVY, NONE) \
  X(add_to_float, 1, HEAVY, NONE) \
  X(sub_to_float, 1, HEAVY, NONE) \
  X(add_wrapped, 1, LIGHT, NONE) \
  X(add_small, 1, LIGHT, NONE) \
  X(sub_small, 1, LIGHT, NONE) \
  X(mul_small, 1, LIGHT, NONE) \
  X(shl_small, 1, LIGHT, NONE) \
  X(shr_small, 1, LIGHT, NONE) \
  X(shl_forward, 1, HEAVY, NONE) \
  X(whole_nearest, 0, NONE, HEAVY) \
  X(whole_half_away, 0, NONE, LIGHT) \
  X(whole_half_up, 0, NONE, LIGHT) \
  X(whole_floor, 0, NONE, LIGHT) \
  X(whole_ceil, 0, NONE, LIGHT) \
  X(whole_trunc, 0, NONE, LIGHT) \
  X(through_float16, 0, NONE, HEAVY) \
  X(through_bfloat16, 0, NONE, HEAVY) \
  QK_SMALL_FLOATS(QK_ENCODING_STEP, X) \
  QK_SMALL_FLOATS(QK_THROUGH_STEP, X) \
  X(round_small, 0, NONE, LIGHT) \
  X(round_and_add, 1, NONE, HEAVY)

#define QK_STEPS(X) QK_PUBLIC_STEPS(X) QK_INNER_STEPS(X)

// The commonest float steps also read these types straight from an array.
#define QK_WIDENING_TYPES(X, name) X(name, F16) X(name, BF16) X(name, S8) X(name, U8) X(name, S32)
#define QK_WIDENING_STEPS(X) QK_WIDENING_TYPES(X, add) QK_WIDENING_TYPES(X, sub) QK_WIDENING_TYPES(X, mul)

// Steps that also exist in 8- and 16-bit lanes, where adding and subtracting saturate.
#define QK_NARROW_ARITHMETIC(X, type) X(add, type) X(sub, type) X(min, type) X(max, type)
#define QK_NARROW_COMPARISONS(X, type) X(eq, type) X(ne, type) X(lt, type) X(le, type) X(gt, type) X(ge, type)
#define QK_NARROW_LOGIC(X, type) X(and, type) X(or, type) X(xor, type)
#define QK_NARROW_STEPS(X) \
  QK_NARROW_ARITHMETIC(X, S8) QK_NARROW_ARITHMETIC(X, U8) QK_NARROW_ARITHMETIC(X, S16) QK_NARROW_ARITHMETIC(X, U16) \
  QK_NARROW_COMPARISONS(X, S8) QK_NARROW_COMPARISONS(X, U8) \
  QK_NARROW_LOGIC(X, U8) QK_NARROW_LOGIC(X, U16) QK_NARROW_LOGIC(X, BOOL) X(where, U8)

// How a float becomes whole. The steps from `round` on, and those from `whole_nearest` on, have this order.
typedef enum { QK_HALF_EVEN, QK_HALF_AWAY, QK_HALF_UP, QK_FLOOR, QK_CEIL, QK_TRUNC } qk_rounding;

// How a product in fixed point does, in the order of the steps from `rescale_single` on.
typedef enum { QK_SINGLE, QK_DOUBLE, QK_DOUBLE_UP, QK_EXACT_HALF_EVEN, QK_EXACT_FLOOR } qk_fixed_rounding;
