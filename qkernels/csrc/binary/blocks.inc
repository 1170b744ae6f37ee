// What the interpreter and the fused loops both do to several vectors at once.

#define LANES_AT(i, type) load_lanes(at + (i) * LANES * qk_size(type), type)

QK_INLINE vi32 pack_vector(const vi32 *value, qk_type type, bool top_halves) {
  return top_halves ? v_pack_top_halves(value, type == QK_S8) : pack_lanes(value, type);
}

QK_INLINE void store_block(char *to, const vi32 *value, int vectors, qk_type type, bool past_cache, bool top_halves) {
  const int per_store = 4 / qk_size(type);
  vectors /= per_store;
  EACH(i) {
    const vi32 packed = pack_vector(value + i * per_store, type, top_halves);
    past_cache ? v_stream(to + i * VBYTES, packed) : v_store(to + i * VBYTES, packed);
  }
}

// Quantizing to 8 bits without dividing. A product with the reciprocal gives value / scale + zero_point + 1/2 in fixed
// point with 16 fraction bits. So its whole part is the answer, unless it is next to a tie; only then do we divide.
// NaN comes that way too. Short of saturation, the reciprocal is off by under 1 unit and the true quotient by 1/2.
// One more unit makes the tie odd, and then rounding to even leaves such values within 1 of it.
typedef struct {
  vf32 scale, factor, addend;
  vi32 zero_point;
} quantizer;

enum { TIE_WINDOW = 4 };  // units

QK_INLINE quantizer prepare_quantizer(vf32 scale, vi32 zero_point) {
  // Outside 2^-100 to 2^100 the factor would be infinite or subnormal; NaN sends everything to the division.
  const vi32 unusable = (vu32)v_abs(scale) - (27 << 23) > 200u << 23;
  return (quantizer){scale, (vf32)((vi32)(0x1p16f / scale) | unusable), v_to_float(zero_point * 0x10000 + 0x8001),
                     zero_point};
}

QK_INLINE vi32 quantize_exactly(vi32 value, vf32 scale, vi32 zero_point) {
  return add_small_i(v_round_small((vf32)value / scale), zero_point);
}

// Gives the codes in the top halves of their lanes. Returns false if it is too close to call.
QK_INLINE bool estimate_four(const vi32 *value, const vf32 factor[4], const vf32 addend[4], int window, vi32 *fixed) {
  QK_UNROLL for (int i = 0; i < 4; i++) fixed[i] = v_round(v_fma((vf32)value[i], factor[i], addend[i]));
  const vi32 least = v_min_U16(v_min_U16(fixed[0], fixed[1]), v_min_U16(fixed[2], fixed[3]));
  return __builtin_expect(v_all_have(least, 0x10000 - window), 1);
}

QK_INLINE vi32 to_top_half(vi32 code) { return shl_small_i(v_clamp(code, INT16_MIN, INT16_MAX), v_int(16)); }

// Leaves the codes in the top halves of their lanes.
QK_INLINE void quantize_four(vi32 *value, const quantizer *q) {
  const vf32 factor[4] = {q->factor, q->factor, q->factor, q->factor},
             addend[4] = {q->addend, q->addend, q->addend, q->addend};
  vi32 fixed[4];
  if (!estimate_four(value, factor, addend, TIE_WINDOW, fixed))
    QK_UNROLL for (int i = 0; i < 4; i++) fixed[i] = to_top_half(quantize_exactly(value[i], q->scale, q->zero_point));
  QK_UNROLL for (int i = 0; i < 4; i++) value[i] = fixed[i];
}

// With a scale for each element, and the rest from `q`. `factors` are those of the scales, or NULL.
// The vectors are `apart` elements from each other.
QK_INLINE void quantize_four_by_element(vi32 *value, const char *scales, const float *factors, int apart,
                                        const quantizer *q) {
  enum { vectors = 4 };
  const vf32 centred = factors ? q->addend : q->addend + 3;  // an estimated quotient needs twice the window
  const vf32 addend[4] = {centred, centred, centred, centred};
  vi32 dividend[4], fixed[4];
  vf32 factor[4];
  EACH(i) dividend[i] = value[i], factor[i] = v_float(0x1p16f);
  if (factors) {
    EACH(i) factor[i] = (vf32)v_load(factors + i * apart);
  } else {
    EACH(i) dividend[i] = (vi32)v_estimate_quotient((vf32)value[i], (vf32)v_load(scales + 4 * i * apart));
  }
  if (!estimate_four(dividend, factor, addend, factors ? TIE_WINDOW : 2 * TIE_WINDOW, fixed))
    EACH(i) fixed[i] = to_top_half(quantize_exactly(value[i], (vf32)v_load(scales + 4 * i * apart), q->zero_point));
  EACH(i) value[i] = fixed[i];
}

// Where a conversion that fails gives INT32_MIN, one look for that is cheaper than guarding four conversions.
QK_INLINE void round_four(vi32 *value) {
#ifdef ROUND_FAILS_TO_LOWEST
  vi32 rounded[4];
  QK_UNROLL for (int i = 0; i < 4; i++) rounded[i] = v_round((vf32)value[i]);
  if (__builtin_expect(v_all_differ(v_min(v_min(rounded[0], rounded[1]), v_min(rounded[2], rounded[3])), INT32_MIN),
                       1)) {
    QK_UNROLL for (int i = 0; i < 4; i++) value[i] = rounded[i];
    return;
  }
#endif
  QK_UNROLL for (int i = 0; i < 4; i++) value[i] = round_f((vf32)value[i]);
}
