// Seeded random numbers and elements.
#pragma once
#include "qkernels/array.h"

void seed_random(uint64_t seed, const char *name);

uint64_t random_bits(void);
int64_t random_between(int64_t lowest, int64_t highest);
double random_real(double lowest, double highest);

// Never in a timing trial, so put the unusual case behind it.
bool one_in(int odds);

void fill_with_bytes(void *to, ptrdiff_t bytes);

// Some calls give only ordinary values, because a kernel leaves its fast path for a single NaN. Others mix in few or
// many extreme ones: limits, infinities, NaNs, subnormals, ties and any bits at all.
void fill_with_elements(void *to, qk_type type, ptrdiff_t count);

// Finite and not 0. Most suit ordinary values, some are powers of two, and a few are negative, tiny or huge.
float random_scale(void);
