#include "random.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "check.h"
#include "numbers.h"

static uint64_t state;

// A linear congruential generator, of which only the top bits are good enough to use.
static uint32_t next_word(void) {
  const uint64_t multiplier = 6364136223846793005u;
  state = state * multiplier + 1;
  return (uint32_t)(state >> 32);
}

void seed_random(uint64_t seed, const char *name) {
  state = seed;
  for (; *name; name++) state ^= next_word() + (uint8_t)*name;
}

uint64_t random_bits(void) {
  const uint64_t high = next_word();
  return high << 32 | next_word();
}

int64_t random_between(int64_t lowest, int64_t highest) {
  return lowest + (int64_t)(random_bits() % (uint64_t)(highest - lowest + 1));
}

double random_real(double lowest, double highest) { return lowest + (highest - lowest) * next_word() * 0x1p-32; }

bool one_in(int odds) { return !is_timing() && next_word() <= UINT32_MAX / odds; }

void fill_with_bytes(void *to, ptrdiff_t bytes) {
  for (ptrdiff_t i = 0; i < bytes; i++) ((uint8_t *)to)[i] = (uint8_t)(next_word() >> 24);
}

static double ordinary_float(void) {
  enum { LOWEST_EXPONENT = -4, HIGHEST_EXPONENT = 8 };
  const int exponent = (int)random_between(LOWEST_EXPONENT, HIGHEST_EXPONENT);
  return ldexp(random_real(-1, 1), exponent);
}

// Of every magnitude, since most 32-bit integers would only saturate.
static double ordinary_integer(qk_type type) {
  const qk_range range = qk_type_range(type);
  const int64_t any = random_between(range.low, range.high);
  return (double)(qk_size(type) < 4 ? any : any >> random_between(0, 31));
}

// These are where a conversion or a range changes its behaviour. Their neighbours are drawn too.
static float extreme_float(void) {
  static const float EDGES[] = {
      0,         0.5f,      1,           INFINITY,  NAN,                                // of all arithmetic
      FLT_MIN,   FLT_MAX,   0x1p-149f,                                                  // of float32
      0x1p-25f,  0x1p-24f,  0x1p-14f,    65504,     65520,     0x1.002p0f, 0x1.006p0f,  // of float16, and its ties
      0x1p-134f, 0x1p-133f, 0x1.ffp127f, 0x1.01p0f, 0x1.03p0f,                          // of bfloat16, and its ties
      127.5f,    128.5f,    255.5f,      32767.5f,  65535.5f,  0x1p22f,    0x1p23f,
      0x1p24f,   0x1p31f,   0x1p32f,  // of integers
  };
  const float edge = EDGES[random_between(0, COUNT_OF(EDGES) - 1)];
  const float tie = random_between(0, UINT8_MAX) + 0.5f;
  float value = one_in(4) ? tie : edge;
  if (one_in(3)) value = nextafterf(value, one_in(2) ? 0 : INFINITY);
  return one_in(2) ? value : -value;
}

// Around a power of two, or, once it has saturated, at a limit of the type.
static double extreme_integer(qk_type type) {
  const int bits = QK_MIN(8 * qk_size(type), 32);
  const double power = ldexp(1, (int)random_between(0, bits));
  const double centre = one_in(2) ? power : -power;
  return centre + random_between(-1, 1);
}

static void draw_element(void *to, qk_type type, bool is_extreme) {
  const bool any_bits_are_valid = type != QK_S64;
  if (!is_extreme) {
    store_element(to, type, qk_is_float(type) ? ordinary_float() : ordinary_integer(type));
  } else if (any_bits_are_valid && one_in(3)) {
    fill_with_bytes(to, qk_size(type));
  } else {
    store_element(to, type, qk_is_float(type) ? extreme_float() : extreme_integer(type));
  }
}

void fill_with_elements(void *to, qk_type type, ptrdiff_t count) {
  enum { OFTEN = 2, RARELY = 200 };
  const bool has_extremes = one_in(2);
  const int odds = one_in(2) ? OFTEN : RARELY;
  for (ptrdiff_t i = 0; i < count; i++)
    draw_element((char *)to + i * qk_size(type), type, has_extremes && one_in(odds));
}

float random_scale(void) {
  enum { LOWEST_USUAL = -6, HIGHEST_USUAL = 1, LOWEST = -140, HIGHEST = 126 };
  const int exponent =
      (int)(one_in(50) ? random_between(LOWEST, HIGHEST) : random_between(LOWEST_USUAL, HIGHEST_USUAL));
  const float scale = (float)ldexp(one_in(8) ? 1 : random_real(1, 2), exponent);
  return one_in(20) ? -scale : scale;
}
