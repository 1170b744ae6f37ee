// The chain interpreter. The running value of a block stays in BLOCK registers, and one switch per step
// is paid for the whole block. The including file has picked a vocabulary and defined BLOCK and KERNELS.
#include "qkernels/binary.h"
#include "qkernels/simd/elements.h"
#include "steps.inc"
#include "functions.inc"
#include "scans.inc"

enum { SHORT_BLOCK = 4 };  // for the end of a row; a store packs up to four vectors

#define EACH(i) QK_UNROLL for (int i = 0; i < vectors; i++)

// A heavy step's operand: vectors `stride` bytes apart.
typedef struct {
  const char *data;
  ptrdiff_t stride;
} argument;

#define ARGUMENTS_0(type, get)
#define ARGUMENTS_1(type, get) , (type)get(0)
#define ARGUMENTS_2(type, get) ARGUMENTS_1(type, get), (type)get(1)
#define ARGUMENTS_3(type, get) ARGUMENTS_2(type, get), (type)get(2)
#define FROM_MEMORY(k) v_load(arguments[k].data + i * arguments[k].stride)
#define FROM_SPLAT(k) splats[k]

// With only splats for operands, the compiler lifts the work on them out of the loop.
#define DEFINE_HEAVY(name, operands, type) \
  static void name##_block(vi32 *restrict value, int vectors, const argument *restrict arguments) { \
    __attribute__((unused)) vi32 splats[3]; \
    bool only_splats = true; \
    for (int k = 0; k < operands; k++) { \
      splats[k] = v_load(arguments[k].data); \
      only_splats &= !arguments[k].stride; \
    } \
    if (only_splats) { \
      for (int i = 0; i < vectors; i++) value[i] = (vi32)name((type)value[i] ARGUMENTS_##operands(type, FROM_SPLAT)); \
    } else { \
      for (int i = 0; i < vectors; i++) value[i] = (vi32)name((type)value[i] ARGUMENTS_##operands(type, FROM_MEMORY)); \
    } \
  }
#define DEFINE_LIGHT(name, operands, type)
#define DEFINE_NONE(name, operands, type)
#define X(name, operands, integers, floats) DEFINE_##integers(name##_i, operands, vi32) DEFINE_##floats(name##_f, operands, vf32)
QK_STEPS(X)
#undef X

#define ROW_HEAVY(opcode, name) [opcode] = name##_block,
#define ROW_LIGHT(opcode, name)
#define ROW_NONE(opcode, name)
#define X(name, operands, integers, floats) \
  ROW_##integers(QK_OP_INTEGER + QK_STEP_##name, name##_i) ROW_##floats(QK_OP_FLOAT + QK_STEP_##name, name##_f)
static void (*const heavy_steps[QK_OP_LOAD])(vi32 *, int, const argument *) = {QK_STEPS(X)};
#undef X

__attribute__((noinline)) static void run_heavy(const qk_instruction *instruction, const qk_stream *streams,
                                                const char *first, vi32 *value, int vectors) {
  const int slots[3] = {instruction->slot, instruction->extra[0], instruction->extra[1]};
  vi32 splats[3];
  argument arguments[3];
  for (int k = 0; k < 3 && slots[k] != QK_NO_SLOT; k++) {
    arguments[k] = (argument){k ? streams[slots[k]].data : first, VBYTES};
    if (!streams[slots[k]].splat) continue;
    splats[k] = v_splat(arguments[k].data, 4);
    arguments[k] = (argument){(const char *)&splats[k], 0};
  }
  heavy_steps[instruction->opcode](value, vectors, arguments);
}

QK_INLINE void load_block(vi32 *to, int vectors, const char *from, qk_type type, bool splat, bool to_float) {
  to_float &= !qk_is_float(type);
  if (splat) {
    const vi32 lanes = splat_lanes(from, type), converted = to_float ? (vi32)v_to_float(lanes) : lanes;
    EACH(i) to[i] = converted;
  } else if (to_float) {
    EACH(i) to[i] = (vi32)v_to_float(load_lanes(from + i * LANES * qk_size(type), type));
  } else {
    EACH(i) to[i] = load_lanes(from + i * LANES * qk_size(type), type);
  }
}

QK_INLINE void store_block(char *to, const vi32 *value, int vectors, qk_type type, bool past_cache) {
  const int per_store = 4 / qk_size(type);
  vectors /= per_store;
  if (past_cache) {
    EACH(i) v_stream(to + i * VBYTES, pack_lanes(value + i * per_store, type));
  } else {
    EACH(i) v_store(to + i * VBYTES, pack_lanes(value + i * per_store, type));
  }
}

// round(value / scale) + zero_point. Factors just above and below the reciprocal enclose the true quotient,
// so where both products round alike that is the answer. Only near a tie, or for NaN or a huge value, do we divide.
QK_INLINE void quantize_block(vi32 *value, int vectors, float scale, vi32 zero_point) {
  const float magnitude = __builtin_fabsf(scale);
  const float reciprocal = magnitude > 0x1p-100f && magnitude < 0x1p100f ? 1 / scale : __builtin_nanf("");
  const vf32 under = v_float(reciprocal * (1 - 0x1p-21f)), over = v_float(reciprocal * (1 + 0x1p-21f));
  QK_UNROLL for (int start = 0; start < vectors; start += 4) {
    vi32 *four = value + start;
    vf32 low[4], high[4];
    QK_UNROLL for (int i = 0; i < 4; i++) {
      low[i] = v_fma((vf32)four[i], under, v_float(ROUNDER));
      high[i] = v_fma((vf32)four[i], over, v_float(ROUNDER));
    }
    if (__builtin_expect(v_all_equal(low, high), 1)) {
      QK_UNROLL for (int i = 0; i < 4; i++) four[i] = sub_small_i((vi32)low[i], ROUNDER_BITS - zero_point);
    } else {
      QK_UNROLL for (int i = 0; i < 4; i++) four[i] = add_small_i(v_round_small((vf32)four[i] / scale), zero_point);
    }
  }
}

#define APPLY_0(name, type, size) EACH(i) value[i] = (vi32)name((type)value[i]);
#define APPLY_1(name, type, size) \
  if (stream->splat) { \
    const type operand = (type)v_splat(at, size); \
    EACH(i) value[i] = (vi32)name((type)value[i], operand); \
  } else { \
    EACH(i) value[i] = (vi32)name((type)value[i], (type)v_load(at + i * VBYTES)); \
  }
#define CASE_LIGHT(opcode, name, operands, type) \
  case opcode: APPLY_##operands(name, type, 4) break;
#define CASE_HEAVY(opcode, name, operands, type)
#define CASE_NONE(opcode, name, operands, type)
#define STEP_CASES(name, operands, integers, floats) \
  CASE_##integers(QK_OP_INTEGER + QK_STEP_##name, name##_i, operands, vi32) \
  CASE_##floats(QK_OP_FLOAT + QK_STEP_##name, name##_f, operands, vf32)
#define NARROW_CASE(name, type) \
  case QK_OP_##name##_##type: APPLY_1(v_##name##_##type, vi32, qk_size(QK_##type)) break;
#define LOAD_CASES(type, ...) \
  case QK_OP_LOAD + QK_##type: load_block(value, vectors, at, QK_##type, stream->splat, instruction->to_float); break; \
  case QK_OP_FETCH + QK_##type: \
    load_block((vi32 *)streams[instruction->extra[0]].data, vectors, at, QK_##type, stream->splat, instruction->to_float); \
    break;
#define STORE_CASE(type) \
  case QK_OP_STORE + QK_##type: store_block(at, value, vectors, QK_##type, past_cache); break;

// Runs the program on `count` elements from `col`. Unless `whole`, they may be fewer than the vectors hold.
QK_INLINE void run_block(const qk_program *program, const qk_stream *streams, ptrdiff_t col, ptrdiff_t count,
                         const int vectors, const bool whole, bool past_cache) {
  vi32 value[BLOCK], spilled[BLOCK], padded[2 * SHORT_BLOCK];
  EACH(i) value[i] = v_int(0);
  const bool ragged = !whole && count * program->lane_bytes < vectors * VBYTES;
  const qk_instruction *instruction = program->code, *last = program->code + program->length - 1;
  for (; instruction < last; instruction++) {
    const qk_stream *stream = &streams[instruction->slot];
    char *at = stream->data + col * stream->step;
    if (ragged && stream->step && instruction->slot != QK_NO_SLOT) {
      v_pad(padded, stream->step == 8 ? 2 * SHORT_BLOCK : SHORT_BLOCK, at, count * stream->step);
      at = (char *)padded;
    }
    switch (instruction->opcode) {
      QK_TYPES(LOAD_CASES)
      QK_STEPS(STEP_CASES)
      QK_NARROW_STEPS(NARROW_CASE)
      case QK_OP_LOAD_NARROW:
        if (stream->splat) {
          const vi32 operand = v_splat(at, program->lane_bytes);
          EACH(i) value[i] = operand;
        } else {
          EACH(i) value[i] = v_load(at + i * VBYTES);
        }
        break;
      case QK_OP_KEEP: EACH(i) v_store(at + i * VBYTES, value[i]); break;
      case QK_OP_QUANTIZE:
        if (stream->splat) {
          quantize_block(value, vectors, ((vf32)v_splat(at, 4))[0], v_splat(streams[instruction->extra[0]].data, 4));
        } else {
          const vi32 zero_point = v_splat(streams[instruction->extra[0]].data, 4);
          EACH(i) value[i] = add_small_i(v_round_small((vf32)value[i] / (vf32)v_load(at + i * VBYTES)), zero_point);
        }
        break;
      default:
        EACH(i) spilled[i] = value[i];
        run_heavy(instruction, streams, at, spilled, vectors);
        EACH(i) value[i] = spilled[i];
    }
  }
  char *result = streams[0].data + col * streams[0].step, *at = ragged ? (char *)padded : result;
  switch (last->opcode) {
    STORE_CASE(F16) STORE_CASE(BF16) STORE_CASE(S8) STORE_CASE(U8) STORE_CASE(S16) STORE_CASE(U16)
    default: store_block(at, value, vectors, QK_S32, past_cache);
  }
  if (ragged) v_copy(result, at, count * streams[0].step);
}

__attribute__((noinline)) static ptrdiff_t run_whole_blocks(const qk_program *program, const qk_stream *streams,
                                                            ptrdiff_t cols, ptrdiff_t block) {
  const bool past_cache = streams[0].past_cache && (uintptr_t)streams[0].data % QK_LINE == 0;
  ptrdiff_t col = 0;
  for (; col + block <= cols; col += block) run_block(program, streams, col, block, BLOCK, true, past_cache);
  return col;
}

static void run_chain(const void *code, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_program *program = code;
  const ptrdiff_t lanes = VBYTES >> program->lane_bytes / 2;
  vi32 temporaries[QK_SLOTS - QK_TEMPORARY][BLOCK];
  for (int i = QK_TEMPORARY; i < QK_SLOTS; i++) streams[i] = (qk_stream){.data = (char *)temporaries[i - QK_TEMPORARY]};
  for (;; qk_next_row(streams, program->streams)) {
    ptrdiff_t col = cols >= BLOCK * lanes ? run_whole_blocks(program, streams, cols, BLOCK * lanes) : 0;
    for (; col < cols; col += SHORT_BLOCK * lanes) run_block(program, streams, col, cols - col, SHORT_BLOCK, false, false);
    if (!--rows) return;
  }
}

static void run_lookup(const void *table, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  for (; rows--; qk_next_row(streams, 2)) {
    char *to = streams[0].data;
    const char *from = streams[1].data;
    if (streams[1].splat) {
      memset(to, ((const uint8_t *)table)[(uint8_t)*from], cols);
      continue;
    }
    ptrdiff_t col = 0;
    for (; col + VBYTES <= cols; col += VBYTES) v_store(to + col, v_lookup(table, v_load(from + col)));
    if (col < cols) v_store_short(to + col, v_lookup(table, v_load_short(from + col, cols - col)), cols - col);
  }
}

const qk_binary_kernels KERNELS = {run_chain, run_lookup, run_scan, run_extremes};
