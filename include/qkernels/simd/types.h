// What every vocabulary shares. The including header has defined VBYTES.
// Arithmetic, shifts and comparisons are the compiler's vector operators; a comparison gives lanes of 0 or -1.
#pragma once
#include <string.h>

#include "qkernels/array.h"

enum { LANES = VBYTES / 4 };

#define VECTOR(element, count) element __attribute__((vector_size(sizeof(element) * (count))))
typedef VECTOR(float, LANES) vf32;
typedef VECTOR(int64_t, LANES / 2) vi64;
typedef VECTOR(uint64_t, LANES / 2) vu64;
typedef VECTOR(int32_t, LANES) vi32;
typedef VECTOR(uint32_t, LANES) vu32;
typedef VECTOR(int16_t, LANES * 2) vi16;
typedef VECTOR(uint16_t, LANES * 2) vu16;
typedef VECTOR(int8_t, LANES * 4) vi8;
typedef VECTOR(uint8_t, LANES * 4) vu8;
typedef vi32 vi32_anywhere __attribute__((aligned(1), may_alias));

// Unrolls over the `vectors` of a block, which must be a constant in scope.
#define EACH(i) QK_UNROLL for (int i = 0; i < vectors; i++)

QK_INLINE vi32 v_load(const void *from) { return *(const vi32_anywhere *)from; }
// For a vector with several uses, each of which GCC would give a load of its own.
QK_INLINE vi32 v_load_once(const void *from) {
  vi32 v = v_load(from);
#ifdef __x86_64__
  __asm__("" : "+v"(v));
#endif
  return v;
}
QK_INLINE void v_store(void *to, vi32 v) { *(vi32_anywhere *)to = v; }
QK_INLINE vi32 v_int(int32_t value) { return (vi32){0} + value; }
QK_INLINE vf32 v_float(float value) { return value - (vf32){0}; }  // subtracting keeps -0.0
QK_INLINE vf32 v_to_float(vi32 v) { return __builtin_convertvector(v, vf32); }
QK_INLINE vf32 v_abs(vf32 v) { return (vf32)((vi32)v & INT32_MAX); }

// The element of `size` bytes at `from`, in every position.
QK_INLINE vi32 v_splat(const void *from, int size) {
#define SPLAT(type, vector) \
  { \
    type value; \
    memcpy(&value, from, sizeof value); \
    return (vi32)((vector){0} + value); \
  }
  if (size == 4) SPLAT(int32_t, vi32)
  if (size == 1) SPLAT(int8_t, vi8)
  if (size == 2) SPLAT(int16_t, vi16)
  SPLAT(int64_t, vi64)
#undef SPLAT
}

// Adding this to a float below 2^22 rounds it to an integer, which then sits in the low bits.
#define ROUNDER 0x1.8p23f
enum { ROUNDER_BITS = 0x4b400000 };

// Keeps a sum in a register, and its updates in order. Left to itself, the compiler regroups the unrolled products,
// or holds a sum in two types at once, and then spills.
#if defined(__x86_64__)
#define PIN(sum) __asm__ volatile("" : "+v"(sum))
#elif defined(__aarch64__)
#define PIN(sum) __asm__ volatile("" : "+w"(sum))
#else
#define PIN(sum)
#endif

// Hides a pointer's value, so that the compiler steps it instead of keeping every address that it will have.
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))
