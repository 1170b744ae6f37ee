// Chains of elementwise steps: their compiler, and the instructions that it emits.
#pragma once
#include "qkernels/job.h"
#include "qkernels/steps.h"

#define X(name, ...) QK_STEP_##name,
typedef enum { QK_STEPS(X) QK_STEP_COUNT } qk_step;
#undef X

typedef struct {
  const char *name;
  int operands;
  bool on_integers, on_floats, is_heavy;
} qk_step_info;

extern const qk_step_info qk_steps[QK_STEP_COUNT];
enum { QK_PUBLIC_STEP_COUNT = QK_STEP_flip };

QK_INLINE bool qk_is_comparison(qk_step step) { return step >= QK_STEP_eq && step <= QK_STEP_ge; }

// Takes the range of an integer value through a step. Returns the cheapest step that is right for those ranges.
qk_step qk_bound_step(qk_step step, qk_range *value, qk_range operand);

// Opcodes. The first five are bases, to which a step or a type is added.
enum {
  QK_OP_INTEGER = 0,
  QK_OP_FLOAT = QK_OP_INTEGER + QK_STEP_COUNT,
  QK_OP_LOAD = QK_OP_FLOAT + QK_STEP_COUNT,  // operand -> value
  QK_OP_FETCH = QK_OP_LOAD + QK_NO_TYPE,     // operand -> temporary `extra[0]`, in 32-bit lanes
  QK_OP_STORE = QK_OP_FETCH + QK_NO_TYPE,    // value -> result; ends the program
  QK_OP_KEEP = QK_OP_STORE + QK_NO_TYPE,     // value -> temporary
  QK_OP_LOAD_NARROW,                         // operand -> value, in its own width
  QK_OP_QUANTIZE,                            // round(value / operand) + constant `extra[0]`, for 8 bits or fewer
  // These read a float64 operand without first rounding it to the nearest float32.
  QK_OP_LOAD_TO_ODD,   // operand -> a float that any later rounding treats as the operand itself
  QK_OP_LOAD_ROUNDED,  // operand -> the nearest int32
  QK_OP_COMPARE_F64,   // an integer value -> a float with the sign of value - operand
#define X(name, type) QK_OP_##name##_##type,
  QK_NARROW_STEPS(X)
#undef X
#define X(name, type) QK_OP_##name##_from_##type,
      QK_WIDENING_STEPS(X)
#undef X
          QK_OP_COUNT
};
_Static_assert(QK_OP_COUNT < 256, "an opcode is a byte");

// A slot names an operand of the job or, from QK_TEMPORARY up, one block of 32-bit lanes in the kernel.
enum { QK_NO_SLOT = 0, QK_TEMPORARY = QK_MAX_OPERANDS, QK_KEPT = QK_TEMPORARY + 3, QK_SLOTS = QK_KEPT + 2 };

typedef struct {
  uint8_t opcode, slot;
  uint8_t extra[2];  // a step's further operands: constants or temporaries
  bool to_float;     // for a load or a fetch
} qk_instruction;

enum { QK_MAX_POST_OPS = 32, QK_MAX_INSTRUCTIONS = 6 * QK_MAX_POST_OPS + 32 };
enum { QK_FUSED_STEPS = 4, QK_MOST_FUSED_STREAMS = 8 };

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

// A program that only quantizes to, or dequantizes from, a type of one byte.
typedef struct {
  uint8_t source, scale, zero_point;  // slots
  qk_type from, to, scale_type, zero_point_type;
} qk_groups;

// A program from one byte to another, whose other operands may be constant along a row.
typedef struct {
  qk_kernel *direct;
  int input;     // its slot
  int shortest;  // run that pays for a table
} qk_lookup;

typedef struct qk_program {
  int length, streams;
  int lane_bytes;  // 4, unless every step runs in narrower lanes
  qk_fused fused;
  qk_groups groups;
  qk_lookup lookup;
  qk_instruction code[QK_MAX_INSTRUCTIONS];
} qk_program;

typedef union {
  int32_t integer;
  float real;
} qk_constant;

typedef struct {
  qk_job job;  // slot 0 is the result
  qk_program program;
  bool is_float;   // of the running value
  qk_range range;  // of an integer value
  bool kept_is_float[QK_SLOTS - QK_KEPT];
  qk_range ranges[QK_SLOTS];
  qk_constant constants[QK_MAX_OPERANDS];
  double unrounded[QK_MAX_OPERANDS];  // the value of a float constant before it became a float32
  bool is_full;                       // a slot or an instruction was lost, so the chain must not run
} qk_chain;

void qk_chain_init(qk_chain *chain);
// These return a slot, which serves one step.
int qk_chain_array(qk_chain *chain, const qk_array *array);
int qk_chain_integer(qk_chain *chain, int32_t value);
int qk_chain_real(qk_chain *chain, double value);
int qk_chain_keep(qk_chain *chain, int which);  // sets the value aside; `which` is 0 or 1
bool qk_chain_is_float(const qk_chain *chain, int slot);

QK_INLINE bool qk_chain_is_constant(const qk_chain *chain, int slot) {
  return slot < QK_TEMPORARY && chain->job.operands[slot].data == (const char *)&chain->constants[slot];
}

// Scales and zero points may be QK_NO_SLOT. The caller has checked that the step suits the types.
void qk_chain_load(qk_chain *chain, int slot, int scale, int zero_point);
// In place of the load, for a chain that only stores the value: it is then rounded just once, from its own type.
void qk_chain_load_to_cast(qk_chain *chain, int slot);
void qk_chain_apply(qk_chain *chain, qk_step step, int slot);  // a step with at most one operand
// `rounding` counts single, double and double_up from 0.
void qk_chain_rescale(qk_chain *chain, int rounding, int multiplier, int shift, int zero_point);
void qk_chain_select(qk_chain *chain, int condition, int chosen, int other);  // in place of the load
void qk_chain_store(qk_chain *chain, int scale, int zero_point);
// Picks the kernel for a stored chain whose job has its shape, and returns the kernel's name.
const char *qk_chain_finish(qk_chain *chain, const qk_backend *backend);

// Tells a finished chain that it does no more than convert slot 1 with these parameters.
void qk_chain_only_converts(qk_chain *chain, const qk_backend *backend, int scale, int zero_point);
