// Faster ways to run a graph without branches: in narrow lanes, and in a loop of its own.
#include "nodes.h"
#include "qkernels/binary.h"

bool qk_find_chain(const qk_graph *graph, chain *found) {
  if (graph->job.more_results) return false;
  const qk_node *store = &graph->nodes[graph->count - 1];
  chain_link backwards[MOST_LINKS];
  int steps = 0;
  qk_value value = store->inputs[0];
  for (; !leaf_of(graph, value); steps++) {
    const qk_node *node = &graph->nodes[value];
    const bool is_reversed = node->inputs[1] && !leaf_of(graph, node->inputs[1]);
    const int opcode = is_reversed ? qk_reversed_opcode(node->opcode) : node->opcode;
    const qk_value operand = node->inputs[!is_reversed];
    const bool is_link =
        opcode != NO_OPCODE && opcode < QK_OP_LOAD && !node->inputs[3] && (!operand || leaf_of(graph, operand));
    if (!is_link || steps + 1 == MOST_LINKS) return false;
    backwards[steps] = (chain_link){opcode, leaf_of(graph, operand), node->inputs[2]};
    value = node->inputs[is_reversed];
  }
  found->links[0] = (chain_link){.operand = leaf_of(graph, value)};
  for (int i = 0; i < steps; i++) found->links[steps - i] = backwards[i];
  found->length = 1 + steps;
  found->mode = leaf_of(graph, value) == value ? QK_LOAD_AS_IT_IS : QK_LOAD_AS_FLOAT;
  found->stored = (qk_type)(store->opcode - QK_OP_STORE);
  found->lane_bytes = 4;
  return true;
}

static int narrow_opcode(qk_step step, qk_type type) {
#define X(name, lane_type) \
  if (step == QK_STEP_##name && type == QK_##lane_type) return QK_OP_##name##_##lane_type;
  QK_NARROW_STEPS(X)
#undef X
  const bool is_bitwise = step == QK_STEP_and || step == QK_STEP_or || step == QK_STEP_xor;
  return is_bitwise ? narrow_opcode(step, qk_size(type) == 1 ? QK_U8 : QK_U16) : NO_OPCODE;
}

static bool fits(const qk_graph *graph, qk_value leaf, qk_type type) {
  if (!qk_is_constant(graph, leaf)) return qk_array_of(graph, leaf) && qk_type_of(graph, leaf) == type;
  return !qk_is_float(type) && !is_float(graph, leaf) && qk_within(range_of(graph, leaf), qk_type_range(type));
}

static qk_step narrow_step(qk_step step) {
  switch (step) {
    case QK_STEP_relu: return QK_STEP_max;
    case QK_STEP_add_small: return QK_STEP_add;
    case QK_STEP_sub_small: return QK_STEP_sub;
    default: return step;
  }
}

// Keeps 8- and 16-bit values in their own lanes. That saturates earlier than the store would, which is the same as
// long as only `min` and `max` follow.
bool qk_narrow_chain(qk_graph *graph, chain *steps) {
  const qk_type result = graph->job.operands[0].type;
  const qk_value first = steps->links[0].operand;
  const qk_type type = qk_is_constant(graph, first) ? result : qk_type_of(graph, first);
  if (steps->mode != QK_LOAD_AS_IT_IS || qk_size(type) > 2 || qk_size(type) != qk_size(result)) return false;
  if (qk_is_part_byte(type) || qk_is_small_float(type) || !fits(graph, first, type)) return false;

  chain narrowed = *steps;
  bool has_saturated = false;
  bool has_compared = false;
  for (chain_link *link = narrowed.links + 1; link < narrowed.links + narrowed.length; link++) {
    if (link->opcode >= QK_OP_FLOAT || has_compared) return false;
    if (link->opcode == QK_OP_INTEGER + QK_STEP_relu) link->operand = qk_graph_integer(graph, 0);
    const qk_step step = narrow_step((qk_step)(link->opcode - QK_OP_INTEGER));
    const bool selects = step == QK_STEP_where && qk_size(type) == 1;
    link->opcode = selects ? QK_OP_where_U8 : narrow_opcode(step, type);
    if (link->opcode == NO_OPCODE || !fits(graph, link->operand, selects ? QK_BOOL : type)) return false;
    if (has_saturated && step != QK_STEP_min && step != QK_STEP_max) return false;
    has_saturated |= step == QK_STEP_add || step == QK_STEP_sub;
    has_compared = qk_is_comparison(step);
  }
  const bool stores_as_it_is = result == type || result == QK_BOOL;  // for bool, the graph has made it 0 or 1
  if ((!has_compared && !stores_as_it_is) || (type == QK_BOOL && narrowed.length == 1)) return false;
  narrowed.mode = QK_LOAD_NARROW;
  narrowed.lane_bytes = qk_size(type);
  *steps = narrowed;
  return true;
}

void qk_emit_narrow_chain(qk_graph *graph, const chain *steps) {
  for (int i = 0; i < steps->length; i++)
    qk_emit(graph, i ? steps->links[i].opcode : QK_OP_LOAD_NARROW, qk_slot_of_leaf(graph, steps->links[i].operand));
  qk_emit(graph, QK_OP_STORE + QK_S32, 0);
}

// Loops are listed with the float32 operand second.
static void put_float32_second(const qk_graph *graph, chain *steps) {
  chain_link *links = steps->links;
  if (steps->length < 2 ||
      (links[1].opcode != QK_OP_FLOAT + QK_STEP_add && links[1].opcode != QK_OP_FLOAT + QK_STEP_mul))
    return;
  const qk_value other = links[1].operand;
  if (qk_type_of(graph, links[0].operand) != QK_F32 || qk_type_of(graph, other) == QK_F32) return;
  links[1].operand = links[0].operand;
  links[0].operand = other;
  steps->mode = is_float(graph, other) ? QK_LOAD_AS_IT_IS : QK_LOAD_AS_FLOAT;
}

static qk_type key_type(const qk_graph *graph, const chain *steps, qk_value leaf) {
  if (!leaf) return QK_NO_TYPE;
  if (steps->mode == QK_LOAD_NARROW) return steps->lane_bytes == 1 ? QK_U8 : QK_U16;
  return qk_type_of(graph, leaf);
}

bool qk_fuse_chain(qk_graph *graph, chain steps, const qk_backend *backend) {
  if (steps.length > 1 + QK_FUSED_STEPS || graph->job.count > QK_MOST_FUSED_STREAMS) return false;
  for (int slot = 1; slot < graph->job.count; slot++)
    if (qk_size(graph->job.operands[slot].type) > steps.lane_bytes) return false;
  put_float32_second(graph, &steps);
  const qk_type from = key_type(graph, &steps, steps.links[0].operand);
  const qk_type to = steps.mode == QK_LOAD_NARROW ? from : steps.stored;
  uint64_t key = QK_LOAD_KEY(steps.mode, from) | QK_STORE_KEY(to);
  for (int i = 1; i < steps.length; i++)
    key |= QK_PLACED_KEY(i - 1, QK_STEP_KEY(steps.links[i].opcode, key_type(graph, &steps, steps.links[i].operand)));

  qk_fused *fused = &graph->program->fused;
  for (int i = 0; i < 2 && backend->loops[i] && !fused->loop; i++) fused->loop = backend->loops[i]->find(key);
  if (!fused->loop) return false;
  fused->load_size = (uint8_t)qk_size(from);
  fused->store_size = (uint8_t)qk_size(to);
  for (int i = 0; i < steps.length; i++) {
    fused->slots[i] = (uint8_t)qk_slot_of_leaf(graph, steps.links[i].operand);
    if (i == 0 || steps.links[i].opcode != QK_OP_QUANTIZE) continue;
    fused->scale = fused->slots[i];
    fused->zero_point = (uint8_t)qk_slot_of_leaf(graph, steps.links[i].extra);
  }
  return true;
}
