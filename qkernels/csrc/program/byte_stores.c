// Recognizes the commonest end of a layer, which a tile can apply to its sums while they are still in registers.
#include <math.h>

#include "nodes.h"

static bool has_constant(const qk_graph *graph, const qk_node *node, int opcode) {
  return node->opcode == opcode && qk_is_constant(graph, node->inputs[1]);
}

static float constant_of(const qk_graph *graph, const qk_node *node, int input) {
  return (float)graph->nodes[node->inputs[input]].number;
}

// Undoes `round_to_codes`. Returns the value that is quantized, or QK_NO_VALUE.
static qk_value find_rounding(const qk_graph *graph, const qk_node *node, qk_byte_store *store) {
  if (has_constant(graph, node, QK_OP_QUANTIZE)) {
    store->scale = constant_of(graph, node, 1);
    store->zero_point += (int32_t)constant_of(graph, node, 2);
    return node->inputs[0];
  }
  if (has_constant(graph, node, QK_OP_INTEGER + QK_STEP_add_small)) {
    store->zero_point += (int32_t)constant_of(graph, node, 1);
    node = &graph->nodes[node->inputs[0]];
  }
  if (node->opcode != QK_OP_FLOAT + QK_STEP_round && node->opcode != QK_OP_FLOAT + QK_STEP_round_small)
    return QK_NO_VALUE;
  const qk_node *rounded = &graph->nodes[node->inputs[0]];
  int exponent;
  const bool multiplies_by_power_of_two = has_constant(graph, rounded, QK_OP_FLOAT + QK_STEP_mul) &&
                                          frexpf(constant_of(graph, rounded, 1), &exponent) == 0.5f;
  if (!multiplies_by_power_of_two) return node->inputs[0];
  store->scale = 1 / constant_of(graph, rounded, 1);
  return rounded->inputs[0];
}

// Quantizing keeps the order of values, so a bound on them becomes one on their codes. The steps come last first.
static bool add_bound(const qk_graph *graph, const qk_node *node, qk_byte_store *store) {
  const bool is_relu = node->opcode == QK_OP_FLOAT + QK_STEP_relu;
  const bool is_upper = has_constant(graph, node, QK_OP_FLOAT + QK_STEP_min);
  if (!is_relu && !is_upper && !has_constant(graph, node, QK_OP_FLOAT + QK_STEP_max)) return false;
  const float code = rintf((is_relu ? 0 : constant_of(graph, node, 1)) / store->scale) + (float)store->zero_point;
  if (isnan(code)) return false;
  const uint8_t bound = (uint8_t)QK_MAX(store->lowest, QK_MIN(code, store->highest));
  *(is_upper ? &store->highest : &store->lowest) = bound;
  return true;
}

bool qk_graph_only_quantizes(const qk_graph *graph, int slot, qk_byte_store *store) {
  const qk_type type = graph->job.operands[0].type;
  if ((type != QK_S8 && type != QK_U8) || graph->job.more_results) return false;
  const uint8_t shift = type == QK_S8 ? 128 : 0;
  *store = (qk_byte_store){.scale = 1, .zero_point = shift, .highest = UINT8_MAX, .flipped_bits = shift};
  const qk_node *last = &graph->nodes[graph->count - 1];
  while (last->opcode == QK_NODE_CONSTANT) last--;  // which compiling may have added
  const qk_value value = find_rounding(graph, &graph->nodes[last->inputs[0]], store);
  if (!value || !(store->scale > 0)) return false;
  const qk_node *node = &graph->nodes[value];
  while (add_bound(graph, node, store)) node = &graph->nodes[node->inputs[0]];
  return node->opcode == QK_NODE_OPERAND && node->slot == slot && node->is_float;
}
