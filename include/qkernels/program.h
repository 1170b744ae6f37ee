// What the elementwise kernels run: instructions for a machine with one running value, or the key of a fused loop.
#pragma once
#include "qkernels/job.h"
#include "qkernels/steps.h"

#define X(name, ...) QK_STEP_##name,
typedef enum { QK_STEPS(X) QK_STEP_COUNT } qk_step;
#undef X

// Opcodes. Those that are followed by a gap are bases, to which a step or a type is added.
enum {
  QK_OP_INTEGER = 0,
  QK_OP_FLOAT = QK_OP_INTEGER + QK_STEP_COUNT,
  QK_OP_QUANTIZE = QK_OP_FLOAT + QK_STEP_COUNT,  // round(value / operand) + constant `extra[0]`, for 8 bits or fewer
#define X(name, type) QK_OP_##name##_##type,
  QK_NARROW_STEPS(X)
#undef X
  // A fused loop has no steps but those above.
  QK_OP_LOAD,                              // operand -> value
  QK_OP_FETCH = QK_OP_LOAD + QK_NO_TYPE,   // operand -> temporary `extra[0]`, in 32-bit lanes
  QK_OP_STORE = QK_OP_FETCH + QK_NO_TYPE,  // value -> result; the last instruction is one
  QK_OP_KEEP = QK_OP_STORE + QK_NO_TYPE,   // value -> temporary
  QK_OP_CHOOSE,                            // the value where temporary `extra[0]` is not 0, and else the operand
  QK_OP_CHOOSE_OTHER,                      // the reverse
  QK_OP_LOAD_NARROW,                       // operand -> value, in its own width
  // These read a float64 operand without first rounding it to the nearest float32.
  QK_OP_LOAD_TO_ODD,   // operand -> a float that any later rounding treats as the operand itself
  QK_OP_LOAD_ROUNDED,  // operand -> the nearest int32
  QK_OP_COMPARE_F64,   // an integer value -> a float with the sign of value - operand
#define X(name, type) QK_OP_##name##_from_##type,
  QK_WIDENING_STEPS(X)
#undef X
      QK_OP_COUNT
};
_Static_assert(QK_OP_LOAD < 255, "a key has a byte for each step");

QK_INLINE bool qk_is_store(int opcode) { return opcode >= QK_OP_STORE && opcode < QK_OP_KEEP; }

// That of a load or a fetch, and else QK_NO_TYPE.
QK_INLINE qk_type qk_type_read_by(int opcode) {
  if (opcode < QK_OP_LOAD || opcode >= QK_OP_STORE) return QK_NO_TYPE;
  return (qk_type)(opcode - (opcode < QK_OP_FETCH ? QK_OP_LOAD : QK_OP_FETCH));
}

// A slot names an operand of the job or, counting on from those, a constant of the program. From QK_TEMPORARY up, it
// names one block of 32-bit lanes in the kernel. An instruction that has no operand has QK_NO_SLOT.
enum { QK_NO_SLOT = 0, QK_TEMPORARY = 1 << 15 };

typedef struct {
  uint16_t opcode, slot;
  uint16_t extra[2];  // a step's further operands: constants or temporaries
  bool to_float;      // for a load or a fetch
} qk_instruction;

enum { QK_FUSED_STEPS = 4, QK_MOST_FUSED_STREAMS = 8, QK_MOST_CONSTANT_STREAMS = 8 };

// A short program may have a loop of its own, which its key describes. From the lowest bits up, the key holds how the
// first operand is loaded, its type, the stored type, and each step's opcode and operand type. A fetch counts as part
// of its step. In narrow lanes only the size of a type matters, so all types are QK_U8 or QK_U16.
typedef enum { QK_LOAD_AS_IT_IS, QK_LOAD_AS_FLOAT, QK_LOAD_NARROW } qk_load_mode;
enum { QK_MODE_BITS = 2, QK_TYPE_BITS = 5, QK_OPCODE_BITS = 8 };
enum { QK_ENDS_BITS = QK_MODE_BITS + 2 * QK_TYPE_BITS, QK_STEP_BITS = QK_OPCODE_BITS + QK_TYPE_BITS };
#define QK_LOAD_KEY(mode, type) ((mode) | (type) << QK_MODE_BITS)
#define QK_STORE_KEY(type) ((type) << (QK_MODE_BITS + QK_TYPE_BITS))
#define QK_STEP_KEY(opcode, type) (((opcode) + 1) << QK_TYPE_BITS | (type))  // so that 0 is no step
#define QK_PLACED_KEY(position, step_key) ((uint64_t)(step_key) << (QK_ENDS_BITS + (position) * QK_STEP_BITS))

// How a fused loop covers each of its rows: whole blocks from `first_block` up to `blocks_end`, and single vectors for
// the elements around them. Those may overlap each other and the blocks.
typedef struct {
  ptrdiff_t rows;
  ptrdiff_t first_block, blocks_end;
  bool streams_blocks;
  int vector_count;
  ptrdiff_t vectors[8];   // their columns
  ptrdiff_t short_bytes;  // unless 0, each row is only this long, which is less than a vector
  const float *factors;   // unless NULL, what a QUANTIZE multiplies by for each of its scales
} qk_fused_rows;

struct qk_program;
typedef void qk_fused_loop(const struct qk_program *program, const qk_stream *streams, const qk_fused_rows *rows);

typedef struct {
  qk_fused_loop *loop;
  uint8_t slots[1 + QK_FUSED_STEPS];  // of the load and of each step
  uint8_t scale, zero_point;          // of a QUANTIZE, or QK_NO_SLOT
  uint8_t load_size, store_size;      // of an element
} qk_fused;

// How a float becomes an integer code.
typedef struct {
  qk_rounding rounding;
  qk_range codes;
} qk_code_rule;

QK_INLINE qk_code_rule qk_plain_rule(qk_type type) { return (qk_code_rule){QK_HALF_EVEN, qk_type_range(type)}; }

// A program that only quantizes to, or dequantizes from, a type of one byte.
typedef struct {
  uint8_t source, scale, zero_point;  // slots
  qk_type from, to, scale_type, zero_point_type;
  qk_code_rule rule;
} qk_groups;

// A program from one byte to another, whose other operands may be constant along a row.
typedef struct {
  qk_kernel *direct;
  int input;     // its slot
  int shortest;  // run that pays for a table
} qk_lookup;

typedef union {
  int32_t integer;
  float real;
} qk_constant;

typedef union {
  qk_constant lane;
  double wide;
} qk_pooled_constant;

// It has no pointers into itself, so that it can be copied. The instructions follow the constants.
typedef struct qk_program {
  int streams;     // the job's operands
  int lane_bytes;  // 4, unless every step runs in narrower lanes
  int length, temporaries, constant_count;
  int code_offset;  // in bytes
  qk_fused fused;
  qk_groups groups;
  qk_lookup lookup;
  qk_pooled_constant constants[];
} qk_program;

QK_INLINE qk_instruction *qk_code_of(const qk_program *program) {
  return (qk_instruction *)((char *)program + program->code_offset);
}

// For the kernels whose programs are so short that their constants fit among the streams.
QK_INLINE void qk_add_constant_streams(const qk_program *program, qk_stream *streams) {
  for (int i = 0; i < program->constant_count; i++)
    streams[program->streams + i] = (qk_stream){.data = (char *)&program->constants[i], .splat = true};
}

// The interpreter needs memory for its temporaries, and for three bindings of two steps for each instruction. It takes
// that from the stack or, above a limit, from the job's scratch memory.
enum { QK_BOUND_STEP_BYTES = 40, QK_LARGEST_BLOCK_BYTES = 1024, QK_MOST_STACK_BYTES = 32 << 10 };

QK_INLINE ptrdiff_t qk_interpreter_bytes(const qk_program *program) {
  return QK_LINE + program->temporaries * QK_LARGEST_BLOCK_BYTES + 3 * (2 * program->length + 1) * QK_BOUND_STEP_BYTES;
}
