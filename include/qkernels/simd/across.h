// Reductions across the lanes of many vectors at once. Include a vocabulary first.
#pragma once

typedef enum { LARGEST, INTEGER_SUM, FLOAT_SUM } reduction;

QK_INLINE vi32 combine(reduction how, vi32 a, vi32 b) {
  return how == LARGEST ? v_max(a, b) : how == INTEGER_SUM ? a + b : (vi32)((vf32)a + (vf32)b);
}

QK_INLINE vi32 combine_zipped(reduction how, vi32 a, vi32 b, int size) {
  return combine(how, v_zip_low(a, b, size), v_zip_high(a, b, size));
}

// Lane i of each 16 bytes of the result has a part of the reduction of vector i.
QK_INLINE vi32 reduce_four(reduction how, const vi32 vectors[4]) {
  const vi32 first_two = combine_zipped(how, vectors[0], vectors[1], 4);
  const vi32 last_two = combine_zipped(how, vectors[2], vectors[3], 4);
  return combine_zipped(how, first_two, last_two, 8);
}

// Finishes LANES / 4 of those.
QK_INLINE vi32 join_fours(reduction how, const vi32 *fours) {
  vi32 result = v_load_apart((const char *)fours, VBYTES);
  QK_UNROLL for (int part = 16; part < VBYTES; part += 16) {
    result = combine(how, result, v_load_apart((const char *)fours + part, VBYTES));
  }
  return result;
}

// Reduces each of LANES vectors to a lane of one. Together, that takes a tenth of the time that one by one would.
QK_INLINE vi32 reduce_across(reduction how, const vi32 *vectors, int count) {
  vi32 fours[LANES / 4] = {0};
  for (int i = 0; i < count; i += 4) fours[i / 4] = reduce_four(how, vectors + i);
  return join_fours(how, fours);
}
