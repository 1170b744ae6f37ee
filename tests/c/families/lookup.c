// Lookup tables. The kernel tabulates whatever `direct` computes, so here that is a function in plain C.
#include "families.h"
#include "harness/check.h"
#include "harness/numbers.h"
#include "harness/operands.h"
#include "harness/random.h"
#include "programs.h"

enum { TRIALS = 60, TABLE_BYTES = 256, MOST_PLANES = 3 };
enum { RESULT, PARAMETER, INPUT, OPERANDS };

typedef struct {
  qk_kernel *kernel;
  layout parameter;
} subject;

static ptrdiff_t computed_directly;  // elements

// For each parameter, no two bytes give the same result.
static uint8_t mix(uint8_t input, uint8_t parameter) {
  enum { ODD_FACTOR = 167 };
  return (uint8_t)(input * ODD_FACTOR + parameter);
}

// It moves its streams along, as any kernel may.
static void direct(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  for (ptrdiff_t row = 0; row < rows; row++) {
    char *result = streams[RESULT].data;
    const char *input = streams[INPUT].data;
    const char *parameter = streams[PARAMETER].data;
    for (ptrdiff_t col = 0; col < cols; col++)
      result[col] = (char)mix(input[col * streams[INPUT].step], parameter[col * streams[PARAMETER].step]);
    qk_next_row(streams, OPERANDS);
  }
  computed_directly += rows * cols;
}

// What `direct` should have computed: only the tables, where there can be any.
static ptrdiff_t expected_work(layout parameter, shape plane, ptrdiff_t planes) {
  if (parameter == CONSTANT) return TABLE_BYTES;
  if (parameter == PER_ROW) return TABLE_BYTES * plane.rows;
  return planes * plane.rows * plane.cols;
}

static void trial(const void *argument) {
  const subject *s = argument;
  const shape plane = random_shape();
  const ptrdiff_t planes = one_in(2) ? random_between(2, MOST_PLANES) : 1;
  const shape whole = {.rows = planes * plane.rows, .cols = plane.cols};
  describe("%td planes; ", planes);

  operand operands[OPERANDS];
  operands[PARAMETER] = new_input(QK_U8, plane, s->parameter);
  operands[INPUT] = new_input(QK_U8, whole, random_full_layout());
  operands[RESULT] = new_result_or_in_place(QK_U8, whole, &operands[INPUT]);
  operands[INPUT].stream.plane_stride = plane.rows * operands[INPUT].stream.row_stride;
  operands[RESULT].stream.plane_stride = plane.rows * operands[RESULT].stream.row_stride;
  operands[RESULT].stream.more_planes = (int32_t)planes - 1;

  const qk_program program = lookup_program((qk_lookup){.direct = direct, .input = INPUT, .shortest = 1}, OPERANDS);
  computed_directly = 0;
  run_elementwise(s->kernel, (qk_context){.program = &program}, operands, OPERANDS, plane);
  const ptrdiff_t work = expected_work(s->parameter, plane, planes);
  if (!is_timing() && computed_directly != work) fail("computed %td elements, not %td", computed_directly, work);

  for (ptrdiff_t row = 0; row < whole.rows; row++)
    for (ptrdiff_t col = 0; col < whole.cols; col++) {
      const uint8_t input = value_before(&operands[INPUT], row, col);
      const uint8_t want = mix(input, value_before(&operands[PARAMETER], row % plane.rows, col));
      const uint8_t got = *element_at(&operands[RESULT], row, col);
      if (got != want) return fail("row %td, column %td maps %d to %d, not %d", row, col, input, got, want);
    }
}

void check_lookup(const qk_backend *backend) {
  qk_kernel *kernel = backend->lookup->run;
  check(trial, &(subject){.kernel = kernel, .parameter = CONSTANT}, TRIALS, "one table");
  check(trial, &(subject){.kernel = kernel, .parameter = PER_ROW}, TRIALS, "a table per row");
  check(trial, &(subject){.kernel = kernel, .parameter = DENSE}, TRIALS, "no table");
}
