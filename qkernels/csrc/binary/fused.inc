// Light programs spend as long on the interpreter's jumps, and its bursts of loads and stores, as on arithmetic.
// So the commonest get a loop of their own, four vectors long, compiled from the same steps.
//
// There is one body, `run_loop`. Each loop calls it with a constant key, as program.h defines that, and the compiler
// drops all that the key does not ask for. The including file has picked a vocabulary, and defined LOOPS.
#include "qkernels/binary.h"
#include "qkernels/simd/elements.h"
#include "steps.inc"
#include "functions.inc"
#include "blocks.inc"
#include "step_table.inc"

enum { vectors = 4 };

// A loop has a place for each operand: place 0 is the load's, and the others are those of the steps.
enum { PLACES = 1 + QK_FUSED_STEPS };

QK_INLINE int field(uint64_t key, int first_bit, int bits) { return (int)(key >> first_bit) & ((1 << bits) - 1); }
QK_INLINE int step_field(uint64_t key, int place) {
  return field(key, QK_ENDS_BITS + (place - 1) * QK_STEP_BITS, QK_STEP_BITS);
}
QK_INLINE qk_load_mode load_mode(uint64_t key) { return field(key, 0, QK_MODE_BITS); }
QK_INLINE qk_type stored_type(uint64_t key) { return field(key, QK_MODE_BITS + QK_TYPE_BITS, QK_TYPE_BITS); }
QK_INLINE bool is_narrow(uint64_t key) { return load_mode(key) == QK_LOAD_NARROW; }
QK_INLINE int lanes_of(uint64_t key) { return is_narrow(key) ? VBYTES / qk_size(stored_type(key)) : LANES; }

enum { NO_STEP = -1 };
QK_INLINE int opcode_at(uint64_t key, int place) {
  return place == 0 ? NO_STEP : (step_field(key, place) >> QK_TYPE_BITS) - 1;
}

// QK_NO_TYPE where there is no operand.
QK_INLINE qk_type type_at(uint64_t key, int place) {
  if (place == 0) return field(key, QK_MODE_BITS, QK_TYPE_BITS);
  return opcode_at(key, place) == NO_STEP ? QK_NO_TYPE : field(step_field(key, place), 0, QK_TYPE_BITS);
}

QK_INLINE bool wants_floats(uint64_t key, int place) {
  if (place == 0) return load_mode(key) == QK_LOAD_AS_FLOAT;
  return opcode_at(key, place) >= QK_OP_FLOAT && opcode_at(key, place) < QK_OP_QUANTIZE;
}

// An operand, in the current row.
typedef struct {
  const char *row;
  ptrdiff_t row_stride;
  ptrdiff_t ahead;
  int relay;
  bool is_splat;
  vi32 splat;  // in lanes
} cursor;

typedef struct {
  cursor operands[PLACES];
  quantizer quantizer;
  const float *factors;
} loop_state;

// The part of a row that is computed at once: a block, or a single vector.
typedef struct {
  ptrdiff_t col;
  int apart;              // lanes from one vector to the next; 0 makes them equal, so that just one is computed
  ptrdiff_t short_bytes;  // unless 0, all that may be touched of that vector
} part;

QK_INLINE vi32 to_lanes(uint64_t key, int place, const void *from) {
  if (is_narrow(key)) return v_load(from);
  const vi32 lanes = load_lanes(from, type_at(key, place));
  return wants_floats(key, place) ? (vi32)lanes_as_float(lanes, type_at(key, place)) : lanes;
}

QK_INLINE void read_splat(uint64_t key, int place, loop_state *state) {
  cursor *operand = &state->operands[place];
  const vi32 repeated = v_splat(operand->row, qk_size(type_at(key, place)));
  operand->splat = to_lanes(key, place, &repeated);
  if (opcode_at(key, place) == QK_OP_QUANTIZE)
    state->quantizer = prepare_quantizer((vf32)operand->splat, state->quantizer.zero_point);
}

QK_INLINE void start_operand(uint64_t key, int place, loop_state *state, const qk_fused *fused,
                             const qk_stream *streams) {
  if (type_at(key, place) == QK_NO_TYPE) return;
  const qk_stream *stream = &streams[fused->slots[place]];
  state->operands[place].row = stream->data;
  state->operands[place].row_stride = stream->row_stride;
  state->operands[place].ahead = stream->splat ? 0 : stream->ahead;
  state->operands[place].relay = stream->relay;
  state->operands[place].is_splat = stream->splat;
  if (opcode_at(key, place) == QK_OP_QUANTIZE)
    state->quantizer.zero_point = v_splat(streams[fused->zero_point].data, 4);
  read_splat(key, place, state);
}

QK_INLINE void advance_operand(uint64_t key, int place, loop_state *state) {
  if (type_at(key, place) == QK_NO_TYPE) return;
  cursor *operand = &state->operands[place];
  operand->row += operand->row_stride;
  if (operand->is_splat && operand->row_stride) read_splat(key, place, state);
}

QK_INLINE void prefetch_operand(uint64_t key, int place, const loop_state *state, ptrdiff_t col) {
  if (type_at(key, place) == QK_NO_TYPE) return;
  const cursor *operand = &state->operands[place];
  const int size = qk_size(type_at(key, place));
  const char *ahead = operand->row + col * size + operand->ahead;
  if (operand->ahead) qk_prefetch_stream(ahead, vectors * lanes_of(key) * size, operand->relay);
}

// A well-predicted branch for a splat costs less than addressing by a step that the compiler does not know.
QK_INLINE void read_operand(uint64_t key, int place, const loop_state *state, part at, vi32 *to) {
  if (type_at(key, place) == QK_NO_TYPE) {
    EACH(i) to[i] = v_int(0);
    return;
  }
  const cursor *operand = &state->operands[place];
  const int size = qk_size(type_at(key, place));
  if (operand->is_splat) {
    EACH(i) to[i] = operand->splat;
  } else if (at.short_bytes) {
    EACH(i) to[i] = v_load_short(operand->row, at.short_bytes);
  } else {
    EACH(i) to[i] = to_lanes(key, place, operand->row + (at.col + i * at.apart) * size);
  }
}

// This leaves the codes in the top halves of their lanes, where a store can take them from.
QK_INLINE void quantize_part(const loop_state *state, const cursor *scales, part at, vi32 *value) {
  if (scales->is_splat) return quantize_four(value, &state->quantizer);
  const float *factors = state->factors ? state->factors + at.col : NULL;
  quantize_four_by_element(value, scales->row + at.col * sizeof(float), factors, at.apart, &state->quantizer);
}

QK_INLINE void apply_step(uint64_t key, int place, const loop_state *state, part at, vi32 *value) {
  const int opcode = opcode_at(key, place);
  if (opcode == NO_STEP) return;
  if (opcode_at(key, place - 1) == QK_OP_QUANTIZE)
    EACH(i) value[i] >>= 16;
  if (opcode == QK_OP_QUANTIZE) return quantize_part(state, &state->operands[place], at, value);
  if (opcode == QK_OP_FLOAT + QK_STEP_round) return round_four(value);
  vi32 operand[vectors];
  read_operand(key, place, state, at, operand);
  EACH(i) value[i] = STEP_FUNCTIONS[opcode](value[i], operand[i]);
}

// These are spelled out, because the compiler must know each step before it decides what to inline.
#define FOR_STEPS(function, key, ...) \
  function(key, 1, __VA_ARGS__); \
  function(key, 2, __VA_ARGS__); \
  function(key, 3, __VA_ARGS__); \
  function(key, 4, __VA_ARGS__)
#define FOR_PLACES(function, key, ...) \
  function(key, 0, __VA_ARGS__); \
  FOR_STEPS(function, key, __VA_ARGS__)
_Static_assert(QK_FUSED_STEPS == 4, "FOR_STEPS names them all");

QK_INLINE void compute(uint64_t key, const loop_state *state, part at, vi32 *value) {
  read_operand(key, 0, state, at, value);
  FOR_STEPS(apply_step, key, state, at, value);
}

QK_INLINE bool ends_in_top_halves(uint64_t key) {
  const int last = step_field(key, 4) ? 4 : step_field(key, 3) ? 3 : step_field(key, 2) ? 2 : 1;
  return opcode_at(key, last) == QK_OP_QUANTIZE;
}

// Narrow lanes are stored as they are.
QK_INLINE qk_type packed_type(uint64_t key) { return is_narrow(key) ? QK_S32 : stored_type(key); }

QK_INLINE void run_block(uint64_t key, const loop_state *state, char *result, ptrdiff_t col, bool is_streamed) {
  vi32 value[vectors];
  compute(key, state, (part){.col = col, .apart = lanes_of(key)}, value);
  char *to = result + col * qk_size(stored_type(key));
  store_block(to, value, vectors, packed_type(key), is_streamed, ends_in_top_halves(key));
}

QK_INLINE vi32 compute_vector(uint64_t key, const loop_state *state, part at) {
  vi32 value[vectors];
  compute(key, state, at, value);
  return pack_vector(value, packed_type(key), ends_in_top_halves(key));
}

// Rows of less than a vector, by masked loads and stores.
QK_INLINE void run_short_rows(uint64_t key, loop_state *state, qk_stream result, ptrdiff_t rows, ptrdiff_t bytes) {
  for (;; result.data += result.row_stride) {
    v_store_short(result.data, compute_vector(key, state, (part){.short_bytes = bytes}), bytes);
    if (--rows == 0) return;
    FOR_PLACES(advance_operand, key, state);
  }
}

QK_INLINE void run_loop(uint64_t key, const qk_fused *fused, const qk_stream *streams, const qk_fused_rows *rows) {
  loop_state state;
  state.factors = rows->factors;
  FOR_PLACES(start_operand, key, &state, fused, streams);
  qk_stream result = streams[0];
  if (is_narrow(key) && MASKS_LOADS && rows->short_bytes)
    return run_short_rows(key, &state, result, rows->rows, rows->short_bytes);

  const int size = qk_size(stored_type(key));
  const int block = vectors * lanes_of(key);
  const ptrdiff_t first_block = rows->first_block;
  const ptrdiff_t blocks_end = rows->blocks_end;
  const bool is_streamed = rows->streams_blocks;
  const bool is_beyond_caches = result.prefetches || is_streamed;
  for (ptrdiff_t rows_left = rows->rows;; result.data += result.row_stride) {
    ptrdiff_t col = first_block;
    for (; is_beyond_caches && col < blocks_end; col += block) {
      FOR_PLACES(prefetch_operand, key, &state, col);
      if (result.ahead) qk_prefetch_all(result.data + col * size + result.ahead, block * size);
      run_block(key, &state, result.data, col, is_streamed);
    }
    for (; col < blocks_end; col += block) run_block(key, &state, result.data, col, false);
    for (int i = 0; i < rows->vector_count; i++) {
      const vi32 packed = compute_vector(key, &state, (part){.col = rows->vectors[i]});
      memcpy(result.data + rows->vectors[i] * size, &packed, lanes_of(key) * size);
    }
    if (--rows_left == 0) return;
    FOR_PLACES(advance_operand, key, &state);
  }
}

// The words of the list.
#define LOAD(type) QK_LOAD_KEY(QK_LOAD_AS_IT_IS, QK_##type)
#define AS_FLOAT(type) QK_LOAD_KEY(QK_LOAD_AS_FLOAT, QK_##type)
#define IN_LANES(type) QK_LOAD_KEY(QK_LOAD_NARROW, QK_##type)
#define FLOAT(step, type) QK_STEP_KEY(QK_OP_FLOAT + QK_STEP_##step, QK_##type)
#define INTEGER(step, type) QK_STEP_KEY(QK_OP_INTEGER + QK_STEP_##step, QK_##type)
#define FUNCTION(step) FLOAT(step, NO_TYPE)
#define BYTES(step, type) QK_STEP_KEY(QK_OP_##step##_##type, QK_U8)
#define WORDS(step, type) QK_STEP_KEY(QK_OP_##step##_##type, QK_U16)
#define ROUND FUNCTION(round)
#define QUANTIZE QK_STEP_KEY(QK_OP_QUANTIZE, QK_F32)

// A float32 is stored as the bits of an int32. Missing steps are 0.
#define KEY(...) KEY_OF_FOUR(__VA_ARGS__, 0, 0, 0, 0, 0)
#define KEY_OF_FOUR(load, to, a, b, c, d, ...) \
  ((load) | QK_STORE_KEY(QK_##to == QK_F32 ? QK_S32 : QK_##to) | QK_PLACED_KEY(0, a) | QK_PLACED_KEY(1, b) | \
   QK_PLACED_KEY(2, c) | QK_PLACED_KEY(3, d))

// A loop is named after its line in the list.
#define JOINED(a, b) a##b
#define NAMED_BY(line) JOINED(loop_, line)

#define LOOP(...) \
  static void NAMED_BY(__LINE__)(const qk_program *program, const qk_stream *streams, const qk_fused_rows *rows) { \
    run_loop(KEY(__VA_ARGS__), &program->fused, streams, rows); \
  }
#include "fused_list.h"
#undef LOOP

static qk_fused_loop *find(uint64_t key) {
#define LOOP(...) \
  case KEY(__VA_ARGS__): return NAMED_BY(__LINE__);
  switch (key) {
#include "fused_list.h"
    default: return NULL;
  }
#undef LOOP
}

#define LOOP(...) {.loop = NAMED_BY(__LINE__), .key = KEY(__VA_ARGS__), .name = #__VA_ARGS__},
static const qk_named_loop all[] = {
#include "fused_list.h"
    {0}};
#undef LOOP

const qk_fused_loops LOOPS = {.find = find, .all = all};
