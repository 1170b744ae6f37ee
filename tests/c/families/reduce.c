// Scans and extremes of each type, and the parameters that are fitted to extremes.
#include "qkernels/reduce.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "families.h"
#include "harness/buffers.h"
#include "harness/check.h"
#include "harness/numbers.h"
#include "harness/operands.h"
#include "harness/random.h"

enum { TRIALS = 60, CHANNEL_TRIALS = 10 };

typedef struct {
  const qk_reduce_kernels *kernels;
  qk_type type;
} subject;

// A NaN's payload depends on the instruction that converted it.
static uint32_t without_payload(uint32_t bits) {
  const float value = float_of(bits);
  return isnan(value) ? bits_of(copysignf(NAN, value)) : bits;
}

static uint32_t float_bits_at(const operand *x, ptrdiff_t row, ptrdiff_t col) {
  return without_payload(bits_of((float)load_element(element_at(x, row, col), x->type)));
}

static int64_t scanned_at(const operand *x, ptrdiff_t row, ptrdiff_t col) {
  if (qk_is_float(x->type)) return float_bits_at(x, row, col) & INT32_MAX;
  if (x->type != QK_S64) return (int64_t)load_element(element_at(x, row, col), x->type);
  int64_t wide;
  memcpy(&wide, element_at(x, row, col), sizeof wide);
  return wide;
}

static void scan_trial(const void *argument) {
  const subject *s = argument;
  const shape shape = random_shape();
  const operand x = new_input(s->type, shape, random_layout());
  // Here alone an int64 may lie beyond int32, since the scan is what finds that out.
  if (s->type == QK_S64 && one_in(2)) fill_with_bytes(x.stream.data, qk_size(QK_S64));
  const qk_range empty = {.low = INT64_MAX, .high = INT64_MIN};
  const qk_range earlier = one_in(4) ? (qk_range){.low = 1, .high = 2} : empty;

  qk_scan scan = {.type = s->type, .range = earlier};
  run_on_streams(s->kernels->scan, (qk_context){.scan = &scan}, &x.stream, 1, shape);
  qk_range got = scan.range;
  if (qk_is_float(s->type)) got = (qk_range){.low = without_payload(got.low), .high = without_payload(got.high)};

  qk_range want = earlier;
  for (ptrdiff_t row = 0; row < shape.rows; row++)
    for (ptrdiff_t col = 0; col < shape.cols; col++) {
      const int64_t value = scanned_at(&x, row, col);
      want.low = QK_MIN(want.low, value);
      want.high = QK_MAX(want.high, value);
    }
  if (got.low != want.low || got.high != want.high)
    fail("found %" PRId64 " to %" PRId64 ", not %" PRId64 " to %" PRId64, got.low, got.high, want.low, want.high);
}

static void accumulate(int32_t *high, uint32_t *low, uint32_t bits) {
  *high = QK_MAX(*high, (int32_t)bits);
  *low = QK_MAX(*low, bits);
}

// In accumulators; 0 along an axis that is reduced.
typedef struct {
  ptrdiff_t per_row, per_col;
} spacing;

static spacing random_spacing(shape shape) {
  const ptrdiff_t step = one_in(4) ? 2 : 1;
  const bool keeps_cols = one_in(2);
  const bool keeps_rows = one_in(2);
  const ptrdiff_t row_length = keeps_cols ? shape.cols * step : step;
  return (spacing){.per_row = keeps_rows ? row_length : 0, .per_col = keeps_cols ? step : 0};
}

static qk_stream accumulator_stream(void *data, spacing apart) {
  const ptrdiff_t size = sizeof(int32_t);
  return (qk_stream){
      .data = data, .step = apart.per_col * size, .row_stride = apart.per_row * size, .splat = !apart.per_col};
}

static void check_extremes(const subject *s, shape shape, layout layout, spacing apart) {
  const operand x = new_input(s->type, shape, layout);
  describe("accumulators %td apart by row and %td by column; ", apart.per_row, apart.per_col);
  const ptrdiff_t count = 1 + (shape.rows - 1) * apart.per_row + (shape.cols - 1) * apart.per_col;
  const ptrdiff_t bytes = count * sizeof(int32_t);
  int32_t *highs = memset(guarded(bytes, sizeof *highs), 0, bytes);
  uint32_t *lows = memset(guarded(bytes, sizeof *lows), 0, bytes);
  const bool follows_another_tile = one_in(2);
  for (ptrdiff_t i = 0; follows_another_tile && i < count; i++)
    accumulate(&highs[i], &lows[i], bits_of((float)random_real(INT8_MIN, INT8_MAX)));

  int32_t *want_highs = copy_of(highs, bytes);
  uint32_t *want_lows = copy_of(lows, bytes);
  for (ptrdiff_t row = 0; row < shape.rows; row++)
    for (ptrdiff_t col = 0; col < shape.cols; col++) {
      const ptrdiff_t i = row * apart.per_row + col * apart.per_col;
      accumulate(&want_highs[i], &want_lows[i], float_bits_at(&x, row, col));
    }

  const qk_stream streams[] = {x.stream, accumulator_stream(highs, apart), accumulator_stream(lows, apart)};
  run_on_streams(s->kernels->extremes, (qk_context){.element_type = &s->type}, streams, COUNT_OF(streams), shape);
  for (ptrdiff_t i = 0; i < count; i++) {
    if (without_payload(highs[i]) != (uint32_t)want_highs[i])
      fail("high %td is %#x, not %#x", i, highs[i], want_highs[i]);
    if (without_payload(lows[i]) != want_lows[i]) fail("low %td is %#x, not %#x", i, lows[i], want_lows[i]);
  }
}

static void extremes_trial(const void *argument) {
  const shape shape = random_shape();
  const layout layout = random_layout();
  check_extremes(argument, shape, layout, random_spacing(shape));
}

// Many pixels of a few channels have a path of their own, which random cases seldom meet.
static void channels_trial(const void *argument) {
  enum { FEWEST_PIXELS = 256, MOST_PIXELS = 300, MOST_CHANNELS = 15 };
  shape shape;
  shape.rows = random_between(FEWEST_PIXELS, MOST_PIXELS);
  shape.cols = is_timing() ? 3 : random_between(1, one_in(2) ? 3 : MOST_CHANNELS);
  check_extremes(argument, shape, DENSE, (spacing){.per_col = 1});
}

typedef struct {
  const qk_reduce_kernels *kernels;
  qk_type code;
  bool symmetric;
} fitting;

typedef struct {
  float scale, zero_point;
} parameters;

// `low` and `high` are finite, and include 0.
static parameters fit_range(const fitting *f, float low, float high) {
  const qk_range codes = qk_type_range(f->code);
  const int64_t steps = codes.high - codes.low;
  float scale = f->symmetric ? fmaxf(high, -low) / (float)(steps / 2) : (high - low) / (float)steps;
  if (isinf(scale)) scale = (high / 2 - low / 2) / ((float)steps / 2);
  scale = high == low ? 1 : fmaxf(scale, FLT_MIN);
  const float middle_code = (codes.low + codes.high + 1) / 2;
  return (parameters){.scale = scale, .zero_point = f->symmetric ? middle_code : (float)codes.low - low / scale};
}

typedef struct {
  const fitting *fitting;
  qk_extremes found;
  float *scales;
  char *zero_points;
  bool *all_finite;
} fit_call;

static void make_fit_call(const void *arguments) {
  const fit_call *call = arguments;
  const fitting *f = call->fitting;
  *call->all_finite =
      f->kernels->fit_ranges(&call->found, f->code, qk_type_range(f->code), f->symmetric ? QK_SYMMETRIC : QK_ASYMMETRIC,
                             call->scales, call->zero_points);
}

enum { MOST_COPIES = 3, VALUES_PER_COPY = 2, MOST_RANGES = 70, TIMED_RANGES = 1024 };

// Draws the values of one range, and accumulates them as the threads would have. Returns false unless all are finite.
static bool draw_range(const qk_extremes *found, ptrdiff_t index, bool must_be_finite, float *low, float *high) {
  float values[MOST_COPIES * VALUES_PER_COPY];
  fill_with_elements(values, QK_F32, COUNT_OF(values));
  const bool is_all_zeros = one_in(20);
  bool is_finite = true;
  *low = 0;
  *high = 0;
  for (int i = 0; i < found->copies * VALUES_PER_COPY; i++) {
    float value = is_all_zeros ? 0 : values[i];
    if (must_be_finite && !isfinite(value)) value = copysignf(FLT_MAX, value);
    char *highs = found->data + 2 * (i / VALUES_PER_COPY) * found->pitch;
    accumulate((int32_t *)highs + index, (uint32_t *)(highs + found->pitch) + index, bits_of(value));
    is_finite &= isfinite(value) != 0;
    *low = fminf(*low, value);
    *high = fmaxf(*high, value);
  }
  return is_finite;
}

static void fit_trial(const void *argument) {
  const fitting *f = argument;
  qk_extremes found;
  found.count = is_timing() ? TIMED_RANGES : random_between(1, MOST_RANGES);
  found.copies = one_in(2) ? (int)random_between(2, MOST_COPIES) : 1;
  found.pitch = (found.count + one_in(2)) * sizeof(int32_t);
  const ptrdiff_t bytes = 2 * found.copies * found.pitch;
  found.data = memset(guarded(bytes, sizeof(int32_t)), 0, bytes);
  describe("%td ranges, %d copies", found.count, found.copies);

  float lows[TIMED_RANGES], highs[TIMED_RANGES];
  const bool must_be_finite = !one_in(4);
  bool want_finite = true;
  for (ptrdiff_t i = 0; i < found.count; i++) want_finite &= draw_range(&found, i, must_be_finite, &lows[i], &highs[i]);

  bool all_finite;
  fit_call call = {.fitting = f, .found = found, .all_finite = &all_finite};
  call.scales = guarded(found.count * sizeof(float), sizeof(float));
  call.zero_points = guarded(found.count * qk_size(f->code), qk_size(f->code));
  call_kernel(make_fit_call, &call, found.count);
  if (all_finite != want_finite) return fail("returned %d", all_finite);
  for (ptrdiff_t i = 0; all_finite && i < found.count; i++) {
    const parameters want = fit_range(f, lows[i], highs[i]);
    const char *zero_point = call.zero_points + i * qk_size(f->code);
    if (call.scales[i] != want.scale || !holds(zero_point, f->code, want.zero_point))
      fail("%.9g to %.9g has scale %.9g and zero point %g, not %.9g and %g", lows[i], highs[i], call.scales[i],
           load_element(zero_point, f->code), want.scale, converted(want.zero_point, f->code));
  }
}

void check_reduce(const qk_backend *backend) {
  for (qk_type type = 0; type < QK_NO_TYPE; type++) {
    const subject s = {.kernels = backend->reduce, .type = type};
    check(scan_trial, &s, TRIALS, "scan of %s", type_name(type));
    check(extremes_trial, &s, TRIALS, "extremes of %s", type_name(type));
    check(channels_trial, &s, CHANNEL_TRIALS, "extremes of %s, by channel", type_name(type));
  }
  const qk_type codes[] = {QK_S8, QK_U8, QK_S16, QK_U16, QK_S4, QK_U4, QK_S2, QK_U2};
  for (int i = 0; i < COUNT_OF(codes); i++) {
    fitting f = {.kernels = backend->reduce, .code = codes[i]};
    check(fit_trial, &f, TRIALS, "fit_ranges to %s", type_name(f.code));
    f.symmetric = true;
    check(fit_trial, &f, TRIALS, "fit_ranges to %s, symmetric", type_name(f.code));
  }
}
