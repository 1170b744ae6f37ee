// Element types, and the description of an array that drivers work from.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define QK_INLINE static inline __attribute__((always_inline))
#define QK_UNROLL _Pragma("GCC unroll 32")
#define QK_UNROLL_4 _Pragma("GCC unroll 4")
#define QK_MIN(a, b) ((a) < (b) ? (a) : (b))
#define QK_MAX(a, b) ((a) > (b) ? (a) : (b))

enum { QK_MAX_RANK = 64, QK_LINE = 64, QK_STREAMED_PIECE = 16 };

// Name, bytes, lowest and highest value. The 64-bit types are only ever loaded, and S64 values fit int32.
#define QK_COMMON_TYPES(X) \
  X(F32, 4, 0, 0) \
  X(F16, 2, 0, 0) \
  X(BF16, 2, 0, 0) \
  X(F64, 8, 0, 0) \
  X(S8, 1, INT8_MIN, INT8_MAX) \
  X(U8, 1, 0, UINT8_MAX) \
  X(S16, 2, INT16_MIN, INT16_MAX) \
  X(U16, 2, 0, UINT16_MAX) \
  X(S4, 1, -8, 7) \
  X(U4, 1, 0, 15) \
  X(S32, 4, INT32_MIN, INT32_MAX) \
  X(S64, 8, INT32_MIN, INT32_MAX) \
  X(BOOL, 1, 0, 1)

// Most kernels are compiled for each common type, but only once for all of these.
#define QK_RARE_TYPES(X) \
  X(S2, 1, -2, 1) \
  X(U2, 1, 0, 3) \
  X(E4M3, 1, 0, 0) \
  X(E5M2, 1, 0, 0) \
  X(E2M3, 1, 0, 0) \
  X(E3M2, 1, 0, 0) \
  X(E2M1, 1, 0, 0) \
  X(E8M0, 1, 0, 0)

#define QK_TYPES(X) QK_COMMON_TYPES(X) QK_RARE_TYPES(X)

#define X(name, bytes, low, high) QK_##name,
typedef enum { QK_TYPES(X) QK_NO_TYPE } qk_type;
#undef X

typedef struct {
  int64_t low, high;
} qk_range;

QK_INLINE bool qk_within(qk_range inner, qk_range outer) { return inner.low >= outer.low && inner.high <= outer.high; }
QK_INLINE qk_range qk_union(qk_range a, qk_range b) { return (qk_range){QK_MIN(a.low, b.low), QK_MAX(a.high, b.high)}; }
QK_INLINE bool qk_is_rare(qk_type type) { return type > QK_BOOL && type < QK_NO_TYPE; }
QK_INLINE bool qk_is_small_float(qk_type type) { return type >= QK_E4M3 && type <= QK_E8M0; }
QK_INLINE bool qk_is_float(qk_type type) { return type <= QK_F64 || qk_is_small_float(type); }

// An integer that uses only the low bits of its byte.
QK_INLINE bool qk_is_part_byte(qk_type type) {
  return type == QK_S4 || type == QK_U4 || type == QK_S2 || type == QK_U2;
}

// Tells the compiler that it need not provide for the common types.
QK_INLINE qk_type qk_known_rare(qk_type type) {
  if (!qk_is_rare(type)) __builtin_unreachable();
  return type;
}

QK_INLINE int qk_size(qk_type type) {
#define X(name, bytes, low, high) bytes,
  static const uint8_t sizes[] = {QK_TYPES(X)};
#undef X
  return sizes[type];
}

QK_INLINE qk_range qk_type_range(qk_type type) {
#define X(name, bytes, low, high) {low, high},
  static const qk_range ranges[] = {QK_TYPES(X)};
#undef X
  return ranges[type];
}

// Strides are in bytes. Arrays broadcast against each other from their last axis.
typedef struct {
  char *data;
  ptrdiff_t *shape, *strides;
  int ndim;
  qk_type type;
  bool swapped;  // the other byte order
  bool grouped;  // has one element per group along the job's group axis
} qk_array;

// The stride along the axis `back` places before the last, or 0 where the array is broadcast.
QK_INLINE ptrdiff_t qk_stride(const qk_array *array, int back) {
  const int axis = array->ndim - 1 - back;
  return axis >= 0 && array->shape[axis] != 1 ? array->strides[axis] : 0;
}

QK_INLINE ptrdiff_t qk_ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
QK_INLINE ptrdiff_t qk_round_up(ptrdiff_t a, ptrdiff_t b) { return qk_ceil_div(a, b) * b; }
QK_INLINE ptrdiff_t qk_abs(ptrdiff_t a) { return a < 0 ? -a : a; }
QK_INLINE int32_t qk_saturate(int64_t value) { return (int32_t)QK_MAX(INT32_MIN, QK_MIN(value, INT32_MAX)); }
QK_INLINE int32_t qk_int32_at(const char *address) {
  int32_t value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}
QK_INLINE void qk_prefetch_all(const char *start, ptrdiff_t bytes) {
  for (ptrdiff_t line = 0; line < bytes; line += QK_LINE) __builtin_prefetch(start + line);
}
QK_INLINE char *qk_align(char *address) { return address + -(uintptr_t)address % QK_LINE; }

// Hands out the next part of an allocation.
QK_INLINE void *qk_take(char **next, ptrdiff_t bytes) {
  char *taken = *next;
  *next += bytes;
  return taken;
}
