// What the passes over a graph share.
#pragma once
#include "qkernels/graph.h"

static const qk_range ANY_INT32 = {INT32_MIN, INT32_MAX};
static const qk_range EXACT_IN_FLOAT32 = {-(1 << 24), 1 << 24};

QK_INLINE bool is_float(const qk_graph *graph, qk_value value) { return graph->nodes[value].is_float; }
QK_INLINE qk_range range_of(const qk_graph *graph, qk_value value) { return graph->nodes[value].range; }

qk_value qk_as_float(qk_graph *graph, qk_value value);
qk_value qk_make_whole(qk_graph *graph, qk_value value, qk_rounding rounding);  // the float stays one
// A node of one opcode. Unless it is a float, it may be any int32.
qk_value qk_add_operation(qk_graph *graph, int opcode, bool is_float, qk_value first, qk_value second);

// An operand, a constant or an operand that is only converted to float needs no instruction of its own: whichever uses
// it reads it from memory. This returns that operand or constant, or QK_NO_VALUE for any other value.
QK_INLINE qk_value leaf_of(const qk_graph *graph, qk_value value) {
  const qk_node *node = &graph->nodes[value];
  if (node->opcode == QK_NODE_OPERAND || node->opcode == QK_NODE_CONSTANT) return value;
  const bool converts_operand = node->opcode == QK_OP_INTEGER + QK_STEP_to_float && qk_array_of(graph, node->inputs[0]);
  return converts_operand ? node->inputs[0] : QK_NO_VALUE;
}

// The opcode that gives the same with its two inputs exchanged, or NO_OPCODE.
enum { NO_OPCODE = -1 };
int qk_reversed_opcode(int opcode);

// Emitting a program, into the memory that follows the nodes.
void qk_start_program(qk_graph *graph);
qk_instruction *qk_emit(qk_graph *graph, int opcode, int slot);
int qk_slot_of_leaf(qk_graph *graph, qk_value leaf);  // a constant gets a new one each time
void qk_emit_graph(qk_graph *graph);

// A graph without branches: a leaf, steps whose operands are leaves, and a store.
enum { MOST_LINKS = 11 };

typedef struct {
  int opcode;
  qk_value operand, extra;  // leaves
} chain_link;

typedef struct {
  chain_link links[MOST_LINKS];  // the first has only its operand
  int length;
  qk_load_mode mode;
  qk_type stored;  // as in the store's opcode
  int lane_bytes;
} chain;

// Each of these returns false if it does not apply.
bool qk_find_chain(const qk_graph *graph, chain *found);
bool qk_narrow_chain(qk_graph *graph, chain *steps);
bool qk_fuse_chain(qk_graph *graph, chain steps, const qk_backend *backend);
void qk_emit_narrow_chain(qk_graph *graph, const chain *steps);
