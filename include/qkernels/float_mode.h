// Results must not depend on the caller's rounding, flush and trap modes, so each call runs in the IEEE default.
#pragma once
#include "qkernels/array.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { QK_DEFAULT_FLOAT_MODE = 0x1f80 };
QK_INLINE uint64_t qk_float_mode(void) { return _mm_getcsr() & ~0x3fu; }  // without the sticky flags
QK_INLINE void qk_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { QK_DEFAULT_FLOAT_MODE = 0 };
QK_INLINE uint64_t qk_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
QK_INLINE void qk_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#include <fenv.h>
enum { QK_DEFAULT_FLOAT_MODE = FE_TONEAREST };
QK_INLINE uint64_t qk_float_mode(void) { return (uint64_t)fegetround(); }
QK_INLINE void qk_set_float_mode(uint64_t mode) { fesetround((int)mode); }
#endif

QK_INLINE uint64_t qk_enter_default_mode(void) {
  const uint64_t callers = qk_float_mode();
  if (callers != QK_DEFAULT_FLOAT_MODE) qk_set_float_mode(QK_DEFAULT_FLOAT_MODE);
  return callers;
}

QK_INLINE void qk_restore_mode(uint64_t callers) {
  if (callers != QK_DEFAULT_FLOAT_MODE) qk_set_float_mode(callers);
}
