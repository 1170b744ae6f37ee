// The chain interpreter. The running value of a block stays in BLOCK registers, so one jump per step is paid for the
// whole block. Each handler jumps straight to the next, which predicts far better than a shared switch.
#include "heavy.inc"
#include "doubles.inc"
#include "handlers.h"

enum { SHORT_BLOCK = 4 };  // for the end of a row; a store packs up to four vectors

// An instruction, bound to its handler and its stream.
typedef struct {
  const void *handler;
  char *data;
  ptrdiff_t step, row_stride;
  const void *extra;
} bound;

typedef const int32_t handler_table[OPCODES][VARIANTS][2];  // by block: whole, short

typedef enum { WHOLE, SHORT, PADDED } pass;

// In a padded pass, arrays are read and written through `padded`.
QK_INLINE void bind(bound *op, pass pass, const qk_program *program, const qk_stream *streams, const char *base,
                    handler_table handlers, char *padded) {
#define ADD(opcode, variant, data, step, row_stride, extra) \
  *op++ = (bound) { base + handlers[opcode][variant][pass != WHOLE], data, step, row_stride, extra }
  for (const qk_instruction *at = program->code; at < program->code + program->length; at++) {
    qk_stream s = streams[at->slot];
    const bool stores = at == program->code + program->length - 1, reads = at->slot != QK_NO_SLOT && s.step;
    if (pass == WHOLE && reads && !stores && s.ahead)
      ADD(OP_PREFETCH, PLAIN, s.data + s.ahead, s.step, s.row_stride, &streams[at->slot]);
    if (pass == PADDED && reads) ADD(OP_PAD, PLAIN, s.data, s.step, s.row_stride, NULL);
    if (pass == PADDED && (reads || stores)) s = (qk_stream){.data = padded};
    int variant = (at->slot != QK_NO_SLOT && s.splat) + CONVERTING * at->to_float;
    if (stores) variant = pass == WHOLE && qk_streams_all_rows(&s) ? STREAMING : PLAIN;
    if (at->opcode < QK_OP_LOAD && heavy_steps[at->opcode])
      ADD(OP_HEAVY, PLAIN, s.data, s.step, s.row_stride, at);
    else
      ADD(at->opcode, variant, s.data, s.step, s.row_stride, streams[at->extra[0]].data);
  }
  ADD(OP_LEAVE, PLAIN, padded, 0, 0, NULL);
#undef ADD
}

static void run_chain(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
#define H(opcode, variant, name, ...) \
  [opcode][variant] = {&&name##_##variant - &&left, &&name##_##variant##_short - &&left},
  static handler_table handlers = {HANDLERS};
#undef H
  const qk_program *program = context.program;
  vi32 value[BLOCK], spilled[BLOCK], padded[2 * SHORT_BLOCK], temporaries[QK_SLOTS - QK_TEMPORARY][BLOCK];
  QK_UNROLL for (int i = 0; i < BLOCK; i++) value[i] = v_int(0);
  for (int i = QK_TEMPORARY; i < QK_SLOTS; i++) streams[i] = (qk_stream){.data = (char *)temporaries[i - QK_TEMPORARY]};

  // A row is whole blocks, then short ones. The last of those overlaps the one before if it can, and is else padded.
  const ptrdiff_t lanes = VBYTES >> program->lane_bytes / 2, whole = BLOCK * lanes, small = SHORT_BLOCK * lanes;
  const ptrdiff_t ragged = cols & (small - 1);
  const bool pads = ragged && (cols < small || streams[0].in_place);
  bound ops[2][2 * program->length + 1], padded_ops[pads ? 2 * program->length + 1 : 1];
  if (cols >= whole) bind(ops[WHOLE], WHOLE, program, streams, &&left, handlers, (char *)padded);
  if (cols >= small && cols & (whole - 1)) bind(ops[SHORT], SHORT, program, streams, &&left, handlers, (char *)padded);
  if (pads) bind(padded_ops, PADDED, program, streams, &&left, handlers, (char *)padded);

  const bound *op, *first = NULL;
  ptrdiff_t row = 0, col = 0, block, last_col;
  char *at;
#define JUMP \
  at = op->data + row * op->row_stride + col * op->step; \
  goto * op->handler;
left:
  if (first == padded_ops)
    v_copy(streams[0].data + row * streams[0].row_stride + (cols - ragged) * streams[0].step, (char *)padded,
           ragged * streams[0].step);
  if (col >= cols) {
    if (++row == rows) return;
    col = 0;
  }
  block = cols - col >= whole ? whole : small;
  last_col = cols - block;
  op = first = block == whole ? ops[WHOLE] : col > last_col && pads ? padded_ops : ops[SHORT];
  if (!pads) col = QK_MIN(col, last_col);
  JUMP
#define H(opcode, variant, name, ...) \
  name##_##variant : { \
    enum { vectors = BLOCK }; \
    __VA_ARGS__; \
    op++; \
    JUMP \
  } \
  name##_##variant##_short : { \
    enum { vectors = SHORT_BLOCK }; \
    __VA_ARGS__; \
    op++; \
    JUMP \
  }
  HANDLERS
#undef H
}
