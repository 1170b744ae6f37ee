// Turns a graph into instructions. They run in the order of the nodes, and a value that is needed later than the next
// step waits in a temporary.
#include <string.h>

#include "nodes.h"

enum {
  MOST_NODE_INSTRUCTIONS = 6,    // a keep, a load, three fetches and the step
  FETCHED = QK_MOST_INPUTS - 1,  // the first temporaries hold a step's operands
};

typedef struct {
  uint16_t uses;       // that are still to come
  uint16_t temporary;  // its slot, or QK_NO_SLOT
  uint16_t free_slot;  // an entry of the stack of temporaries that can be used again
} node_state;

_Static_assert(QK_MOST_INPUTS * sizeof(qk_pooled_constant) + MOST_NODE_INSTRUCTIONS * sizeof(qk_instruction) +
                       sizeof(node_state) <=
                   QK_COMPILED_NODE_BYTES,
               "a graph has room to compile each node");
_Static_assert(QK_MAX_OPERANDS + QK_MOST_INPUTS * QK_MOST_NODES <= QK_TEMPORARY, "each constant can have a slot");

typedef struct {
  qk_graph *graph;
  node_state *states;
  int free_count;
  qk_value running;  // the value in the registers
} emitter;

void qk_start_program(qk_graph *graph) {
  graph->program = (qk_program *)(graph->nodes + graph->capacity);
  *graph->program = (qk_program){
      .streams = graph->job.count,
      .lane_bytes = 4,
      .temporaries = FETCHED,
      .code_offset = (int)(sizeof(qk_program) + QK_MOST_INPUTS * graph->count * sizeof(qk_pooled_constant)),
  };
}

qk_instruction *qk_emit(qk_graph *graph, int opcode, int slot) {
  qk_instruction *instruction = qk_code_of(graph->program) + graph->program->length++;
  *instruction = (qk_instruction){.opcode = (uint16_t)opcode, .slot = (uint16_t)slot};
  return instruction;
}

static int add_constant(qk_program *program, qk_pooled_constant constant) {
  program->constants[program->constant_count] = constant;
  return program->streams + program->constant_count++;
}

int qk_slot_of_leaf(qk_graph *graph, qk_value leaf) {
  const qk_node *node = &graph->nodes[leaf];
  if (node->opcode != QK_NODE_CONSTANT) return node->slot;
  if (node->is_float) return add_constant(graph->program, (qk_pooled_constant){.lane.real = (float)node->number});
  return add_constant(graph->program, (qk_pooled_constant){.lane.integer = (int32_t)node->number});
}

static void count_uses(emitter *e) {
  const qk_graph *graph = e->graph;
  memset(e->states, 0, graph->count * sizeof *e->states);
  for (qk_value value = graph->count - 1; value > QK_NO_VALUE; value--) {
    const qk_node *node = &graph->nodes[value];
    if (!e->states[value].uses && !qk_is_store(node->opcode)) continue;
    for (int i = 0; i < QK_MOST_INPUTS; i++) e->states[node->inputs[i]].uses += node->inputs[i] != QK_NO_VALUE;
  }
}

static void finish_use(emitter *e, qk_value value) {
  node_state *state = &e->states[value];
  if (value != QK_NO_VALUE && --state->uses == 0 && state->temporary)
    e->states[e->free_count++].free_slot = state->temporary;
}

// Before the registers change. `taken` is how many of the running value's uses the next instruction makes from them.
static void keep_if_needed(emitter *e, int taken) {
  node_state *state = &e->states[e->running];
  if (e->running == QK_NO_VALUE || state->uses <= taken || state->temporary) return;
  state->temporary = e->free_count ? e->states[--e->free_count].free_slot
                                   : (uint16_t)(QK_TEMPORARY + e->graph->program->temporaries++);
  qk_emit(e->graph, QK_OP_KEEP, state->temporary);
}

static void load(emitter *e, qk_value value) {
  const qk_value leaf = leaf_of(e->graph, value);
  if (leaf) {
    qk_emit(e->graph, QK_OP_LOAD + qk_type_of(e->graph, leaf), qk_slot_of_leaf(e->graph, leaf))->to_float =
        leaf != value;
  } else {
    qk_emit(e->graph, QK_OP_LOAD + QK_S32, e->states[value].temporary);
  }
}

// Returns a slot with the operand in 32-bit lanes. Only a step's first operand can be read from an array in place.
static int in_lanes(emitter *e, int opcode, qk_value value, int position) {
  const qk_value leaf = leaf_of(e->graph, value);
  if (!leaf) return e->states[value].temporary;
  const qk_type type = qk_type_of(e->graph, leaf);
  const int slot = qk_slot_of_leaf(e->graph, leaf);
  const bool is_in_lanes = leaf == value && (type == QK_F32 || type == QK_S32);
  const bool takes_constants = position == 0 || opcode < QK_OP_CHOOSE;
  if (qk_is_constant(e->graph, leaf) ? takes_constants : is_in_lanes && position == 0) return slot;
  qk_instruction *fetch = qk_emit(e->graph, QK_OP_FETCH + type, slot);
  fetch->to_float = leaf != value;
  fetch->extra[0] = (uint16_t)(QK_TEMPORARY + position);
  return fetch->extra[0];
}

// The opcode that converts this operand as it goes, or NO_OPCODE.
static int widening_opcode(const qk_graph *graph, int opcode, qk_value operand) {
  const qk_array *array = qk_array_of(graph, leaf_of(graph, operand));
  if (!array) return NO_OPCODE;
#define X(name, from) \
  if (opcode == QK_OP_FLOAT + QK_STEP_##name && array->type == QK_##from) return QK_OP_##name##_from_##from;
  QK_WIDENING_STEPS(X)
#undef X
  return NO_OPCODE;
}

static void emit_step(emitter *e, const qk_node *node) {
  qk_graph *graph = e->graph;
  const qk_value operand = node->inputs[1];
  const int widening = widening_opcode(graph, node->opcode, operand);
  const bool reads_float64 = node->opcode >= QK_OP_LOAD_TO_ODD && node->opcode <= QK_OP_COMPARE_F64;
  if (qk_is_store(node->opcode)) {
    qk_emit(graph, node->opcode, node->slot);
  } else if (reads_float64 && qk_is_constant(graph, operand)) {
    qk_emit(graph, node->opcode,
            add_constant(graph->program, (qk_pooled_constant){.wide = graph->nodes[operand].number}));
  } else if (reads_float64 || widening != NO_OPCODE) {
    qk_emit(graph, reads_float64 ? node->opcode : widening, qk_slot_of_leaf(graph, leaf_of(graph, operand)));
  } else {
    int slots[FETCHED];
    for (int i = 0; i < FETCHED; i++) slots[i] = in_lanes(e, node->opcode, node->inputs[1 + i], i);
    qk_instruction *instruction = qk_emit(graph, node->opcode, slots[0]);
    instruction->extra[0] = (uint16_t)slots[1];
    instruction->extra[1] = (uint16_t)slots[2];
  }
}

static void emit_node(emitter *e, qk_value value) {
  qk_node node = e->graph->nodes[value];
  const bool runs_as_operand =
      e->running != QK_NO_VALUE && node.inputs[1] == e->running && node.inputs[0] != e->running;
  if (runs_as_operand && qk_reversed_opcode(node.opcode) != NO_OPCODE) {
    node.opcode = (uint16_t)qk_reversed_opcode(node.opcode);
    node.inputs[1] = node.inputs[0];
    node.inputs[0] = (uint16_t)e->running;
  }
  const bool continues = node.inputs[0] == e->running;
  keep_if_needed(e, continues);
  if (!continues && node.inputs[0] != QK_NO_VALUE) load(e, node.inputs[0]);
  emit_step(e, &node);
  for (int i = 0; i < QK_MOST_INPUTS; i++) finish_use(e, node.inputs[i]);
  e->running = value;
}

void qk_emit_graph(qk_graph *graph) {
  emitter e = {
      .graph = graph,
      .states = (node_state *)(qk_code_of(graph->program) + MOST_NODE_INSTRUCTIONS * graph->count),
  };
  count_uses(&e);
  for (qk_value value = 1; value < graph->count; value++) {
    const bool is_needed = e.states[value].uses || qk_is_store(graph->nodes[value].opcode);
    if (is_needed && !leaf_of(graph, value)) emit_node(&e, value);
  }
}
