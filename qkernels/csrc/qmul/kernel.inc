// The loops of ele_qmul and ele_qadd. The including file has defined KERNELS and, for its ISA:
//   side, prepare_side(is_signed, zero_point)   what a tensor's type and zero point take in registers
//   centre(bytes, side, to)          the VBYTES differences from the zero point, as four float vectors
//   multiply_centred(a, b, a_side, b_side, to)  the products of those differences, likewise
//   in_order(bytes)                  makes those vectors hold consecutive elements, which they otherwise need not
//   pack_result(four, side, ordered) adds the zero point and saturates; `ordered` says that in_order was used
// The `plain` flag of these promises int8 without a zero point.
#include "qkernels/qmul.h"

typedef struct {
  side result, lhs, rhs;
  vf32 multiplier[2];
} constants;

typedef struct {
  bool adds, plain, per_element;
  bool all_unsigned;
} variant;

QK_INLINE vi32 compute(variant is, const constants *c, vi32 lhs, vi32 rhs, const char *first, const char *second) {
  if (is.per_element) lhs = in_order(lhs), rhs = in_order(rhs);
  vf32 a[4], b[4];
  if (is.adds) {
    centre(lhs, &c->lhs, a, is.plain);
    centre(rhs, &c->rhs, b, is.plain);
  } else {
    multiply_centred(lhs, rhs, &c->lhs, &c->rhs, a, is.plain);
  }
  vi32 rounded[4];
  QK_UNROLL for (int i = 0; i < 4; i++) {
    vf32 value = a[i] * (is.per_element ? (vf32)v_load(first + i * VBYTES) : c->multiplier[0]);
    if (is.adds) value += b[i] * (is.per_element ? (vf32)v_load(second + i * VBYTES) : c->multiplier[1]);
    rounded[i] = v_round(value);
  }
  return pack_result(rounded, &c->result, is.plain, is.per_element);
}

QK_INLINE void run_row(variant is, constants *c, const qk_stream *streams, ptrdiff_t cols) {
  char *result = streams[QK_QMUL_RESULT].data;
  qk_stream input[2] = {streams[QK_QMUL_LHS], streams[QK_QMUL_RHS]};
  vi32 splats[2];
  for (int i = 0; i < 2; i++) {
    splats[i] = v_splat(input[i].data, 1);
    if (input[i].splat) input[i].data = (char *)&splats[i];
  }
  const char *first = streams[QK_QMUL_MULTIPLIER].data,
             *second = is.adds ? streams[QK_QMUL_RHS_MULTIPLIER].data : first;
  c->multiplier[0] = (vf32)v_splat(first, 4);
  c->multiplier[1] = (vf32)v_splat(second, 4);
  const char *lhs = input[0].data, *rhs = input[1].data;
  const bool past_cache = streams[QK_QMUL_RESULT].past_cache && (uintptr_t)result % QK_LINE == 0;
  ptrdiff_t col = 0;
#define EACH_VECTOR \
  for (; col + VBYTES <= cols; col += VBYTES, lhs += VBYTES * input[0].step, rhs += VBYTES * input[1].step)
#define COMPUTE \
  compute(is, c, v_load_once(lhs), v_load_once(rhs), first + (is.per_element ? 4 * col : 0), \
          second + (is.per_element ? 4 * col : 0))
  if (streams[QK_QMUL_RESULT].far) EACH_VECTOR {
      __builtin_prefetch(lhs + input[0].far * QK_PREFETCH_AHEAD);
      __builtin_prefetch(rhs + input[1].far * QK_PREFETCH_AHEAD);
      const vi32 bytes = COMPUTE;
      past_cache ? v_stream(result + col, bytes) : v_store(result + col, bytes);
    }
  // Two vectors side by side keep more of the CPU busy than one long dependency chain.
  for (; col + 2 * VBYTES <= cols; col += VBYTES, lhs += VBYTES * input[0].step, rhs += VBYTES * input[1].step) {
    const vi32 earlier = COMPUTE;
    col += VBYTES, lhs += VBYTES * input[0].step, rhs += VBYTES * input[1].step;
    v_store(result + col, COMPUTE);
    v_store(result + col - VBYTES, earlier);
  }
  EACH_VECTOR v_store(result + col, COMPUTE);
#undef COMPUTE
#undef EACH_VECTOR
  if (col == cols) return;
  const ptrdiff_t rest = cols - col;
  vi32 padded[2][4];
  if (is.per_element) v_pad(padded[0], 4, first + 4 * col, 4 * rest);
  if (is.per_element && is.adds) v_pad(padded[1], 4, second + 4 * col, 4 * rest);
  v_store_short(result + col,
                compute(is, c, v_load_short(lhs, rest), v_load_short(rhs, rest), (char *)padded[0], (char *)padded[1]),
                rest);
}

QK_INLINE void run_rows(variant is, const qk_qmul_program *program, qk_stream *streams, ptrdiff_t rows,
                        ptrdiff_t cols) {
#define SIDE(i) prepare_side(!is.all_unsigned && program->is_signed[i], program->zero_point[i])
  constants c = {.result = SIDE(QK_QMUL_RESULT), .lhs = SIDE(QK_QMUL_LHS), .rhs = SIDE(QK_QMUL_RHS)};
#undef SIDE
  for (; rows--; qk_next_row(streams, is.adds ? 5 : 4)) run_row(is, &c, streams, cols);
}

QK_INLINE void run(bool adds, const qk_qmul_program *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  bool plain = true, all_unsigned = true;
  for (int i = 0; i < 3; i++)
    plain &= program->is_signed[i] && !program->zero_point[i], all_unsigned &= !program->is_signed[i];
#define RUN(...) run_rows((variant){adds, __VA_ARGS__}, program, streams, rows, cols)
  if (streams[QK_QMUL_MULTIPLIER].splat)
    plain ? RUN(true, false) : all_unsigned ? RUN(false, false, true) : RUN(false, false);
  else
    plain ? RUN(true, true) : RUN(false, true);
#undef RUN
}

static void multiply(const void *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  run(false, program, streams, rows, cols);
}
static void add(const void *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  run(true, program, streams, rows, cols);
}

const qk_qmul_kernels KERNELS = {multiply, add};
