// Builds the nodes of a graph, and settles their types.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "nodes.h"

enum { NONE, LIGHT, HEAVY, PARTS };
#define X(name, operands, integers, floats) {#name, operands, integers != NONE, floats != NONE, floats == HEAVY},
const qk_step_info qk_steps[QK_STEP_COUNT] = {QK_STEPS(X)};
#undef X

void qk_graph_init(qk_graph *graph) {
  qk_job_init(&graph->job);
  graph->job.count = 1;
  graph->nodes = (qk_node *)graph->memory;
  graph->nodes[QK_NO_VALUE] = (qk_node){.opcode = QK_OP_KEEP, .range = ANY_INT32};
  graph->count = 1;
  graph->capacity = QK_INLINE_NODES;
  graph->is_full = false;
  graph->program = NULL;
}

void qk_graph_release(qk_graph *graph) {
  if (graph->capacity > QK_INLINE_NODES) free(graph->nodes);
}

static bool grow(qk_graph *graph) {
  const int capacity = 2 * graph->capacity;
  if (capacity > QK_MOST_NODES) return false;
  qk_node *nodes = malloc(capacity * (sizeof(qk_node) + QK_COMPILED_NODE_BYTES) + sizeof(qk_program));
  if (!nodes) return false;
  memcpy(nodes, graph->nodes, graph->count * sizeof *nodes);
  qk_graph_release(graph);
  graph->nodes = nodes;
  graph->capacity = capacity;
  return true;
}

// A full table hands out its last entry again, so that building can go on until the caller looks at `is_full`.
qk_value qk_graph_node(qk_graph *graph, const qk_node *node) {
  if (graph->count == graph->capacity && !grow(graph)) {
    graph->is_full = true;
    graph->count--;
  }
  graph->nodes[graph->count] = *node;
  return graph->count++;
}

int qk_graph_slot(qk_graph *graph, const qk_array *array) {
  qk_job *job = &graph->job;
  if (job->count == QK_MAX_OPERANDS) {
    graph->is_full = true;
    job->count--;
  }
  job->operands[job->count] = *array;
  return job->count++;
}

qk_value qk_graph_array(qk_graph *graph, const qk_array *array) {
  const qk_node node = {
      .opcode = QK_NODE_OPERAND,
      .slot = (uint8_t)qk_graph_slot(graph, array),
      .is_float = qk_is_float(array->type),
      .declared = array->type,
      .range = qk_type_range(array->type),
  };
  return qk_graph_node(graph, &node);
}

qk_value qk_graph_integer(qk_graph *graph, int32_t value) {
  return qk_graph_node(graph,
                       &(qk_node){QK_NODE_CONSTANT, .declared = QK_NO_TYPE, .range = {value, value}, .number = value});
}

qk_value qk_graph_real(qk_graph *graph, double value) {
  return qk_graph_node(graph, &(qk_node){QK_NODE_CONSTANT, .is_float = true, .declared = QK_NO_TYPE, .number = value});
}

static qk_node operation(int opcode, bool is_float, qk_value first, qk_value second) {
  return (qk_node){(uint16_t)opcode, .inputs = {(uint16_t)first, (uint16_t)second}, .is_float = is_float,
                   .declared = QK_NO_TYPE, .range = ANY_INT32};
}

qk_value qk_add_operation(qk_graph *graph, int opcode, bool is_float, qk_value first, qk_value second) {
  const qk_node node = operation(opcode, is_float, first, second);
  return qk_graph_node(graph, &node);
}

qk_value qk_as_float(qk_graph *graph, qk_value value) {
  if (value == QK_NO_VALUE || is_float(graph, value)) return value;
  if (qk_is_constant(graph, value)) return qk_graph_real(graph, graph->nodes[value].number);
  return qk_add_operation(graph, QK_OP_INTEGER + QK_STEP_to_float, true, value, QK_NO_VALUE);
}

qk_value qk_make_whole(qk_graph *graph, qk_value value, qk_rounding rounding) {
  return qk_add_operation(graph, QK_OP_FLOAT + QK_STEP_whole_nearest + (int)rounding, true, value, QK_NO_VALUE);
}

static qk_value add_step(qk_graph *graph, qk_step step, qk_value value, qk_value operand) {
  const bool rounds = qk_is_rounding(step);
  if (rounds && !is_float(graph, value)) return value;
  if (rounds && step != QK_STEP_round) {
    value = qk_make_whole(graph, value, (qk_rounding)(step - QK_STEP_round));
    step = QK_STEP_round;
  }
  qk_node node;
  if (is_float(graph, value) || is_float(graph, operand) || !qk_steps[step].on_integers) {
    value = qk_as_float(graph, value);
    node = operation(QK_OP_FLOAT + step, !rounds, value, qk_as_float(graph, operand));
  } else {
    qk_range range = range_of(graph, value);
    const bool gives_float = step == QK_STEP_add_to_float || step == QK_STEP_sub_to_float;
    node =
        operation(QK_OP_INTEGER + qk_bound_step(step, &range, range_of(graph, operand)), gives_float, value, operand);
    node.range = range;
  }
  if (qk_is_comparison(step)) {
    node.is_float = false;
    node.range = qk_type_range(QK_BOOL);
  }
  return qk_graph_node(graph, &node);
}

// The comparison that gives the same with its sides exchanged.
static qk_step mirrored(qk_step step) {
  switch (step) {
    case QK_STEP_lt: return QK_STEP_gt;
    case QK_STEP_le: return QK_STEP_ge;
    case QK_STEP_gt: return QK_STEP_lt;
    case QK_STEP_ge: return QK_STEP_le;
    default: return step;
  }
}

int qk_reversed_opcode(int opcode) {
  if (opcode == QK_OP_CHOOSE) return QK_OP_CHOOSE_OTHER;
  if (opcode >= QK_OP_QUANTIZE) return NO_OPCODE;
  const int base = opcode < QK_OP_FLOAT ? QK_OP_INTEGER : QK_OP_FLOAT;
  const qk_step step = (qk_step)(opcode - base);
  switch (step) {
    case QK_STEP_add:
    case QK_STEP_mul:
    case QK_STEP_min:
    case QK_STEP_max:
    case QK_STEP_and:
    case QK_STEP_or:
    case QK_STEP_xor:
    case QK_STEP_flip:
    case QK_STEP_add_small:
    case QK_STEP_mul_small: return opcode;
    case QK_STEP_sub: return base + QK_STEP_rsub;
    case QK_STEP_rsub: return base + QK_STEP_sub;
    case QK_STEP_div: return base + QK_STEP_rdiv;
    case QK_STEP_rdiv: return base + QK_STEP_div;
    default: return qk_is_comparison(step) ? base + (int)mirrored(step) : NO_OPCODE;
  }
}

static qk_value compare_integer_with_float(qk_graph *graph, qk_step step, qk_value integer, qk_value real) {
  const bool is_constant = qk_is_constant(graph, real);
  const double number = graph->nodes[real].number;
  // A small constant can move between the same two integers, to where float32 compares it with any integer exactly.
  if (is_constant && !(isfinite(number) && fabs(number) >= 0x1p23))
    return add_step(graph, step, integer, qk_graph_real(graph, (floor(number) + ceil(number)) / 2));
  const bool is_wide = is_constant || qk_type_of(graph, real) == QK_F64;
  if (!is_wide && qk_within(range_of(graph, integer), EXACT_IN_FLOAT32)) return add_step(graph, step, integer, real);
  const int opcode = is_wide ? QK_OP_COMPARE_F64 : QK_OP_INTEGER + QK_STEP_compare_float;
  const qk_value sign = qk_add_operation(graph, opcode, true, integer, real);
  return add_step(graph, step, sign, qk_graph_real(graph, 0));
}

qk_value qk_graph_apply(qk_graph *graph, qk_step step, qk_value value, qk_value operand) {
  if (!qk_is_comparison(step) || is_float(graph, value) == is_float(graph, operand))
    return add_step(graph, step, value, operand);
  if (is_float(graph, value)) {
    const bool is_plain = !qk_is_constant(graph, value) && qk_type_of(graph, value) != QK_F64;
    if (is_plain && qk_within(range_of(graph, operand), EXACT_IN_FLOAT32)) return add_step(graph, step, value, operand);
    return compare_integer_with_float(graph, mirrored(step), operand, value);
  }
  return compare_integer_with_float(graph, step, value, operand);
}

// As a chain, which can run in narrow lanes or in a loop of its own: flip the bits that the other value has, clear
// where that is wanted, and flip them again.
static qk_node select_by_flipping(qk_graph *graph, qk_value condition, qk_value chosen, qk_value other) {
  const bool floats = is_float(graph, chosen);
  const qk_step flip = floats ? QK_STEP_flip : QK_STEP_xor;
  const qk_value wanted = add_step(graph, QK_STEP_where, add_step(graph, flip, chosen, other), condition);
  return operation((floats ? QK_OP_FLOAT : QK_OP_INTEGER) + flip, floats, wanted, other);
}

qk_value qk_graph_select(qk_graph *graph, qk_value condition, qk_value chosen, qk_value other) {
  const qk_range range = qk_union(range_of(graph, chosen), range_of(graph, other));
  const bool floats = is_float(graph, chosen) || is_float(graph, other);
  if (floats) {
    chosen = qk_as_float(graph, chosen);
    other = qk_as_float(graph, other);
  }
  if (is_float(graph, condition)) condition = add_step(graph, QK_STEP_ne, condition, qk_graph_real(graph, 0));
  qk_node node = operation(QK_OP_CHOOSE, floats, chosen, other);
  node.inputs[2] = (uint16_t)condition;
  const bool has_mask = qk_is_constant(graph, condition) || qk_type_of(graph, condition) == QK_BOOL;
  if (has_mask) node = select_by_flipping(graph, condition, chosen, other);
  node.range = range;
  return qk_graph_node(graph, &node);
}

qk_value qk_graph_rescale(qk_graph *graph, qk_value value, qk_fixed_rounding rounding, qk_value multiplier,
                          qk_value shift, qk_value zero_point) {
  const bool rounds_half_up = rounding <= QK_DOUBLE_UP;
  const bool has_constants = qk_is_constant(graph, multiplier) && qk_is_constant(graph, shift);
  // Up to a shift of 31 the double roundings are single, and a small multiplier can be scaled up with its shift.
  if (rounds_half_up && has_constants && range_of(graph, shift).low <= 31) {
    const int32_t factor = (int32_t)range_of(graph, multiplier).low;
    const int32_t count = (int32_t)range_of(graph, shift).low;
    const int doublings = QK_MIN(32 - count, __builtin_clz(factor | 1) - 1);
    multiplier = qk_graph_integer(graph, factor << doublings);
    shift = qk_graph_integer(graph, count + doublings);
    rounding = QK_SINGLE;
  }
  if (rounds_half_up && range_of(graph, shift).low >= 32) {
    value = add_step(graph, QK_STEP_high_single + (int)rounding, value, multiplier);
    value = add_step(graph, QK_STEP_finish_shift, value, shift);
  } else if (rounds_half_up && qk_within(range_of(graph, shift), (qk_range){31, 31})) {
    value = add_step(graph, QK_STEP_high_double_up, value, multiplier);
  } else {
    qk_node node = operation(QK_OP_INTEGER + QK_STEP_rescale_single + (int)rounding, false, value, multiplier);
    node.inputs[2] = (uint16_t)shift;
    node.inputs[3] = (uint16_t)(zero_point ? zero_point : qk_graph_integer(graph, 0));
    return qk_graph_node(graph, &node);
  }
  return zero_point ? add_step(graph, QK_STEP_add, value, zero_point) : value;
}
