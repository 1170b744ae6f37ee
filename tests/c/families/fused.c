// Every fused loop. Its key says what it does, so a new line in the list is checked without a new line here.
#include <math.h>
#include <string.h>

#include "families.h"
#include "harness/check.h"
#include "harness/numbers.h"
#include "harness/operands.h"
#include "harness/random.h"
#include "programs.h"
#include "steps.h"

enum { TRIALS = 40 };
enum { RESULT, LOADED };  // the steps' operands follow these

typedef enum { ON_INTEGERS, ON_FLOATS, IN_NARROW_LANES, QUANTIZING } step_kind;

typedef struct {
  step_kind kind;
  qk_step step;
  qk_type lane_type;  // of narrow lanes
  qk_type operand_type;
  int slot;  // of the operand; a zero point has the one after its scale's
} loop_step;

typedef struct {
  qk_kernel *kernel;
  qk_fused_loop *loop;
  qk_load_mode mode;
  qk_type from, to;
  int step_count, operand_count;
  loop_step steps[QK_FUSED_STEPS];
} subject;

static loop_step decode_opcode(int opcode) {
  if (opcode < QK_OP_FLOAT) return (loop_step){.kind = ON_INTEGERS, .step = opcode - QK_OP_INTEGER};
  if (opcode < QK_OP_QUANTIZE) return (loop_step){.kind = ON_FLOATS, .step = opcode - QK_OP_FLOAT};
#define X(name, type) \
  if (opcode == QK_OP_##name##_##type) \
    return (loop_step){.kind = IN_NARROW_LANES, .step = QK_STEP_##name, .lane_type = QK_##type};
  QK_NARROW_STEPS(X)
#undef X
  return (loop_step){.kind = QUANTIZING};
}

static int take_bits(uint64_t *key, int count) {
  const int taken = *key & ((1 << count) - 1);
  *key >>= count;
  return taken;
}

static subject decode_key(uint64_t key) {
  subject s = {.operand_count = 1 + LOADED};
  s.mode = take_bits(&key, QK_MODE_BITS);
  s.from = take_bits(&key, QK_TYPE_BITS);
  s.to = take_bits(&key, QK_TYPE_BITS);
  while (key) {
    const qk_type operand_type = take_bits(&key, QK_TYPE_BITS);
    loop_step step = decode_opcode(take_bits(&key, QK_OPCODE_BITS) - 1);
    step.operand_type = operand_type;
    step.slot = operand_type == QK_NO_TYPE ? QK_NO_SLOT : s.operand_count++;
    if (step.kind == QUANTIZING) s.operand_count++;
    s.steps[s.step_count++] = step;
  }
  return s;
}

static qk_program program_of(const subject *s) {
  qk_fused fused = {.loop = s->loop, .slots = {LOADED}, .load_size = qk_size(s->from), .store_size = qk_size(s->to)};
  for (int i = 0; i < s->step_count; i++) {
    fused.slots[1 + i] = s->steps[i].slot;
    if (s->steps[i].kind != QUANTIZING) continue;
    fused.scale = s->steps[i].slot;
    fused.zero_point = s->steps[i].slot + 1;
  }
  return fused_program(fused, s->operand_count, s->mode == QK_LOAD_NARROW ? qk_size(s->to) : sizeof(int32_t));
}

// The compiler gives some steps only operands in a range.
static void limit_operand(operand *input, qk_step step) {
  enum { SMALL = 300, SMALL_SHIFT = 7, SHORTEST_SHIFT = 32, LONGEST_SHIFT = 62 };
  switch (step) {
    case QK_STEP_add_small:
    case QK_STEP_sub_small:
    case QK_STEP_mul_small: return fill_between(input, -SMALL, SMALL);
    case QK_STEP_shl_forward:
    case QK_STEP_shl_small:
    case QK_STEP_shr_small: return fill_between(input, 0, SMALL_SHIFT);
    case QK_STEP_high_single:
    case QK_STEP_high_double:
    case QK_STEP_high_double_up: return fill_between(input, 0, INT32_MAX);
    case QK_STEP_finish_shift: return fill_between(input, SHORTEST_SHIFT, LONGEST_SHIFT);
    case QK_STEP_where: return fill_between(input, -2, 2);
    default: return;
  }
}

static void draw_quantizer(const subject *s, int scale, operand *operands, shape shape) {
  operands[scale] = new_input(QK_F32, shape, is_timing() ? CONSTANT : random_layout());
  fill_with_scales(&operands[scale]);
  plant_ties(&operands[LOADED], &operands[scale]);
  operands[scale + 1] = new_input(QK_S32, shape, CONSTANT);
  fill_between(&operands[scale + 1], qk_type_range(s->to).low, qk_type_range(s->to).high);
}

static void draw_operands(const subject *s, operand *operands, shape shape) {
  operands[LOADED] = new_input(s->from, shape, one_in(4) ? random_layout() : random_full_layout());
  for (const loop_step *step = s->steps; step < s->steps + s->step_count; step++) {
    if (step->kind == QUANTIZING) {
      draw_quantizer(s, step->slot, operands, shape);
    } else if (step->slot != QK_NO_SLOT) {
      operands[step->slot] = new_input(step->operand_type, shape, random_layout());
      limit_operand(&operands[step->slot], step->step);
    }
  }
  operands[RESULT] = new_result_or_in_place(s->to, shape, &operands[LOADED]);
}

static lane read_lane(const operand *input, ptrdiff_t row, ptrdiff_t col, bool as_float) {
  const double value = value_before(input, row, col);
  lane read = as_float || qk_is_float(input->type) ? float_lane((float)value) : integer_lane(value);
  if (input->type == QK_F32) memcpy(&read.bits, element_before(input, row, col), sizeof read.bits);  // a NaN's too
  return read;
}

// Narrow lanes are only bits, until a step takes them as its own type.
static lane narrow_step(const loop_step *step, lane value, lane operand) {
  const lane a = integer_lane(load_element(&value.bits, step->lane_type));
  const lane b = integer_lane(load_element(&operand.bits, step->lane_type));
  lane result = {0};
  store_element(&result.bits, step->lane_type, value_of(integer_step(step->step, a, b)));
  return result;
}

static lane apply(const loop_step *step, lane value, const operand *operands, ptrdiff_t row, ptrdiff_t col) {
  lane operand = {0};
  if (step->slot != QK_NO_SLOT) operand = read_lane(&operands[step->slot], row, col, step->kind == ON_FLOATS);
  if (step->kind == ON_INTEGERS) return integer_step(step->step, value, operand);
  if (step->kind == ON_FLOATS) return float_step(step->step, value, operand);
  if (step->kind == IN_NARROW_LANES) return narrow_step(step, value, operand);
  // Codes have 8 bits or fewer, so far beyond those the loop may stop anywhere.
  const double zero_point = value_before(&operands[step->slot + 1], row, col);
  return integer_lane(converted(quantized(value_of(value), value_of(operand), zero_point), QK_S16));
}

static lane reference(const subject *s, const operand *operands, ptrdiff_t row, ptrdiff_t col) {
  lane value = read_lane(&operands[LOADED], row, col, s->mode == QK_LOAD_AS_FLOAT);
  for (int i = 0; i < s->step_count && !value.is_unspecified; i++) {
    const bool any_sign_of_zero = value.any_sign_of_zero;
    value = apply(&s->steps[i], value, operands, row, col);
    value.any_sign_of_zero |= any_sign_of_zero;
  }
  return value;
}

static bool agrees(const char *element, qk_type type, lane want) {
  if (want.is_unspecified || holds(element, type, value_of(want))) return true;
  const double got = load_element(element, type);
  if (want.error) return fabs(got - want.exact) <= want.error;
  return want.any_sign_of_zero && got == converted(value_of(want), type);
}

static void trial(const void *argument) {
  const subject *s = argument;
  const shape shape = random_shape();
  operand operands[QK_MOST_FUSED_STREAMS];
  draw_operands(s, operands, shape);
  const qk_program program = program_of(s);
  run_elementwise(s->kernel, (qk_context){.program = &program}, operands, s->operand_count, shape);

  operand *result = &operands[RESULT];
  for (ptrdiff_t row = 0; row < shape.rows; row++)
    for (ptrdiff_t col = 0; col < shape.cols; col++) {
      const lane want = reference(s, operands, row, col);
      if (want.is_float && result->type == QK_S32) result->type = QK_F32;  // a key names both alike
      if (!agrees(element_at(result, row, col), result->type, want))
        return fail_at(operands, s->operand_count, row, col, value_of(want));
    }
}

// The library takes the first list that has a loop.
static qk_fused_loop *find_loop(const qk_backend *backend, uint64_t key) {
  for (int i = 0; i < COUNT_OF(backend->loops) && backend->loops[i]; i++) {
    qk_fused_loop *found = backend->loops[i]->find(key);
    if (found) return found;
  }
  return NULL;
}

static void every_loop_is_found(const void *argument) {
  const qk_fused_loops *loops = argument;
  for (const qk_named_loop *named = loops->all; named->name; named++)
    if (loops->find(named->key) != named->loop) fail("the key of %s finds another loop, or none", named->name);
}

void check_fused(const qk_backend *backend) {
  for (int i = 0; i < COUNT_OF(backend->loops) && backend->loops[i]; i++) {
    check(every_loop_is_found, backend->loops[i], 1, "find, in list %d", i);
    for (const qk_named_loop *named = backend->loops[i]->all; named->name; named++) {
      subject s = decode_key(named->key);
      s.kernel = backend->binary->fused;
      s.loop = named->loop;
      const bool is_superseded = find_loop(backend, named->key) != named->loop;
      check(trial, &s, TRIALS, "%s%s", named->name, is_superseded ? ", superseded" : "");
    }
  }
}
