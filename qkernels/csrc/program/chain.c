// Compiles a chain into instructions. It tracks the range of an integer value, to drop saturation that cannot happen.
#include <math.h>

#include "qkernels/program.h"

enum { NONE, LIGHT, HEAVY };
#define X(name, operands, integers, floats) {#name, operands, integers != NONE, floats != NONE, floats == HEAVY},
const qk_step_info qk_steps[QK_STEP_COUNT] = {QK_STEPS(X)};
#undef X

static const qk_range ANY_INT32 = {INT32_MIN, INT32_MAX};
static const qk_range EXACT_IN_FLOAT32 = {-(1 << 24), 1 << 24};

void qk_chain_init(qk_chain *chain) {
  qk_job_init(&chain->job);
  chain->job.count = 1;
  chain->program.length = 0;
  chain->program.lane_bytes = 4;
  chain->is_full = false;
}

// A full table hands out its last entry again, so that the compiler can go on until its caller looks at `is_full`.
static int next_entry(qk_chain *chain, int *used, int capacity) {
  if (*used < capacity) return (*used)++;
  chain->is_full = true;
  return capacity - 1;
}

int qk_chain_array(qk_chain *chain, const qk_array *array) {
  const int slot = next_entry(chain, &chain->job.count, QK_MAX_OPERANDS);
  chain->job.operands[slot] = *array;
  chain->ranges[slot] = qk_type_range(array->type);
  return slot;
}

static int add_constant(qk_chain *chain, qk_type type) {
  const int slot = qk_chain_array(chain, &(qk_array){.type = type});
  chain->job.operands[slot].data = (char *)&chain->constants[slot];
  return slot;
}

int qk_chain_integer(qk_chain *chain, int32_t value) {
  const int slot = add_constant(chain, QK_S32);
  chain->constants[slot].integer = value;
  chain->ranges[slot] = (qk_range){value, value};
  return slot;
}

int qk_chain_real(qk_chain *chain, double value) {
  const int slot = add_constant(chain, QK_F32);
  chain->constants[slot].real = (float)value;
  chain->unrounded[slot] = value;
  return slot;
}

static qk_type type_of(const qk_chain *chain, int slot) {
  if (slot < QK_KEPT) return chain->job.operands[slot].type;
  return chain->kept_is_float[slot - QK_KEPT] ? QK_F32 : QK_S32;
}

bool qk_chain_is_float(const qk_chain *chain, int slot) { return qk_is_float(type_of(chain, slot)); }

static qk_instruction *emit(qk_chain *chain, int opcode, int slot) {
  qk_instruction *instruction = &chain->program.code[next_entry(chain, &chain->program.length, QK_MAX_INSTRUCTIONS)];
  *instruction = (qk_instruction){.opcode = (uint8_t)opcode, .slot = (uint8_t)slot};
  return instruction;
}

// Returns a slot with the operand in 32-bit lanes. Only a step's first operand can be read from an array in place.
static int in_lanes(qk_chain *chain, int slot, bool as_float, int position) {
  if (slot == QK_NO_SLOT) return slot;
  const qk_type type = type_of(chain, slot);
  if (qk_chain_is_constant(chain, slot)) {
    if (as_float && type == QK_S32) {
      chain->constants[slot].real = (float)chain->constants[slot].integer;
      chain->job.operands[slot].type = QK_F32;
    }
    return slot;
  }
  if (type == (as_float ? QK_F32 : QK_S32) && (position == 0 || slot >= QK_KEPT)) return slot;
  qk_instruction *fetch = emit(chain, QK_OP_FETCH + type, slot);
  fetch->to_float = as_float;
  return fetch->extra[0] = (uint8_t)(QK_TEMPORARY + position);
}

static void make_float(qk_chain *chain) {
  if (chain->is_float) return;
  qk_instruction *last = &chain->program.code[chain->program.length - 1];
  if (last->opcode >= QK_OP_LOAD && last->opcode < QK_OP_FETCH)
    last->to_float = true;
  else
    emit(chain, QK_OP_INTEGER + QK_STEP_to_float, QK_NO_SLOT);
  chain->is_float = true;
}

static int widening_opcode(const qk_chain *chain, qk_step step, int slot) {
  if (qk_chain_is_constant(chain, slot)) return 0;
#define X(name, type) \
  if (step == QK_STEP_##name && type_of(chain, slot) == QK_##type) return QK_OP_##name##_from_##type;
  QK_WIDENING_STEPS(X)
#undef X
  return 0;
}

static void add_step(qk_chain *chain, qk_step step, int first, int second, int third) {
  if (step == QK_STEP_round && !chain->is_float) return;
  if (!qk_steps[step].on_integers || (first != QK_NO_SLOT && qk_chain_is_float(chain, first))) make_float(chain);
  const int widening = chain->is_float && first != QK_NO_SLOT ? widening_opcode(chain, step, first) : 0;
  if (widening) return (void)emit(chain, widening, first);
  const qk_range operand = first == QK_NO_SLOT ? ANY_INT32 : chain->ranges[first];
  const int opcode = chain->is_float ? QK_OP_FLOAT + step : QK_OP_INTEGER + qk_bound_step(step, &chain->range, operand);
  first = in_lanes(chain, first, chain->is_float, 0);
  second = in_lanes(chain, second, false, 1);
  third = in_lanes(chain, third, false, 2);
  qk_instruction *instruction = emit(chain, opcode, first);
  instruction->extra[0] = (uint8_t)second;
  instruction->extra[1] = (uint8_t)third;
  if (qk_is_comparison(step) || step == QK_STEP_round) {
    chain->is_float = false;
    chain->range = step == QK_STEP_round ? ANY_INT32 : qk_type_range(QK_BOOL);
  } else if (step == QK_STEP_add_to_float || step == QK_STEP_sub_to_float) {
    chain->is_float = true;
  }
}

static void add_simple_step(qk_chain *chain, qk_step step, int slot) {
  add_step(chain, step, slot, QK_NO_SLOT, QK_NO_SLOT);
}

// Whether a float operand has more bits than its nearest float32. If it is a constant, it becomes a float64 operand.
static bool widen_to_float64(qk_chain *chain, int slot) {
  if (qk_chain_is_constant(chain, slot) && type_of(chain, slot) == QK_F32)
    chain->job.operands[slot] = (qk_array){.data = (char *)&chain->unrounded[slot], .type = QK_F64};
  return type_of(chain, slot) == QK_F64;
}

// Whether float32 compares a constant with any integer exactly, after perhaps moving it between the same two integers.
static bool settle_constant(qk_chain *chain, int slot) {
  if (!qk_chain_is_constant(chain, slot)) return false;
  const double value = chain->unrounded[slot];
  if (isfinite(value) && fabs(value) >= 0x1p23) return false;
  chain->constants[slot].real = (float)((floor(value) + ceil(value)) / 2);
  return true;
}

static void compare_integer_with_float(qk_chain *chain, qk_step step, int slot) {
  if (settle_constant(chain, slot)) return add_simple_step(chain, step, slot);
  if (widen_to_float64(chain, slot)) {
    emit(chain, QK_OP_COMPARE_F64, slot);
  } else if (qk_within(chain->range, EXACT_IN_FLOAT32)) {
    return add_simple_step(chain, step, slot);
  } else {
    const int lanes = in_lanes(chain, slot, true, 0);
    emit(chain, QK_OP_INTEGER + QK_STEP_compare_float, lanes);
  }
  chain->is_float = true;
  add_simple_step(chain, step, qk_chain_real(chain, 0));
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

// Exchanges the sides where float32 would not be exact.
static void compare_float_with_integer(qk_chain *chain, qk_step step, int slot) {
  const qk_instruction last = chain->program.code[chain->program.length - 1];
  const bool loaded_constant = last.opcode == QK_OP_LOAD + QK_F32 && qk_chain_is_constant(chain, last.slot);
  int floats = last.slot;
  if (loaded_constant || last.opcode == QK_OP_LOAD + QK_F64) {
    chain->program.length--;  // that load would round it
  } else if (qk_within(chain->ranges[slot], EXACT_IN_FLOAT32)) {
    return add_simple_step(chain, step, slot);
  } else {
    floats = qk_chain_keep(chain, 1);
  }
  qk_chain_load(chain, slot, QK_NO_SLOT, QK_NO_SLOT);
  compare_integer_with_float(chain, mirrored(step), floats);
}

void qk_chain_apply(qk_chain *chain, qk_step step, int slot) {
  if (!qk_is_comparison(step) || chain->is_float == qk_chain_is_float(chain, slot))
    return add_simple_step(chain, step, slot);
  if (chain->is_float) return compare_float_with_integer(chain, step, slot);
  compare_integer_with_float(chain, step, slot);
}

// Scales a small constant multiplier up, and its shift with it. Up to a shift of 31, all roundings are single.
static int normalize(qk_chain *chain, int rounding, int multiplier, int shift) {
  if (!qk_chain_is_constant(chain, multiplier) || !qk_chain_is_constant(chain, shift)) return rounding;
  int32_t *m = &chain->constants[multiplier].integer, *s = &chain->constants[shift].integer;
  if (*s > 31) return rounding;
  const int doublings = QK_MIN(32 - *s, __builtin_clz(*m | 1) - 1);
  *m <<= doublings, *s += doublings;
  chain->ranges[multiplier] = (qk_range){*m, *m}, chain->ranges[shift] = (qk_range){*s, *s};
  return 0;
}

void qk_chain_rescale(qk_chain *chain, int rounding, int multiplier, int shift, int zero_point) {
  rounding = normalize(chain, rounding, multiplier, shift);
  if (chain->ranges[shift].low >= 32) {
    qk_chain_apply(chain, QK_STEP_high_single + rounding, multiplier);
    qk_chain_apply(chain, QK_STEP_finish_shift, shift);
  } else if (qk_within(chain->ranges[shift], (qk_range){31, 31})) {
    qk_chain_apply(chain, QK_STEP_high_double_up, multiplier);
  } else {
    return add_step(chain, QK_STEP_rescale_single + rounding, multiplier, shift,
                    zero_point ? zero_point : qk_chain_integer(chain, 0));
  }
  if (zero_point) qk_chain_apply(chain, QK_STEP_add, zero_point);
}

void qk_chain_select(qk_chain *chain, int condition, int chosen, int other) {
  const bool floats = qk_chain_is_float(chain, chosen) || qk_chain_is_float(chain, other);
  if (!floats && qk_chain_is_float(chain, condition)) {
    qk_chain_load(chain, condition, QK_NO_SLOT, QK_NO_SLOT);
    add_simple_step(chain, QK_STEP_ne, qk_chain_integer(chain, 0));
    condition = qk_chain_keep(chain, 0);
  }
  qk_chain_load(chain, chosen, QK_NO_SLOT, QK_NO_SLOT);
  qk_chain_apply(chain, floats ? QK_STEP_flip : QK_STEP_xor, other);
  qk_chain_apply(chain, QK_STEP_where, condition);
  qk_chain_apply(chain, floats ? QK_STEP_flip : QK_STEP_xor, other);
  chain->range = qk_union(chain->ranges[chosen], chain->ranges[other]);
}

void qk_chain_load(qk_chain *chain, int slot, int scale, int zero_point) {
  emit(chain, QK_OP_LOAD + type_of(chain, slot), slot);
  chain->is_float = qk_chain_is_float(chain, slot);
  chain->range = chain->ranges[slot];
  const qk_range small = {INT16_MIN, UINT16_MAX};
  const bool wide =
      !qk_within(chain->range, small) || (zero_point != QK_NO_SLOT && !qk_within(chain->ranges[zero_point], small));
  if (scale != QK_NO_SLOT && !wide) make_float(chain);  // the difference is then exact in floats too
  if (zero_point != QK_NO_SLOT)
    qk_chain_apply(chain, scale != QK_NO_SLOT && wide ? QK_STEP_sub_to_float : QK_STEP_sub, zero_point);
  if (scale != QK_NO_SLOT) qk_chain_apply(chain, QK_STEP_mul, scale);
}

void qk_chain_load_to_cast(qk_chain *chain, int slot) {
  const qk_type result = chain->job.operands[0].type;
  if (result != QK_F32 && widen_to_float64(chain, slot)) {
    emit(chain, result == QK_S32 ? QK_OP_LOAD_ROUNDED : QK_OP_LOAD_TO_ODD, slot);
    chain->is_float = result != QK_S32;
    chain->range = ANY_INT32;
    return;
  }
  qk_chain_load(chain, slot, QK_NO_SLOT, QK_NO_SLOT);
  // float16 ends far below the first integer that float32 rounds.
  if (result == QK_BF16 && !chain->is_float && !qk_within(chain->range, EXACT_IN_FLOAT32)) {
    emit(chain, QK_OP_INTEGER + QK_STEP_to_odd_float, QK_NO_SLOT);
    chain->is_float = true;
  }
}

int qk_chain_keep(qk_chain *chain, int which) {
  emit(chain, QK_OP_KEEP, QK_KEPT + which);
  chain->kept_is_float[which] = chain->is_float;
  chain->ranges[QK_KEPT + which] = chain->range;
  return QK_KEPT + which;
}

// Dividing by a power of two equals multiplying by its reciprocal, if that is a normal float.
static bool has_exact_reciprocal(const qk_chain *chain, int slot) {
  if (!qk_chain_is_constant(chain, slot)) return false;
  const int32_t bits = chain->constants[slot].integer & INT32_MAX;
  return bits % (1 << 23) == 0 && bits > 0 && bits < 254 << 23;
}

static void round_for_store(qk_chain *chain, int size, int scale, int zero_point) {
  if (scale != QK_NO_SLOT && has_exact_reciprocal(chain, scale)) {
    chain->constants[scale].real = 1 / chain->constants[scale].real;
    qk_chain_apply(chain, QK_STEP_mul, scale);
    scale = QK_NO_SLOT;
  }
  if (scale != QK_NO_SLOT && size == 1) {
    const bool folds = zero_point != QK_NO_SLOT && qk_chain_is_constant(chain, zero_point);
    scale = in_lanes(chain, scale, true, 0);
    emit(chain, QK_OP_QUANTIZE, scale)->extra[0] = (uint8_t)(folds ? zero_point : qk_chain_integer(chain, 0));
    if (folds) zero_point = QK_NO_SLOT;
  } else {
    if (scale != QK_NO_SLOT) qk_chain_apply(chain, QK_STEP_div, scale);
    const qk_step step = zero_point == QK_NO_SLOT ? QK_STEP_round
                         : size < 4               ? QK_STEP_round_small
                                                  : QK_STEP_round_and_add;
    emit(chain, QK_OP_FLOAT + step, size < 4 ? QK_NO_SLOT : in_lanes(chain, zero_point, false, 0));
  }
  if (size < 4 && zero_point != QK_NO_SLOT)
    emit(chain, QK_OP_INTEGER + QK_STEP_add_small, in_lanes(chain, zero_point, false, 0));
  chain->is_float = false;
  chain->range = ANY_INT32;
}

void qk_chain_store(qk_chain *chain, int scale, int zero_point) {
  qk_type type = chain->job.operands[0].type;
  if (qk_is_float(type) || scale != QK_NO_SLOT) make_float(chain);
  if (type == QK_BOOL) {
    if (chain->is_float || !qk_within(chain->range, qk_type_range(QK_BOOL)))
      add_simple_step(chain, QK_STEP_ne, qk_chain_integer(chain, 0));
  } else if (chain->is_float && !qk_is_float(type)) {
    round_for_store(chain, qk_size(type), scale, zero_point);
  } else if (zero_point != QK_NO_SLOT) {
    qk_chain_apply(chain, QK_STEP_add, zero_point);
  }
  if (type == QK_S4 || type == QK_U4) {
    qk_chain_apply(chain, QK_STEP_max, qk_chain_integer(chain, (int32_t)qk_type_range(type).low));
    qk_chain_apply(chain, QK_STEP_min, qk_chain_integer(chain, (int32_t)qk_type_range(type).high));
    if (type == QK_S4) qk_chain_apply(chain, QK_STEP_and, qk_chain_integer(chain, 15));
  }
  if (type == QK_BOOL || type == QK_S4 || type == QK_U4) type = QK_U8;
  emit(chain, QK_OP_STORE + (type == QK_F32 ? QK_S32 : type), 0);
  chain->program.streams = chain->job.count;
}
