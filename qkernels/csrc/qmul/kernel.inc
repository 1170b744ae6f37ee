// The loops of ele_qmul and ele_qadd. The including file has defined KERNELS and, for its ISA:
//   side, prepare_side(is_signed, zero_point)   what a tensor's type and zero point take in registers
//   centre(bytes, side, to)          the VBYTES differences from the zero point, as four float vectors, in any order
//   multiply_centred(a, b, a_side, b_side, to)  the products of those differences, likewise
//   pack_result(four, side)          adds the zero point and saturates
// Unless the order is that of the elements, it has defined REORDERS and:
//   load_like_centred(floats, to)    VBYTES floats, in that order
//   undo_order(bytes)                bytes that come out of `centre` in the order of the elements
//   restore_order(packed, undone)    finishes `pack_result`
// The `plain` flag of these promises int8 without a zero point. With HAS_SHORTCUTS it has included `shortcuts.inc`.
#include "qkernels/qmul.h"

#ifdef REORDERS
enum { MOST_SPREAD = 4096 };  // multipliers that are put in order once, for all rows
#else
enum { MOST_SPREAD = 0 };
#define load_like_centred(...)
#define undo_order(bytes) bytes
#define restore_order(packed, undone) packed
#endif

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

// Where the multipliers are: one for the row, or one per element in the stream or, spread, in `centre`'s order.
typedef enum { CONSTANT, BY_SHORTCUT, STREAMED, SPREAD } scaling;

typedef struct {
  bool adds, plain, all_unsigned;
  scaling scaling;
} variant;

// `factors` point to the multipliers of these elements, if they vary.
QK_INLINE vi32 compute(variant is, const constants *c, vi32 lhs, vi32 rhs, const char *const factors[2]) {
  vf32 a[4], b[4];
  vi32 rounded[4];
  if (is.scaling == BY_SHORTCUT &&
      __builtin_expect(take_shortcut(is.adds, &c->shortcut, lhs, rhs, c->sides, is.plain, rounded), 1))
    return rounded[0];
  if (is.scaling == STREAMED) lhs = undo_order(lhs), rhs = undo_order(rhs);
  if (is.adds) {
    centre(lhs, &c->sides[QK_QMUL_LHS], a, is.plain);
    centre(rhs, &c->sides[QK_QMUL_RHS], b, is.plain);
  } else {
    multiply_centred(lhs, rhs, &c->sides[QK_QMUL_LHS], &c->sides[QK_QMUL_RHS], a, is.plain);
  }
#define FACTOR(side) (is.scaling >= STREAMED ? (vf32)v_load(factors[side] + i * VBYTES) : c->multiplier[side])
  QK_UNROLL for (int i = 0; i < 4; i++) rounded[i] =
      v_round(is.adds ? a[i] * FACTOR(0) + b[i] * FACTOR(1) : a[i] * FACTOR(0));
#undef FACTOR
  return restore_order(pack_result(rounded, &c->sides[QK_QMUL_RESULT], is.plain), is.scaling == STREAMED);
}

QK_INLINE void run_row(variant is, const constants *c, const qk_stream *streams, ptrdiff_t row, ptrdiff_t cols,
                       const char *const factors[2]) {
  char *result = qk_row_of(&streams[QK_QMUL_RESULT], row);
  const qk_stream *input = streams + QK_QMUL_LHS;
  const char *lhs = qk_row_of(&input[0], row), *rhs = qk_row_of(&input[1], row);
  vi32 splats[2];
  if (input[0].splat) splats[0] = v_splat(lhs, 1), lhs = (char *)&splats[0];
  if (input[1].splat) splats[1] = v_splat(rhs, 1), rhs = (char *)&splats[1];
  const ptrdiff_t lhs_step = VBYTES * input[0].step, rhs_step = VBYTES * input[1].step;
  ptrdiff_t col = 0;
#define ADVANCE col += VBYTES, lhs += lhs_step, rhs += rhs_step
#define COMPUTE_AT(further) \
  compute(is, c, v_load_once(lhs + (further) * input[0].step), v_load_once(rhs + (further) * input[1].step), \
          (const char *[]){factors[0] + 4 * (col + (further)), factors[1] + 4 * (col + (further))})
  // Without masks a short vector is slow, so the last one overlaps. It is read first, in case this is in place.
  const bool overlaps = !MASKS_LOADS && is.scaling != SPREAD && cols > VBYTES && cols % VBYTES;
  const vi32 overlapping = overlaps ? COMPUTE_AT(cols - VBYTES) : v_int(0);
  // So much arithmetic per line keeps the CPU from reaching far ahead by itself, even within the caches.
  const ptrdiff_t lhs_ahead = input[0].ahead ? input[0].ahead : 1024,
                  rhs_ahead = input[1].ahead ? input[1].ahead : 1024;
  // Two vectors side by side keep more of the CPU busy than one long dependency chain.
#define RUN_PAIRS(store, relay) \
  for (; col + 2 * VBYTES <= cols; ADVANCE) { \
    qk_prefetch_stream(lhs + lhs_ahead, 2 * VBYTES, relay); \
    qk_prefetch_stream(rhs + rhs_ahead, 2 * VBYTES, relay); \
    const vi32 earlier = COMPUTE_AT(0); \
    ADVANCE; \
    const vi32 later = COMPUTE_AT(0); \
    store(result + col - VBYTES, earlier), store(result + col, later); \
  }
  if (qk_streams_row(&streams[QK_QMUL_RESULT], result)) RUN_PAIRS(v_stream, input->relay)
  RUN_PAIRS(v_store, 0)
  if (col + VBYTES <= cols) v_store(result + col, COMPUTE_AT(0)), ADVANCE;
  if (overlaps) return v_store(result + cols - VBYTES, overlapping);
#undef RUN_PAIRS
#undef COMPUTE_AT
#undef ADVANCE
  const ptrdiff_t rest = cols - col;
  if (!rest) return;
  vi32 padded[2][4];
  const char *last[2] = {factors[0] + 4 * col, factors[1] + 4 * col};
  for (int i = 0; is.scaling == STREAMED && i <= is.adds; i++)
    v_pad(padded[i], 4, last[i], 4 * rest), last[i] = (char *)padded[i];
  v_store_short(result + col, compute(is, c, v_load_short(lhs, rest), v_load_short(rhs, rest), last), rest);
}

static void spread_multipliers(float *to, const char *from, ptrdiff_t count) {
  for (ptrdiff_t i = 0; i < count; i += VBYTES) {
    vi32 padded[4];
    if (count - i < VBYTES) v_pad(padded, 4, from + 4 * i, 4 * (count - i));
    load_like_centred(count - i < VBYTES ? (const char *)padded : from + 4 * i, (vi32 *)(to + i));
  }
}

// `prepared` is the shortcut, or the spread multipliers.
QK_INLINE void run_rows(variant is, const qk_qmul_program *program, const qk_stream *streams, ptrdiff_t rows,
                        ptrdiff_t cols, const void *prepared) {
  constants c;
  QK_UNROLL for (int i = 0; i < 3; i++) c.sides[i] =
      prepare_side(!is.all_unsigned && program->is_signed[i], program->zero_point[i]);
  if (is.scaling == BY_SHORTCUT) c.shortcut = *(const shortcut *)prepared;
  for (ptrdiff_t row = 0; row < rows; row++) {
    const char *factors[2];
    QK_UNROLL for (int i = 0; i < 2; i++) {
      factors[i] = is.scaling == SPREAD ? (const char *)prepared + 4 * MOST_SPREAD * i
                                        : qk_row_of(&streams[QK_QMUL_MULTIPLIER + (is.adds && i)], row);
      if (is.scaling < STREAMED) c.multiplier[i] = (vf32)v_splat(factors[i], 4);
    }
    run_row(is, &c, streams, row, cols, factors);
  }
}

QK_INLINE void run(bool adds, const qk_qmul_program *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  bool plain = true, all_unsigned = true;
  for (int i = 0; i < 3; i++) {
    plain &= program->is_signed[i] && !program->zero_point[i];
    all_unsigned &= !program->is_signed[i];
  }
#define RUN(plain, all_unsigned, scaling, prepared) \
  run_rows((variant){adds, plain, all_unsigned, scaling}, program, streams, rows, cols, prepared)
#define BY_TYPES(...) \
  (plain          ? RUN(true, false, __VA_ARGS__) \
   : all_unsigned ? RUN(false, true, __VA_ARGS__) \
                  : RUN(false, false, __VA_ARGS__))
  const qk_stream *multipliers = streams + QK_QMUL_MULTIPLIER;
  const bool rows_share = !multipliers[0].row_stride && !multipliers[adds].row_stride;
  if (multipliers->splat) {
    const bool pays = has_shortcut(adds) && rows_share && rows * cols >= 8192;
    const shortcut *found = pays ? find_shortcut(adds, program, multipliers, plain) : NULL;
    return found ? BY_TYPES(BY_SHORTCUT, found) : BY_TYPES(CONSTANT, NULL);
  }
  if (!MOST_SPREAD || !rows_share || rows < 8 || cols > MOST_SPREAD) return BY_TYPES(STREAMED, NULL);
  _Alignas(QK_LINE) float spread[2 * MOST_SPREAD + 1];
  for (int i = 0; i <= adds; i++) spread_multipliers(spread + i * MOST_SPREAD, multipliers[i].data, cols);
  BY_TYPES(SPREAD, spread);
#undef BY_TYPES
#undef RUN
}

static void multiply(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  run(false, context.qmul, streams, rows, cols);
}
static void add(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  run(true, context.qmul, streams, rows, cols);
}

const qk_qmul_kernels KERNELS = {multiply, add};
