#include "operands.h"

#include <math.h>
#include <string.h>

#include "buffers.h"
#include "check.h"
#include "numbers.h"
#include "random.h"

enum { PREFETCH_BYTES = 512 };

static shape draw_shape(shape least, shape most) {
  shape drawn;
  drawn.rows = random_between(least.rows, most.rows);
  drawn.cols = random_between(least.cols, most.cols);
  return drawn;
}

shape random_shape(void) {
  if (is_timing()) return (shape){.rows = 1, .cols = 8192};
  if (one_in(16)) return draw_shape((shape){.rows = 1, .cols = 2048}, (shape){.rows = 2, .cols = 9000});
  if (one_in(16)) return draw_shape((shape){.rows = 200, .cols = 1}, (shape){.rows = 300, .cols = 7});
  if (one_in(4)) return draw_shape((shape){.rows = 4, .cols = 1}, (shape){.rows = 20, .cols = 100});
  if (one_in(3)) return draw_shape((shape){.rows = 1, .cols = 1}, (shape){.rows = 3, .cols = 17});
  return draw_shape((shape){.rows = 1, .cols = 1}, (shape){.rows = 3, .cols = 400});
}

layout random_full_layout(void) { return one_in(2) ? PITCHED : DENSE; }
layout random_layout(void) { return one_in(2) ? random_between(SHARED_ROW, CONSTANT) : random_full_layout(); }

static ptrdiff_t pitch_with_gap(ptrdiff_t row_bytes) {
  const ptrdiff_t pitch = row_bytes + random_between(1, QK_LINE);
  return one_in(2) ? qk_round_up(pitch, QK_LINE) : pitch;  // rows that are aligned alike can share their cuts
}

static operand new_operand(qk_type type, shape whole, layout layout) {
  static const char *const LAYOUT_NAMES[] = {"dense", "pitched", "shared row", "per row", "constant"};
  const bool is_splat = layout == PER_ROW || layout == CONSTANT;
  const bool has_one_row = layout == SHARED_ROW || layout == CONSTANT;
  const shape stored = {.rows = has_one_row ? 1 : whole.rows, .cols = is_splat ? 1 : whole.cols};
  const ptrdiff_t row_bytes = stored.cols * qk_size(type);
  const ptrdiff_t pitch = layout == PITCHED ? pitch_with_gap(row_bytes) : row_bytes;
  const ptrdiff_t bytes = (stored.rows - 1) * pitch + row_bytes;
  const qk_stream stream = {
      .data = guarded(bytes, 1),
      .step = is_splat ? 0 : qk_size(type),
      .row_stride = has_one_row ? 0 : pitch,
      .splat = is_splat,
  };
  describe("%s %s; ", LAYOUT_NAMES[layout], type_name(type));
  return (operand){.stream = stream, .type = type, .stored = stored, .bytes = bytes};
}

char *element_at(const operand *operand, ptrdiff_t row, ptrdiff_t col) {
  return operand->stream.data + row * operand->stream.row_stride + col * operand->stream.step;
}

const char *element_before(const operand *operand, ptrdiff_t row, ptrdiff_t col) {
  return operand->before + (element_at(operand, row, col) - operand->stream.data);
}

double value_before(const operand *operand, ptrdiff_t row, ptrdiff_t col) {
  return load_lane(element_before(operand, row, col), operand->type);
}

operand new_input(qk_type type, shape shape, layout layout) {
  operand input = new_operand(type, shape, layout);
  for (ptrdiff_t row = 0; row < input.stored.rows; row++)
    fill_with_elements(element_at(&input, row, 0), type, input.stored.cols);
  if (one_in(4)) input.stream.ahead = PREFETCH_BYTES;
  if (input.stream.ahead && one_in(2)) input.stream.relay = PREFETCH_BYTES;
  return input;
}

operand new_result(qk_type type, shape shape, layout layout) {
  describe("to ");
  operand result = new_operand(type, shape, layout);
  result.stream.is_streamed = one_in(3);
  if (result.stream.is_streamed) describe("streamed; ");
  return result;
}

operand new_result_or_in_place(qk_type type, shape shape, const operand *input) {
  const bool is_whole = !input->stream.splat && input->stream.row_stride;
  const bool can_be_in_place = is_whole && qk_size(input->type) == qk_size(type);
  if (!can_be_in_place || !one_in(4)) return new_result(type, shape, random_full_layout());
  describe("in place; ");
  operand result = *input;
  result.type = type;
  result.stream.in_place = true;
  return result;
}

void fill_between(operand *input, int64_t lowest, int64_t highest) {
  for (ptrdiff_t row = 0; row < input->stored.rows; row++)
    for (ptrdiff_t col = 0; col < input->stored.cols; col++)
      store_element(element_at(input, row, col), input->type, (double)random_between(lowest, highest));
}

void fill_with_scales(operand *input) {
  for (ptrdiff_t row = 0; row < input->stored.rows; row++)
    for (ptrdiff_t col = 0; col < input->stored.cols; col++)
      store_element(element_at(input, row, col), input->type, random_scale());
}

void plant_ties(operand *input, const operand *scales) {
  enum { ODDS = 50 };  // so that most ties are alone in their block, where no other can make the kernel careful
  for (ptrdiff_t row = 0; row < input->stored.rows; row++)
    for (ptrdiff_t col = 0; col < input->stored.cols; col++) {
      if (!one_in(ODDS)) continue;
      const double tie = random_between(INT8_MIN, UINT8_MAX) + 0.5;
      const float value = (float)(tie * load_element(element_at(scales, row, col), scales->type));
      const float neighbour = nextafterf(value, one_in(2) ? INFINITY : -INFINITY);
      store_element(element_at(input, row, col), input->type, one_in(2) ? value : neighbour);
    }
}

typedef struct {
  qk_kernel *kernel;
  qk_context context;
  const qk_stream *streams;
  int count;
  shape shape;
} kernel_call;

static void make_call(const void *arguments) {
  const kernel_call *call = arguments;
  qk_stream streams[QK_MAX_STREAMS];  // the kernel may change them
  memcpy(streams, call->streams, call->count * sizeof *streams);
  call->kernel(call->context, streams, call->shape.rows, call->shape.cols);
}

void run_on_streams(qk_kernel *kernel, qk_context context, const qk_stream *streams, int count, shape shape) {
  describe("%td rows of %td", shape.rows, shape.cols);
  const kernel_call call = {.kernel = kernel, .context = context, .streams = streams, .count = count, .shape = shape};
  call_kernel(make_call, &call, shape.rows * shape.cols);
}

static void expect_untouched_gaps(const operand *result) {
  const ptrdiff_t cols = result->stored.cols;
  const ptrdiff_t gap = result->stream.row_stride - cols * result->stream.step;
  for (ptrdiff_t row = 0; row + 1 < result->stored.rows; row++)
    if (memcmp(element_at(result, row, cols), element_before(result, row, cols), gap))
      fail("wrote in the gap after row %td", row);
}

void run_elementwise(qk_kernel *kernel, qk_context context, operand *operands, int count, shape shape) {
  qk_stream streams[QK_MAX_OPERANDS];
  for (int i = 0; i < count; i++) {
    operands[i].before = copy_of(operands[i].stream.data, operands[i].bytes);
    streams[i] = operands[i].stream;
    streams[0].prefetches |= streams[i].ahead != 0;
  }
  run_on_streams(kernel, context, streams, count, shape);

  expect_untouched_gaps(&operands[0]);
  for (int i = 1; i < count; i++) {
    const bool is_result = streams[i].data == streams[0].data;
    if (!is_result && memcmp(streams[i].data, operands[i].before, operands[i].bytes)) fail("changed operand %d", i);
  }
}

void fail_at(const operand *operands, int count, ptrdiff_t row, ptrdiff_t col, double want) {
  describe("; inputs");
  for (int i = 1; i < count; i++) describe(" %.10g", value_before(&operands[i], row, col));
  const qk_type type = operands[0].type;
  const double got = load_element(element_at(&operands[0], row, col), type);
  fail("row %td, column %td is %.10g, not %.10g", row, col, got, converted(want, type));
}

void expect_at(const operand *operands, int count, ptrdiff_t row, ptrdiff_t col, double want) {
  if (!holds(element_at(&operands[0], row, col), operands[0].type, want)) fail_at(operands, count, row, col, want);
}
