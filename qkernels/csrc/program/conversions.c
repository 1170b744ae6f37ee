// The nodes that loading and storing take: dequantizing, quantizing and casting.
#include "nodes.h"

qk_value qk_graph_dequantize(qk_graph *graph, qk_value value, qk_value scale, qk_value zero_point) {
  const qk_range small = {INT16_MIN, UINT16_MAX};
  if (!scale) return zero_point ? qk_graph_apply(graph, QK_STEP_sub, value, zero_point) : value;
  if (zero_point) {
    const bool is_exact_in_floats =
        qk_within(range_of(graph, value), small) && qk_within(range_of(graph, zero_point), small);
    value = is_exact_in_floats ? qk_graph_apply(graph, QK_STEP_sub, qk_as_float(graph, value), zero_point)
                               : qk_graph_apply(graph, QK_STEP_sub_to_float, value, zero_point);
  }
  return qk_graph_apply(graph, QK_STEP_mul, qk_as_float(graph, value), scale);
}

qk_value qk_graph_prepare_cast(qk_graph *graph, qk_value value, qk_type type) {
  const bool is_wide = qk_type_of(graph, value) == QK_F64 || (qk_is_constant(graph, value) && is_float(graph, value));
  if (is_wide && type == QK_S32) return qk_add_operation(graph, QK_OP_LOAD_ROUNDED, false, QK_NO_VALUE, value);
  if (is_wide && type != QK_F32) return qk_add_operation(graph, QK_OP_LOAD_TO_ODD, true, QK_NO_VALUE, value);
  const bool reaches_rounded_integers = type == QK_BF16 || type == QK_E8M0;
  if (reaches_rounded_integers && !is_float(graph, value) && !qk_within(range_of(graph, value), EXACT_IN_FLOAT32))
    return qk_add_operation(graph, QK_OP_INTEGER + QK_STEP_to_odd_float, true, value, QK_NO_VALUE);
  return value;
}

// Dividing by a power of two equals multiplying by its reciprocal, if that is a normal float.
static bool has_exact_reciprocal(const qk_graph *graph, qk_value scale) {
  if (!qk_is_constant(graph, scale)) return false;
  const int32_t bits = (qk_constant){.real = (float)graph->nodes[scale].number}.integer & INT32_MAX;
  return bits % (1 << 23) == 0 && bits > 0 && bits < 254 << 23;
}

// For a type of under 32 bits, to whose range the value is about to be saturated.
static qk_value add_zero_point(qk_graph *graph, qk_value value, qk_value zero_point) {
  return zero_point ? qk_add_operation(graph, QK_OP_INTEGER + QK_STEP_add_small, false, value, zero_point) : value;
}

static qk_value quantize_to_bytes(qk_graph *graph, qk_value value, qk_value scale, qk_value zero_point) {
  const bool folds = qk_is_constant(graph, zero_point);
  qk_node node = {QK_OP_QUANTIZE, .declared = QK_NO_TYPE, .range = ANY_INT32};
  node.inputs[0] = (uint16_t)value;
  node.inputs[1] = (uint16_t)qk_as_float(graph, scale);
  node.inputs[2] = (uint16_t)(folds ? zero_point : qk_graph_integer(graph, 0));
  value = qk_graph_node(graph, &node);
  return folds ? value : add_zero_point(graph, value, zero_point);
}

static qk_value round_to_codes(qk_graph *graph, qk_value value, int size, qk_value scale, qk_value zero_point) {
  if (has_exact_reciprocal(graph, scale)) {
    value = qk_graph_apply(graph, QK_STEP_mul, value, qk_graph_real(graph, 1 / (float)graph->nodes[scale].number));
  } else if (scale && size == 1) {
    return quantize_to_bytes(graph, value, scale, zero_point);
  } else if (scale) {
    value = qk_graph_apply(graph, QK_STEP_div, value, scale);
  }
  if (!zero_point) return qk_graph_apply(graph, QK_STEP_round, value, QK_NO_VALUE);
  if (size == 4) return qk_add_operation(graph, QK_OP_FLOAT + QK_STEP_round_and_add, false, value, zero_point);
  value = qk_add_operation(graph, QK_OP_FLOAT + QK_STEP_round_small, false, value, QK_NO_VALUE);
  return add_zero_point(graph, value, zero_point);
}

qk_value qk_graph_convert(qk_graph *graph, qk_value value, qk_type type, qk_value scale, qk_value zero_point) {
  if (qk_is_float(type) || scale) value = qk_as_float(graph, value);
  if (qk_is_float(type)) return scale ? qk_graph_apply(graph, QK_STEP_div, value, scale) : value;
  if (type == QK_BOOL) {
    const bool is_truth = !is_float(graph, value) && qk_within(range_of(graph, value), qk_type_range(QK_BOOL));
    const qk_value zero = is_float(graph, value) ? qk_graph_real(graph, 0) : qk_graph_integer(graph, 0);
    return is_truth ? value : qk_graph_apply(graph, QK_STEP_ne, value, zero);
  }
  if (is_float(graph, value)) return round_to_codes(graph, value, qk_size(type), scale, zero_point);
  return zero_point ? qk_graph_apply(graph, QK_STEP_add, value, zero_point) : value;
}

// Only a bound that is tighter than `unless` gets a step.
static qk_value clamp(qk_graph *graph, qk_value value, qk_range bounds, qk_range unless) {
  if (bounds.low > unless.low)
    value = qk_graph_apply(graph, QK_STEP_max, value, qk_graph_integer(graph, (int32_t)bounds.low));
  if (bounds.high < unless.high)
    value = qk_graph_apply(graph, QK_STEP_min, value, qk_graph_integer(graph, (int32_t)bounds.high));
  return value;
}

qk_value qk_graph_quantize(qk_graph *graph, qk_value value, qk_type type, qk_value scale, qk_value zero_point,
                           qk_code_rule rule) {
  if (rule.rounding != QK_HALF_EVEN) {
    value = qk_make_whole(graph, qk_graph_convert(graph, value, QK_F32, scale, QK_NO_VALUE), rule.rounding);
    scale = QK_NO_VALUE;
  }
  return clamp(graph, qk_graph_convert(graph, value, type, scale, zero_point), rule.codes, qk_type_range(type));
}

qk_value qk_graph_narrow(qk_graph *graph, qk_value value, qk_type type) {
  if (qk_is_small_float(type))
    return qk_graph_apply(graph, QK_STEP_through_E4M3 + (type - QK_E4M3), value, QK_NO_VALUE);
  if (type == QK_F16) return qk_graph_apply(graph, QK_STEP_through_float16, value, QK_NO_VALUE);
  if (type == QK_BF16) return qk_graph_apply(graph, QK_STEP_through_bfloat16, value, QK_NO_VALUE);
  if (type == QK_F32) {
    // A float64 operand would otherwise still be compared with all its bits.
    return qk_type_of(graph, value) == QK_F64 ? qk_graph_apply(graph, QK_STEP_mul, value, qk_graph_real(graph, 1))
                                              : value;
  }
  return clamp(graph, value, qk_type_range(type), range_of(graph, value));
}

// The type that the kernel packs a result's lanes into.
static qk_type packed_type(qk_type type) {
  if (type == QK_F32) return QK_S32;
  return qk_size(type) == 1 && type != QK_S8 ? QK_U8 : type;
}

void qk_graph_store(qk_graph *graph, int slot, qk_value value) {
  const qk_type type = graph->job.operands[slot].type;
  const qk_range codes = qk_type_range(type);
  if (qk_is_small_float(type))
    value = qk_add_operation(graph, QK_OP_FLOAT + QK_STEP_encode_E4M3 + (type - QK_E4M3), false, value, QK_NO_VALUE);
  if (qk_is_part_byte(type)) value = qk_graph_narrow(graph, value, type);
  if (qk_is_part_byte(type) && codes.low < 0)
    value = qk_graph_apply(graph, QK_STEP_and, value, qk_graph_integer(graph, (int32_t)(codes.high - codes.low)));
  qk_graph_node(graph, &(qk_node){QK_OP_STORE + packed_type(type), .inputs = {(uint16_t)value}, .slot = (uint8_t)slot});
}

bool qk_graph_only_copies(const qk_graph *graph, qk_value value) {
  const bool keeps_type = graph->job.operands[0].type == qk_type_of(graph, value);
  return keeps_type && !graph->job.more_results && graph->nodes[graph->count - 1].inputs[0] == value;
}
