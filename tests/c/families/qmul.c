// ele_qmul and ele_qadd, for each way in which their multipliers can vary.
#include "qkernels/qmul.h"

#include <math.h>

#include "families.h"
#include "harness/check.h"
#include "harness/numbers.h"
#include "harness/operands.h"
#include "harness/random.h"

enum { TRIALS = 60, PAIR_TRIALS = 20, CODED_OPERANDS = 3 };

typedef struct {
  qk_kernel *kernel;
  bool adds;
  layout multipliers;
} subject;

static qk_type type_of(const qk_qmul_program *program, int which) { return program->is_signed[which] ? QK_S8 : QK_U8; }

// The kernels have variants for plain int8, for uint8 throughout, and for any mix.
static qk_qmul_program random_program(void) {
  const bool is_mixed = one_in(3);
  const bool is_plain = !is_mixed && !one_in(2);
  qk_qmul_program program;
  for (int i = 0; i < CODED_OPERANDS; i++) {
    program.is_signed[i] = is_mixed ? one_in(2) : is_plain;
    const qk_range codes = qk_type_range(type_of(&program, i));
    program.zero_point[i] = is_plain ? 0 : (int)random_between(codes.low, codes.high);
    describe("zero point %d; ", program.zero_point[i]);
  }
  return program;
}

static void fill_with_multipliers(operand *multipliers, bool adds) {
  enum { MOST_DIVISOR = 200 };
  const float usual = adds ? 1 : 1.0f / INT8_MAX;  // so that few results saturate
  for (ptrdiff_t row = 0; row < multipliers->stored.rows; row++)
    for (ptrdiff_t col = 0; col < multipliers->stored.cols; col++) {
      // Multipliers such as 1/10 put many products next to a tie.
      const float drawn = one_in(3) ? 1.0f / random_between(1, MOST_DIVISOR) : usual * random_scale();
      const float allowed = copysignf(fminf(fabsf(drawn), QK_QMUL_LARGEST_MULTIPLIER), drawn);
      store_element(element_at(multipliers, row, col), QK_F32, allowed);
    }
}

static double reference(bool adds, const qk_qmul_program *program, const operand *operands, ptrdiff_t row,
                        ptrdiff_t col) {
  const float lhs = value_before(&operands[QK_QMUL_LHS], row, col) - program->zero_point[QK_QMUL_LHS];
  const float rhs = value_before(&operands[QK_QMUL_RHS], row, col) - program->zero_point[QK_QMUL_RHS];
  const float multiplier = value_before(&operands[QK_QMUL_MULTIPLIER], row, col);
  const double zero_point = program->zero_point[QK_QMUL_RESULT];
  if (!adds) return rintf(lhs * rhs * multiplier) + zero_point;
  const float rhs_multiplier = value_before(&operands[QK_QMUL_RHS_MULTIPLIER], row, col);
  return rintf(lhs * multiplier + rhs * rhs_multiplier) + zero_point;
}

static void run_and_compare(const subject *s, const qk_qmul_program *program, operand lhs, operand rhs, shape shape) {
  const int count = 1 + (s->adds ? QK_QMUL_RHS_MULTIPLIER : QK_QMUL_MULTIPLIER);
  operand operands[1 + QK_QMUL_RHS_MULTIPLIER] = {[QK_QMUL_LHS] = lhs, [QK_QMUL_RHS] = rhs};
  for (int i = QK_QMUL_MULTIPLIER; i < count; i++) {
    operands[i] = new_input(QK_F32, shape, s->multipliers);
    fill_with_multipliers(&operands[i], s->adds);
  }
  operands[QK_QMUL_RESULT] = new_result_or_in_place(type_of(program, QK_QMUL_RESULT), shape, &operands[QK_QMUL_LHS]);

  run_elementwise(s->kernel, (qk_context){.qmul = program}, operands, count, shape);
  for (ptrdiff_t row = 0; row < shape.rows; row++)
    for (ptrdiff_t col = 0; col < shape.cols; col++)
      expect_at(operands, count, row, col, reference(s->adds, program, operands, row, col));
}

static void trial(const void *argument) {
  const qk_qmul_program program = random_program();
  const shape shape = random_shape();
  const operand lhs = new_input(type_of(&program, QK_QMUL_LHS), shape, random_layout());
  const operand rhs = new_input(type_of(&program, QK_QMUL_RHS), shape, random_layout());
  run_and_compare(argument, &program, lhs, rhs, shape);
}

// So many elements take the shortcuts, where a wrong constant may show in only a few pairs.
static void every_pair_trial(const void *argument) {
  enum { CODES = 256 };
  const qk_qmul_program program = random_program();
  const shape shape = {.rows = CODES, .cols = CODES};
  const operand lhs = new_input(type_of(&program, QK_QMUL_LHS), shape, PER_ROW);
  const operand rhs = new_input(type_of(&program, QK_QMUL_RHS), shape, SHARED_ROW);
  for (int code = 0; code < CODES; code++) {
    *element_at(&lhs, code, 0) = (char)code;
    *element_at(&rhs, 0, code) = (char)code;
  }
  run_and_compare(argument, &program, lhs, rhs, shape);
}

static void check_both(const qk_qmul_kernels *kernels, layout multipliers, const char *name) {
  const subject multiply = {.kernel = kernels->multiply, .multipliers = multipliers};
  const subject add = {.kernel = kernels->add, .adds = true, .multipliers = multipliers};
  check(trial, &multiply, TRIALS, "multiply, scaled %s", name);
  check(trial, &add, TRIALS, "add, scaled %s", name);
  if (multipliers != CONSTANT) return;
  check(every_pair_trial, &multiply, PAIR_TRIALS, "multiply, every pair");
  check(every_pair_trial, &add, PAIR_TRIALS, "add, every pair");
}

void check_qmul(const qk_backend *backend) {
  check_both(backend->qmul, CONSTANT, "per tensor");
  check_both(backend->qmul, PER_ROW, "per row");
  check_both(backend->qmul, SHARED_ROW, "per column");
  check_both(backend->qmul, PITCHED, "per element");
}
