// Elementwise work as a typed graph. A chain is a graph without branches.
//
// A node never changes, and comes after its inputs. Building one settles its type: conversions become nodes of their
// own, and the range of an integer picks the cheapest step that is right. Compiling turns what the results need into a
// program.
#pragma once
#include "qkernels/program.h"

typedef struct {
  const char *name;
  int operands;
  bool on_integers, on_floats, is_heavy;
} qk_step_info;

extern const qk_step_info qk_steps[QK_STEP_COUNT];
enum { QK_PUBLIC_STEP_COUNT = QK_STEP_flip };

QK_INLINE bool qk_is_comparison(qk_step step) { return step >= QK_STEP_eq && step <= QK_STEP_ge; }
QK_INLINE bool qk_is_rounding(qk_step step) { return step >= QK_STEP_round && step <= QK_STEP_trunc; }

// Takes the range of an integer value through a step. Returns the cheapest step that is right for those ranges.
qk_step qk_bound_step(qk_step step, qk_range *value, qk_range operand);

typedef int qk_value;  // the number of a node
enum { QK_NO_VALUE = 0, QK_MOST_INPUTS = 4 };
enum { QK_NODE_OPERAND = QK_OP_COUNT, QK_NODE_CONSTANT };

typedef struct {
  uint16_t opcode;  // that of an instruction, or one of the two above
  uint16_t inputs[QK_MOST_INPUTS];
  uint8_t slot;  // of an operand, or of the result that a store writes
  bool is_float;
  qk_type declared;  // the type that the caller gave an operand or constant; QK_NO_TYPE if it had none
  qk_range range;    // of an integer
  double number;     // of a constant, before any rounding to float32
} qk_node;

// The nodes, and room to compile them, start out within the graph. A larger graph moves to the heap.
enum { QK_INLINE_NODES = 48, QK_MOST_NODES = 6 << 10, QK_COMPILED_NODE_BYTES = 104 };

typedef struct {
  qk_job job;  // slot 0 is the first result
  qk_node *nodes;
  int count, capacity;
  bool is_full;         // an operand or a node was lost, so the graph must not be compiled
  qk_program *program;  // once it is compiled
  _Alignas(8) char memory[QK_INLINE_NODES * (sizeof(qk_node) + QK_COMPILED_NODE_BYTES) + sizeof(qk_program)];
} qk_graph;

void qk_graph_init(qk_graph *graph);
void qk_graph_release(qk_graph *graph);

QK_INLINE bool qk_is_constant(const qk_graph *graph, qk_value value) {
  return graph->nodes[value].opcode == QK_NODE_CONSTANT;
}

// NULL unless the value is an operand of the job.
QK_INLINE qk_array *qk_array_of(const qk_graph *graph, qk_value value) {
  const qk_node *node = &graph->nodes[value];
  return node->opcode == QK_NODE_OPERAND ? (qk_array *)&graph->job.operands[node->slot] : NULL;
}

// The type in which an operand or a constant lies in memory, or else that of the value's lanes.
QK_INLINE qk_type qk_type_of(const qk_graph *graph, qk_value value) {
  const qk_array *array = qk_array_of(graph, value);
  return array ? array->type : graph->nodes[value].is_float ? QK_F32 : QK_S32;
}

int qk_graph_slot(qk_graph *graph, const qk_array *array);  // adds an array to the job
qk_value qk_graph_node(qk_graph *graph, const qk_node *node);
qk_value qk_graph_array(qk_graph *graph, const qk_array *array);
qk_value qk_graph_integer(qk_graph *graph, int32_t value);
qk_value qk_graph_real(qk_graph *graph, double value);

// The caller has checked that the step suits the types. Operands, scales and zero points may be QK_NO_VALUE.
qk_value qk_graph_apply(qk_graph *graph, qk_step step, qk_value value, qk_value operand);
qk_value qk_graph_select(qk_graph *graph, qk_value condition, qk_value chosen, qk_value other);
qk_value qk_graph_rescale(qk_graph *graph, qk_value value, qk_fixed_rounding rounding, qk_value multiplier,
                          qk_value shift, qk_value zero_point);

qk_value qk_graph_dequantize(qk_graph *graph, qk_value value, qk_value scale, qk_value zero_point);
// For an operand that is only stored: it is then rounded just once, from its own type.
qk_value qk_graph_prepare_cast(qk_graph *graph, qk_value value, qk_type type);
// All that storing does to a value, short of narrowing its lanes.
qk_value qk_graph_convert(qk_graph *graph, qk_value value, qk_type type, qk_value scale, qk_value zero_point);
// Likewise for an integer type, with any rounding and range.
qk_value qk_graph_quantize(qk_graph *graph, qk_value value, qk_type type, qk_value scale, qk_value zero_point,
                           qk_code_rule rule);
// These two take a value that has been converted. The first gives what storing it and loading it again would.
qk_value qk_graph_narrow(qk_graph *graph, qk_value value, qk_type type);
void qk_graph_store(qk_graph *graph, int slot, qk_value value);

// Gives the job its program and kernel, once it has its shape and all its stores. Returns the kernel's name.
const char *qk_graph_compile(qk_graph *graph, const qk_backend *backend);
// Tells a compiled graph that it does no more than convert slot 1 with these parameters.
void qk_graph_only_converts(qk_graph *graph, const qk_backend *backend, qk_value scale, qk_value zero_point,
                            qk_code_rule rule);
// Whether the graph only stores this value to slot 0, which has the same type.
bool qk_graph_only_copies(const qk_graph *graph, qk_value value);

// Quantizing a float to a byte. The codes are unsigned here; those of int8 are 128 higher, and get their top bit
// flipped.
typedef struct {
  float scale;
  int32_t zero_point;
  uint8_t lowest, highest, flipped_bits;
} qk_byte_store;

// Whether the graph only clamps the float in this slot, and quantizes it to a byte with a positive scale, all by
// constants.
bool qk_graph_only_quantizes(const qk_graph *graph, int slot, qk_byte_store *store);
