// The loops of ele_qmul and ele_qadd. The including file has defined KERNELS and, for its ISA:
//   side, prepare_side(is_signed, zero_point)   what a tensor's type and zero point take in registers
//   centre(bytes, side, to)          the VBYTES differences from the zero point, as four float vectors, in any order
//   multiply_centred(a, b, a_side, b_side, to)  the products of those differences, likewise
//   load_like_centred(floats, to)    with REORDERS: VBYTES floats, in that order
//   pack_result(four, side)          adds the zero point, saturates and restores the order
//   pack_low_halves(four, side)      with ROUNDS_BY_FMA: the same for 16-bit values that include the zero point
// The `plain` flag of these promises int8 without a zero point.
#include "qkernels/qmul.h"

enum { MOST_SPREAD = 2048 };  // multipliers that are put in order at once

typedef struct {
  side result, lhs, rhs;
  vf32 multiplier[2], rounder;
} constants;

typedef struct {
  bool adds, plain, all_unsigned, per_element, rounds_once;
} variant;

// `spread` has the multipliers of these elements, those of the right side MOST_SPREAD later.
QK_INLINE vi32 compute(variant is, const constants *c, vi32 lhs, vi32 rhs, const float *spread) {
  vf32 a[4], b[4];
  if (is.adds) {
    centre(lhs, &c->lhs, a, is.plain);
    centre(rhs, &c->rhs, b, is.plain);
  } else {
    multiply_centred(lhs, rhs, &c->lhs, &c->rhs, a, is.plain);
  }
  vi32 rounded[4];
#ifdef ROUNDS_BY_FMA
  if (is.rounds_once) {
    QK_UNROLL for (int i = 0; i < 4; i++) rounded[i] = (vi32)v_fma(a[i], c->multiplier[0], c->rounder);
    return pack_low_halves(rounded, &c->result, is.plain);
  }
#endif
  QK_UNROLL for (int i = 0; i < 4; i++) {
    vf32 value = a[i] * (is.per_element ? (vf32)v_load(spread + i * LANES) : c->multiplier[0]);
    if (is.adds) value += b[i] * (is.per_element ? (vf32)v_load(spread + MOST_SPREAD + i * LANES) : c->multiplier[1]);
    rounded[i] = v_round(value);
  }
  return pack_result(rounded, &c->result, is.plain);
}

QK_INLINE char *element(const qk_stream *stream, ptrdiff_t row, ptrdiff_t col) {
  return stream->data + row * stream->row_stride + col * stream->step;
}

QK_INLINE void run_row(variant is, const constants *c, const qk_stream *streams, ptrdiff_t row, ptrdiff_t first,
                       ptrdiff_t cols, const float *spread) {
  char *result = element(&streams[QK_QMUL_RESULT], row, first);
  const qk_stream *input = streams + QK_QMUL_LHS;
  const char *lhs = element(&input[0], row, first), *rhs = element(&input[1], row, first);
  vi32 splats[2];
  if (input[0].splat) splats[0] = v_splat(lhs, 1), lhs = (char *)&splats[0];
  if (input[1].splat) splats[1] = v_splat(rhs, 1), rhs = (char *)&splats[1];
  const ptrdiff_t lhs_step = VBYTES * input[0].step, rhs_step = VBYTES * input[1].step;
  ptrdiff_t col = 0;
#define ADVANCE col += VBYTES, lhs += lhs_step, rhs += rhs_step
#define COMPUTE compute(is, c, v_load_once(lhs), v_load_once(rhs), spread + (is.per_element ? col : 0))
  const bool past_cache = qk_streams_row(&streams[QK_QMUL_RESULT], result);
  // So much arithmetic per line keeps the CPU from reaching far ahead by itself, even within the caches.
  const ptrdiff_t lhs_ahead = input[0].ahead ? input[0].ahead : 1024,
                  rhs_ahead = input[1].ahead ? input[1].ahead : 1024;
  // Two vectors side by side keep more of the CPU busy than one long dependency chain.
  for (; col + 2 * VBYTES <= cols; ADVANCE) {
    QK_UNROLL for (int line = 0; line < 2 * VBYTES; line += QK_LINE) {
      __builtin_prefetch(lhs + lhs_ahead + line);
      __builtin_prefetch(rhs + rhs_ahead + line);
    }
    const vi32 earlier = COMPUTE;
    ADVANCE;
    const vi32 later = COMPUTE;
    if (__builtin_expect(past_cache, 0))
      v_stream(result + col - VBYTES, earlier), v_stream(result + col, later);
    else
      v_store(result + col - VBYTES, earlier), v_store(result + col, later);
  }
  if (col + VBYTES <= cols) v_store(result + col, COMPUTE), ADVANCE;
#undef COMPUTE
#undef ADVANCE
  const ptrdiff_t rest = cols - col;
  if (rest)
    v_store_short(result + col,
                  compute(is, c, v_load_short(lhs, rest), v_load_short(rhs, rest), spread + (is.per_element ? col : 0)),
                  rest);
}

#ifndef REORDERS
QK_INLINE void load_like_centred(const char *floats, vi32 to[4]) { memcpy(to, floats, 4 * VBYTES); }
#endif

static void spread_multipliers(float *to, const char *from, ptrdiff_t count) {
  for (ptrdiff_t i = 0; i < count; i += VBYTES) {
    vi32 padded[4];
    if (count - i < VBYTES) v_pad(padded, 4, from + 4 * i, 4 * (count - i));
    load_like_centred(count - i < VBYTES ? (const char *)padded : from + 4 * i, (vi32 *)(to + i));
  }
}

QK_INLINE void run_rows(variant is, const qk_qmul_program *program, const qk_stream *streams, ptrdiff_t rows,
                        ptrdiff_t cols, float *spread) {
#define SIDE(i) prepare_side(!is.all_unsigned && program->is_signed[i], program->zero_point[i])
  constants c = {.result = SIDE(QK_QMUL_RESULT), .lhs = SIDE(QK_QMUL_LHS), .rhs = SIDE(QK_QMUL_RHS)};
#undef SIDE
  const bool flips_result = !is.plain && program->is_signed[QK_QMUL_RESULT];
  c.rounder = v_float(ROUNDER + (float)(program->zero_point[QK_QMUL_RESULT] + 128 * flips_result));
  const qk_stream *multipliers = streams + QK_QMUL_MULTIPLIER;
  for (ptrdiff_t first = 0, width = is.per_element ? MOST_SPREAD : cols; first < cols; first += width)
    for (ptrdiff_t row = 0, count = QK_MIN(width, cols - first); row < rows; row++) {
      for (int i = 0; i <= is.adds; i++) {
        const char *at = element(&multipliers[i], row, first);
        if (!is.per_element) c.multiplier[i] = (vf32)v_splat(at, 4);
        if (is.per_element && (!row || multipliers[i].row_stride))
          spread_multipliers(spread + i * MOST_SPREAD, at, count);
      }
      run_row(is, &c, streams, row, first, count, spread);
    }
}

// One fused multiply-add can scale a product, round it and add the zero point. The specified float32 rounding in
// between matters only to the products nearest a tie. For most multipliers, it or a neighbour gets those right too.
static bool find_fused_multiplier(const qk_qmul_program *program, const qk_stream *stream, float *found) {
#ifdef ROUNDS_BY_FMA
  const vf32 multiplier = (vf32)v_splat(stream->data, 4), reciprocal = 1 / multiplier;
  const int32_t zero_point = program->zero_point[QK_QMUL_RESULT];
  if (stream->row_stride || !(v_abs(multiplier)[0] < 0.49f)) return false;  // the result must fit 16 bits
  for (int attempt = 0; attempt < 3; attempt++) {
    const vf32 candidate = (vf32)((vi32)multiplier + (attempt < 2 ? attempt : -1));
    vi32 agree = v_int(-1);
    vf32 tie;
    for (int i = 0; i < LANES; i++) tie[i] = (float)i - 255.5f;
    for (int i = 0; i < 512; i += LANES, tie += (float)LANES) {
      const vf32 product = v_to_float(v_round(tie * reciprocal));
      const vi32 once = (vi32)v_fma(product, candidate, v_float(ROUNDER + (float)zero_point)) - ROUNDER_BITS;
      agree &= (once == v_round(product * multiplier) + zero_point) | (v_abs(product) > 255 * 255);
    }
    *found = candidate[0];
    if (v_all_differ(agree, 0)) return true;
  }
#endif
  return false;
}

QK_INLINE void run(bool adds, const qk_qmul_program *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  bool plain = true, all_unsigned = true;
  for (int i = 0; i < 3; i++) {
    plain &= program->is_signed[i] && !program->zero_point[i];
    all_unsigned &= !program->is_signed[i];
  }
  _Alignas(QK_LINE) float spread[2 * MOST_SPREAD];
#define RUN(...) run_rows((variant){adds, __VA_ARGS__}, program, streams, rows, cols, spread)
#define BY_TYPES(...) \
  plain ? RUN(true, false, __VA_ARGS__) : all_unsigned ? RUN(false, true, __VA_ARGS__) : RUN(false, false, __VA_ARGS__)
  if (!streams[QK_QMUL_MULTIPLIER].splat)
    BY_TYPES(.per_element = true);
  else if (!adds && rows * cols >= 8192 && find_fused_multiplier(program, &streams[QK_QMUL_MULTIPLIER], spread))
    streams[QK_QMUL_MULTIPLIER].data = (char *)spread, BY_TYPES(.rounds_once = true);
  else
    BY_TYPES(.rounds_once = false);
#undef BY_TYPES
#undef RUN
}

static void multiply(const void *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  run(false, program, streams, rows, cols);
}
static void add(const void *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  run(true, program, streams, rows, cols);
}

const qk_qmul_kernels KERNELS = {multiply, add};
