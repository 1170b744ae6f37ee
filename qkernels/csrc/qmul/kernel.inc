// The loops of ele_qmul and ele_qadd. The including file has defined KERNELS and, for its ISA:
//   side, prepare_side(is_signed, zero_point)   what a tensor's type and zero point take in registers
//   centre(bytes, side, to)          the VBYTES differences from the zero point, as four float vectors, in any order
//   multiply_centred(a, b, a_side, b_side, to)  the products of those differences, likewise
//   load_like_centred(floats, to)    with REORDERS: VBYTES floats, in that order
//   pack_result(four, side)          adds the zero point, saturates and restores the order
// The `plain` flag of these promises int8 without a zero point. With HAS_SHORTCUTS it has included `shortcuts.inc`.
#include "qkernels/qmul.h"

enum { MOST_SPREAD = 2048 };  // multipliers that are put in order at once

#ifndef HAS_SHORTCUTS
typedef char shortcut;
#define has_shortcut(...) false
#define find_shortcut(...) NULL
#define take_shortcut(...) false
#endif

typedef struct {
  side sides[3];  // indexed as the streams
  vf32 multiplier[2];
  shortcut shortcut;
} constants;

typedef struct {
  bool adds, plain, all_unsigned, per_element, has_shortcut;
} variant;

// `spread` has the multipliers of these elements, those of the right side MOST_SPREAD later.
QK_INLINE vi32 compute(variant is, const constants *c, vi32 lhs, vi32 rhs, const float *spread) {
  vf32 a[4], b[4];
  vi32 rounded[4];
  if (is.has_shortcut &&
      __builtin_expect(take_shortcut(is.adds, &c->shortcut, lhs, rhs, c->sides, is.plain, rounded), 1))
    return rounded[0];
  if (is.adds) {
    centre(lhs, &c->sides[QK_QMUL_LHS], a, is.plain);
    centre(rhs, &c->sides[QK_QMUL_RHS], b, is.plain);
  } else {
    multiply_centred(lhs, rhs, &c->sides[QK_QMUL_LHS], &c->sides[QK_QMUL_RHS], a, is.plain);
  }
  QK_UNROLL for (int i = 0; i < 4; i++) {
    vf32 value = a[i] * (is.per_element ? (vf32)v_load(spread + i * LANES) : c->multiplier[0]);
    if (is.adds) value += b[i] * (is.per_element ? (vf32)v_load(spread + MOST_SPREAD + i * LANES) : c->multiplier[1]);
    rounded[i] = v_round(value);
  }
  return pack_result(rounded, &c->sides[QK_QMUL_RESULT], is.plain);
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
                        ptrdiff_t cols, float *spread, const shortcut *found) {
  constants c;
  QK_UNROLL for (int i = 0; i < 3; i++) c.sides[i] =
      prepare_side(!is.all_unsigned && program->is_signed[i], program->zero_point[i]);
  if (is.has_shortcut) c.shortcut = *found;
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

QK_INLINE void run(bool adds, const qk_qmul_program *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  bool plain = true, all_unsigned = true;
  for (int i = 0; i < 3; i++) {
    plain &= program->is_signed[i] && !program->zero_point[i];
    all_unsigned &= !program->is_signed[i];
  }
  _Alignas(QK_LINE) float spread[2 * MOST_SPREAD];
  const shortcut *found = NULL;
#define RUN(...) run_rows((variant){adds, __VA_ARGS__}, program, streams, rows, cols, spread, found)
#define BY_TYPES(...) \
  plain ? RUN(true, false, __VA_ARGS__) : all_unsigned ? RUN(false, true, __VA_ARGS__) : RUN(false, false, __VA_ARGS__)
  if (!streams[QK_QMUL_MULTIPLIER].splat)
    BY_TYPES(.per_element = true);
  else if (has_shortcut(adds) && rows * cols >= 8192 &&
           (found = find_shortcut(adds, program, &streams[QK_QMUL_MULTIPLIER], plain)))
    BY_TYPES(.has_shortcut = true);
  else
    BY_TYPES(.has_shortcut = false);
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
