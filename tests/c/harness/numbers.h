// Elements as doubles, which hold them all exactly. None of this uses the library's own conversions.
#pragma once
#include "qkernels/array.h"

const char *type_name(qk_type type);

uint32_t bits_of(float value);
float float_of(uint32_t bits);

double load_element(const void *from, qk_type type);

// Rounds half to even. To an integer type it saturates, and NaN becomes 0.
void store_element(void *to, qk_type type, double value);

// What storing and loading the value would give.
double converted(double value, qk_type type);

// What a 32-bit lane holds of an element.
double load_lane(const void *from, qk_type type);

// The code for a value, before it saturates to its own type.
double quantized(float value, float scale, double zero_point);

// All NaNs are the same, and the two zeros are not.
bool is_same(double a, double b);

// Whether an element has the bits that storing `want` would give it, or both are NaN.
bool holds(const void *element, qk_type type, double want);
