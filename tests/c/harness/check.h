// Named checks. A check repeats a trial, which draws a case, runs a kernel on it and compares with plain C.
#pragma once
#include "qkernels/array.h"

#define PRINTF_LIKE(position) __attribute__((format(printf, position, position + 1)))
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

// `subject` is whatever the family needs, such as the kernel and a type.
typedef void trial_function(const void *subject);

// Runs trials until one fails, unless the name is not asked for. The name and the seed alone decide their cases.
PRINTF_LIKE(4) void check(trial_function *trial, const void *subject, int trials, const char *name, ...);

// Adds to what is printed if this trial fails or crashes.
PRINTF_LIKE(1) void describe(const char *format, ...);

// Only a check's first failure is printed, so a trial may go on after it.
PRINTF_LIKE(1) void fail(const char *format, ...);

// Counts from 0 in each check.
int trial_number(void);

// With --bench, a check that has passed gets one more trial, which should be a typical case that fits the caches.
bool is_timing(void);

// Makes the call. In a timing trial it then repeats it, and prints the time per element.
void call_kernel(void (*call)(const void *arguments), const void *arguments, ptrdiff_t elements);

// The rest is for main.c.

typedef struct {
  const char *pattern;  // an extended regular expression, to find in "back end/family/name"
  uint64_t seed;
  bool benchmarks;
} check_options;

bool start_checks(check_options options);  // false if the pattern is malformed
void start_family(const char *backend, const char *family);
void end_family(void);
bool end_checks(void);  // whether some ran, and all passed
