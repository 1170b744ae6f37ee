// The chain interpreter. The running value of a block stays in BLOCK registers, so one jump per step is paid for the
// whole block. Each handler jumps straight to the next, which predicts far better than a shared switch.

// What a program's slots stand for.
typedef struct {
  const qk_program *program;
  const qk_stream *streams;
  char *temporaries;
} slot_table;

QK_INLINE qk_stream stream_of(const slot_table *table, int slot) {
  const qk_program *program = table->program;
  if (slot < program->streams) return table->streams[slot];
  if (slot >= QK_TEMPORARY) return (qk_stream){.data = table->temporaries + (slot - QK_TEMPORARY) * BLOCK * VBYTES};
  return (qk_stream){.data = (char *)&program->constants[slot - program->streams], .splat = true};
}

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

_Static_assert(sizeof(bound) <= QK_BOUND_STEP_BYTES && BLOCK * VBYTES <= QK_LARGEST_BLOCK_BYTES, "they have room");

typedef const int32_t handler_table[OPCODES][VARIANTS][2];  // by block: whole, short

// A row is whole blocks, then short ones. The last of those overlaps the one before if it can, and is else padded: its
// arrays are read and written through a buffer.
typedef enum { WHOLE, SHORT, PADDED, PASSES } pass;

typedef struct {
  const slot_table *slots;
  const char *base;  // of the handlers' offsets
  handler_table *handlers;
  char *padded;
  ptrdiff_t cols, ragged;
} binding;

static __attribute__((noinline)) void bind(bound *op, pass pass, const binding *how) {
#define ADD(opcode, variant, data, step, row_stride, extra) \
  *op++ = (bound) { how->base + (*how->handlers)[opcode][variant][pass != WHOLE], data, step, row_stride, extra }
  const qk_program *program = how->slots->program;
  const qk_instruction *last = qk_code_of(program) + program->length - 1;
  for (const qk_instruction *at = qk_code_of(program); at <= last; at++) {
    const qk_stream array = stream_of(how->slots, at->slot);
    const bool stores = qk_is_store(at->opcode);
    const bool reads = !stores && at->slot != QK_NO_SLOT && array.step;
    if (pass == WHOLE && reads && array.ahead)
      ADD(OP_PREFETCH, PLAIN, array.data + array.ahead, array.step, array.row_stride, &how->slots->streams[at->slot]);
    if (pass == PADDED && reads) ADD(OP_PAD, PLAIN, array.data, array.step, array.row_stride, NULL);
    const qk_stream s = pass == PADDED && (reads || stores) ? (qk_stream){.data = how->padded} : array;
    int variant = (at->slot != QK_NO_SLOT && s.splat) + CONVERTING * at->to_float;
    if (stores) variant = at != last ? NOT_LAST : pass == WHOLE && qk_streams_all_rows(&s) ? STREAMING : PLAIN;
    if (at->opcode < QK_OP_QUANTIZE && heavy_steps[at->opcode]) {
      ADD(OP_HEAVY, PLAIN, s.data, s.step, s.row_stride, at);
    } else if (qk_is_rare(qk_type_read_by(at->opcode))) {
      ADD(at->opcode < QK_OP_FETCH ? OP_LOAD_RARE : OP_FETCH_RARE, PLAIN, s.data, s.step, s.row_stride, at);
    } else {
      ADD(at->opcode, variant, s.data, s.step, s.row_stride, stream_of(how->slots, at->extra[0]).data);
    }
    if (pass == PADDED && stores) {
      char *end_of_row = array.data + (how->cols - how->ragged) * array.step;
      ADD(OP_UNPAD, PLAIN, end_of_row, 0, array.row_stride, (const void *)(how->ragged * array.step));
    }
  }
  ADD(OP_LEAVE, PLAIN, how->padded, 0, 0, NULL);
#undef ADD
}

static void run_chain(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
#define H(opcode, variant, name, ...) \
  [opcode][variant] = {&&name##_##variant - &&left, &&name##_##variant##_short - &&left},
  static handler_table handlers = {HANDLERS};
#undef H
  const qk_program *program = context.program;
  vi32 value[BLOCK], spilled[BLOCK], padded[2 * SHORT_BLOCK];
  QK_UNROLL for (int i = 0; i < BLOCK; i++) value[i] = v_int(0);
  const bool fits_stack = qk_interpreter_bytes(program) <= QK_MOST_STACK_BYTES;
  char on_stack[fits_stack ? qk_interpreter_bytes(program) : 1];
  char *memory = qk_align(fits_stack ? on_stack : streams[program->streams].data);
  const slot_table slots = {program, streams, qk_take(&memory, program->temporaries * BLOCK * VBYTES)};
  bound *ops[PASSES];
  for (int i = 0; i < PASSES; i++) ops[i] = qk_take(&memory, (2 * program->length + 1) * sizeof(bound));

  const ptrdiff_t lanes = VBYTES >> program->lane_bytes / 2;
  const ptrdiff_t whole = BLOCK * lanes;
  const ptrdiff_t small = SHORT_BLOCK * lanes;
  const ptrdiff_t ragged = cols & (small - 1);
  const bool pads = ragged && (cols < small || streams[0].in_place);
  const binding how = {&slots, &&left, &handlers, (char *)padded, cols, ragged};
  if (cols >= whole) bind(ops[WHOLE], WHOLE, &how);
  if (cols >= small && cols & (whole - 1)) bind(ops[SHORT], SHORT, &how);
  if (pads) bind(ops[PADDED], PADDED, &how);

  const bound *op, *first = NULL;
  ptrdiff_t row = 0, col = 0, block, last_col;
  char *at;
#define JUMP \
  at = op->data + row * op->row_stride + col * op->step; \
  goto * op->handler;
left:
  if (col >= cols) {
    if (++row == rows) return;
    col = 0;
  }
  block = cols - col >= whole ? whole : small;
  last_col = cols - block;
  op = first = block == whole ? ops[WHOLE] : col > last_col && pads ? ops[PADDED] : ops[SHORT];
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
