// quantize and dequantize in groups, between each float type and each type of code.
#include "families.h"
#include "harness/check.h"
#include "harness/numbers.h"
#include "harness/operands.h"
#include "harness/random.h"
#include "programs.h"

enum { TRIALS = 24 };
enum { RESULT, SOURCE, SCALE, ZERO_POINT };

static const qk_type REALS[] = {QK_F32, QK_F16, QK_BF16};
static const qk_type CODES[] = {QK_S8, QK_U8, QK_S4, QK_U4, QK_S2, QK_U2, QK_E4M3, QK_E2M1};

typedef struct {
  qk_kernel *kernel;
  qk_type from, to;
} subject;

// Each row is a group. The kernel prepares its parameters for 128 rows at a time.
static shape random_groups(void) {
  enum { FEW_ROWS = 20, MANY_ROWS = 300, SHORT_MULTIPLES = 4 };
  if (is_timing()) return (shape){.rows = 256, .cols = 2 * QK_GROUP_MULTIPLE};
  const bool are_long = one_in(4);
  const bool are_many = !are_long && one_in(6);
  shape groups;
  groups.rows = random_between(1, are_many ? MANY_ROWS : FEW_ROWS);
  groups.cols =
      QK_GROUP_MULTIPLE * random_between(1, are_long ? QK_LONGEST_GROUP / QK_GROUP_MULTIPLE : SHORT_MULTIPLES);
  return groups;
}

static operand new_parameter(qk_type type, shape shape) {
  return new_input(type, shape, one_in(4) ? CONSTANT : PER_ROW);
}

static qk_type random_real_type(void) { return one_in(2) ? REALS[random_between(0, COUNT_OF(REALS) - 1)] : QK_F32; }

static qk_type random_zero_point_type(qk_type code) {
  if (one_in(4)) return QK_S32;
  return one_in(3) ? random_real_type() : code;
}

static double reference(const operand *operands, bool has_zero_point, ptrdiff_t row, ptrdiff_t col) {
  const float value = value_before(&operands[SOURCE], row, col);
  const float scale = value_before(&operands[SCALE], row, col);
  const float zero_point = has_zero_point ? value_before(&operands[ZERO_POINT], row, col) : 0;
  if (qk_is_small_float(operands[RESULT].type)) return value / scale;
  if (qk_is_float(operands[RESULT].type)) return (value - zero_point) * scale;
  return quantized(value, scale, zero_point);
}

static void trial(const void *argument) {
  const subject *s = argument;
  const bool quantizes = qk_size(s->to) == 1;
  const qk_type code = quantizes ? s->to : s->from;
  const shape shape = random_groups();
  const bool has_zero_point = !qk_is_float(code) && !one_in(3);
  const int count = 1 + (has_zero_point ? ZERO_POINT : SCALE);

  operand operands[1 + ZERO_POINT];
  operands[SOURCE] = new_input(s->from, shape, DENSE);
  operands[SCALE] = new_parameter(random_real_type(), shape);
  fill_with_scales(&operands[SCALE]);
  if (quantizes) plant_ties(&operands[SOURCE], &operands[SCALE]);
  if (has_zero_point) {
    operands[ZERO_POINT] = new_parameter(random_zero_point_type(code), shape);
    fill_between(&operands[ZERO_POINT], qk_type_range(code).low, qk_type_range(code).high);
  }
  operands[RESULT] = new_result(s->to, shape, DENSE);

  const qk_program program = groups_program((qk_groups){
      .source = SOURCE,
      .scale = SCALE,
      .zero_point = has_zero_point ? ZERO_POINT : QK_NO_SLOT,
      .from = s->from,
      .to = s->to,
      .scale_type = operands[SCALE].type,
      .zero_point_type = has_zero_point ? operands[ZERO_POINT].type : QK_S32,
      .rule = qk_plain_rule(s->to),
  });
  run_elementwise(s->kernel, (qk_context){.program = &program}, operands, count, shape);
  for (ptrdiff_t row = 0; row < shape.rows; row++)
    for (ptrdiff_t col = 0; col < shape.cols; col++)
      expect_at(operands, count, row, col, reference(operands, has_zero_point, row, col));
}

static void check_conversion(const qk_backend *backend, qk_type from, qk_type to) {
  const subject s = {.kernel = backend->binary->groups, .from = from, .to = to};
  check(trial, &s, TRIALS, "%s to %s", type_name(from), type_name(to));
}

void check_groups(const qk_backend *backend) {
  for (int real = 0; real < COUNT_OF(REALS); real++)
    for (int code = 0; code < COUNT_OF(CODES); code++) {
      check_conversion(backend, REALS[real], CODES[code]);
      check_conversion(backend, CODES[code], REALS[real]);
    }
}
