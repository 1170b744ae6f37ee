// The ops of the vocabulary, one a line, and what scalar.h says of each. A line is one of:
//
//   LANEWISE(from, to, op, claim)  `op` takes the vectors a, b and c, with lanes of type `from`. `claim` must hold in
//                                  each lane, where a, b and c are that lane's inputs, and `got` is its result.
//   LOAD(type, op)                 `op` widens the LANES elements at `from`.
//   PACK(from, to, op)             `op` narrows the vectors `v`, rounding half to even and saturating.
//   OTHER(op, trial)               `trial` is a function in across.inc or memory.inc.

// Integers.
LANEWISE(S32, S32, v_select(a < 0, b, c), got == (a < 0 ? b : c))
LANEWISE(S32, S32, v_min(a, b), got == QK_MIN(a, b))
LANEWISE(S32, S32, v_max(a, b), got == QK_MAX(a, b))
LANEWISE(S32, S32, v_max_unsigned(a, b), got == ((uint32_t)a > (uint32_t)b ? a : b))
LANEWISE(S32, S32, v_clamp(a, -100, 1000), got == QK_MIN(QK_MAX(a, -100), 1000))
LANEWISE(S32, S32, v_add_small(a, b), got == a + b || converted(a + b, QK_S32) != a + b)
LANEWISE(S32, S32, v_add_saturated(a, b), got == converted(a + b, QK_S32))
LANEWISE(S32, S32, v_sub_saturated(a, b), got == converted(a - b, QK_S32))

// Integers in narrow lanes.
LANEWISE(S8, S8, v_add_S8(a, b), got == converted(a + b, QK_S8))
LANEWISE(S8, S8, v_sub_S8(a, b), got == converted(a - b, QK_S8))
LANEWISE(S8, S8, v_min_S8(a, b), got == QK_MIN(a, b))
LANEWISE(S8, S8, v_max_S8(a, b), got == QK_MAX(a, b))
LANEWISE(U8, U8, v_add_U8(a, b), got == converted(a + b, QK_U8))
LANEWISE(U8, U8, v_sub_U8(a, b), got == converted(a - b, QK_U8))
LANEWISE(U8, U8, v_min_U8(a, b), got == QK_MIN(a, b))
LANEWISE(U8, U8, v_max_U8(a, b), got == QK_MAX(a, b))
LANEWISE(S16, S16, v_add_S16(a, b), got == converted(a + b, QK_S16))
LANEWISE(S16, S16, v_sub_S16(a, b), got == converted(a - b, QK_S16))
LANEWISE(S16, S16, v_min_S16(a, b), got == QK_MIN(a, b))
LANEWISE(S16, S16, v_max_S16(a, b), got == QK_MAX(a, b))
LANEWISE(U16, U16, v_add_U16(a, b), got == converted(a + b, QK_U16))
LANEWISE(U16, U16, v_sub_U16(a, b), got == converted(a - b, QK_U16))
LANEWISE(U16, U16, v_min_U16(a, b), got == QK_MIN(a, b))
LANEWISE(U16, U16, v_max_U16(a, b), got == QK_MAX(a, b))

// Floats.
LANEWISE(F32, F32, v_abs(a), is_same(got, fabsf(a)))
LANEWISE(F32, F32, v_sqrt(a), is_same(got, sqrtf(a)))
LANEWISE(F32, F32, v_fma(a, b, c), is_same(got, fmaf(a, b, c)) || is_same(got, (a * b) + c))
LANEWISE(F32, F32, v_select_f(a < 0, b, c), is_same(got, a < 0 ? b : c))
LANEWISE(F32, F32, v_at_least(a, b), isnan(b) || is_equal(got, a < b ? b : a))
LANEWISE(F32, F32, v_at_most(a, b), isnan(b) || is_equal(got, a > b ? b : a))
LANEWISE(F32, F32, v_min_f(a, b), is_equal(got, isunordered(a, b) ? NAN : fminf(a, b)))
LANEWISE(F32, F32, v_max_f(a, b), is_equal(got, isunordered(a, b) ? NAN : fmaxf(a, b)))
LANEWISE(F32, F32, v_estimate_quotient(a, b), estimates_quotient(got, a, b))
OTHER(v_scale, scale_trial)

// Between integers and floats.
LANEWISE(S32, F32, v_to_float(a), got == (float)a)
LANEWISE(S32, F32, lanes_as_float(a, QK_S32), got == (float)a)
LANEWISE(F32, F32, lanes_as_float((vi32)a, QK_F16), is_same(got, a))
LANEWISE(F32, S32, v_round(a), is_rounded(got, a))
LANEWISE(F32, F32, v_floor(a), is_same(got, floorf(a)))
LANEWISE(F32, S32, v_round_small(a), is_rounded_if_small(got, a))
LANEWISE(F32, S32, v_round_saturated(a), got == converted(a, QK_S32))
OTHER(v_byte_as_float, byte_as_float_trial)

// Widening loads.
LOAD(S8, v_load_s8(from))
LOAD(U8, v_load_u8(from))
LOAD(S16, v_load_s16(from))
LOAD(U16, v_load_u16(from))
LOAD(F16, v_load_f16(from))
LOAD(E5M2, v_load_as_f16(from, 8, UINT16_MAX))
LOAD(BF16, v_load_bf16(from))
OTHER(load_lanes, load_lanes_trial)
OTHER(load_some_lanes, load_some_lanes_trial)
OTHER(splat_lanes, splat_lanes_trial)

// Packs.
PACK(S32, S8, v_pack_s8(v))
PACK(S32, U8, v_pack_u8(v))
PACK(S32, S16, v_pack_s16(v[0], v[1]))
PACK(S32, U16, v_pack_u16(v[0], v[1]))
PACK(F32, F16, v_pack_f16((vf32)v[0], (vf32)v[1]))
PACK(F32, BF16, v_pack_bf16((vf32)v[0], (vf32)v[1]))
PACK(S32, S8, pack_lanes(v, QK_S8))
PACK(S32, U8, pack_lanes(v, QK_U8))
PACK(S32, S16, pack_lanes(v, QK_S16))
PACK(S32, U16, pack_lanes(v, QK_U16))
PACK(S32, S32, pack_lanes(v, QK_S32))
PACK(F32, F16, pack_lanes(v, QK_F16))
PACK(F32, BF16, pack_lanes(v, QK_BF16))
OTHER(v_pack_top_halves, pack_top_halves_trial)

// Across lanes.
OTHER(v_int, int_trial)
OTHER(v_float, float_trial)
#ifndef OWN_TESTS
OTHER(v_all, all_trial)
#endif
OTHER(v_all_differ, all_differ_trial)
OTHER(v_all_have, all_have_trial)
OTHER(v_largest, largest_trial)
OTHER(v_sum, sum_trial)
OTHER(v_sum_f, float_sum_trial)
OTHER(v_mul_even, mul_even_trial)
OTHER(v_zip_low, zip_low_trial)
OTHER(v_zip_high, zip_high_trial)
OTHER(v_interleave, interleave_pieces_trial)
OTHER(v_permute, permute_trial)
OTHER(v_transpose_squares, transpose_squares_trial)
OTHER(v_lookup, lookup_trial)
OTHER(v_shuffle_bytes, shuffle_bytes_trial)
OTHER(v_look_up_lanes, look_up_lanes_trial)

// Memory.
OTHER(v_load, load_trial)
OTHER(v_load_once, load_once_trial)
OTHER(v_store, store_trial)
OTHER(v_stream, stream_trial)
OTHER(v_splat, splat_trial)
OTHER(v_load_apart, load_apart_trial)
OTHER(v_store_apart, store_apart_trial)
OTHER(v_load_short, load_short_trial)
OTHER(v_store_short, store_short_trial)
OTHER(v_copy_short, copy_short_trial)
OTHER(v_copy, copy_trial)
OTHER(v_pad, pad_trial)
OTHER(store_some_lanes, store_some_lanes_trial)
#ifdef PICK_BYTES
OTHER(v_pick, pick_trial)
#endif
