// The trials of the ops that ops.h can describe in a line, and what all trials share.

enum { INPUTS = 3, MOST_PACKED = 4 };  // vectors

static void *random_elements(qk_type type, ptrdiff_t count) {
  void *elements = guarded(count * qk_size(type), 1);
  fill_with_elements(elements, type, count);
  return elements;
}

static vi32 random_vector(qk_type type) {
  vi32 v;
  fill_with_elements(&v, type, VBYTES / qk_size(type));
  return v;
}

static double lane_of(const void *vectors, qk_type type, int lane) {
  return load_element((const char *)vectors + lane * qk_size(type), type);
}

static void expect_lane(vi32 v, qk_type type, int lane, double want) {
  const double got = lane_of(&v, type, lane);
  if (!is_same(got, want)) fail("lane %d is %.10g, not %.10g", lane, got, want);
}

static void expect_bytes(const void *got, const void *want, ptrdiff_t bytes) {
  for (ptrdiff_t i = 0; i < bytes; i++) {
    const uint8_t its_got = ((const uint8_t *)got)[i];
    const uint8_t its_want = ((const uint8_t *)want)[i];
    if (its_got != its_want) return fail("byte %td of %td is %#x, not %#x", i, bytes, its_got, its_want);
  }
}

typedef struct {
  qk_type from, to;
  vi32 (*run)(const vi32 inputs[INPUTS]);
  bool (*claim)(const double inputs[INPUTS], double got);
} lanewise_op;

static void lanewise_trial(const void *subject) {
  const lanewise_op *op = subject;
  vi32 vectors[INPUTS];
  for (int i = 0; i < INPUTS; i++) vectors[i] = random_vector(op->from);
  const vi32 result = op->run(vectors);
  for (int lane = 0; lane < VBYTES / qk_size(op->from); lane++) {
    double inputs[INPUTS];
    for (int i = 0; i < INPUTS; i++) inputs[i] = lane_of(&vectors[i], op->from, lane);
    const double got = lane_of(&result, op->to, lane);
    if (!op->claim(inputs, got))
      fail("lane %d is %.10g for a = %.10g, b = %.10g, c = %.10g", lane, got, inputs[0], inputs[1], inputs[2]);
  }
}

static qk_type lane_type(qk_type element) { return qk_is_float(element) ? QK_F32 : QK_S32; }

// The lanes past `count` must be 0.
static void expect_widened(vi32 got, const char *from, qk_type type, ptrdiff_t count) {
  static const char PADDING[sizeof(double)];
  for (int lane = 0; lane < LANES; lane++)
    expect_lane(got, lane_type(type), lane, load_lane(lane < count ? from + lane * qk_size(type) : PADDING, type));
}

typedef struct {
  qk_type type;
  vi32 (*run)(const void *from);
} load_op;

static void widening_trial(const void *subject) {
  const load_op *op = subject;
  const char *from = random_elements(op->type, LANES);
  expect_widened(op->run(from), from, op->type, LANES);
}

typedef struct {
  qk_type from, to;
  vi32 (*run)(const vi32 *v);
} pack_op;

static void pack_trial(const void *subject) {
  const pack_op *op = subject;
  vi32 v[MOST_PACKED];
  for (int i = 0; i < MOST_PACKED; i++) v[i] = random_vector(op->from);
  const vi32 packed = op->run(v);
  for (int lane = 0; lane < VBYTES / qk_size(op->to); lane++) {
    const double input = lane_of(v, op->from, lane);
    const double got = lane_of(&packed, op->to, lane);
    if (!is_same(got, converted(input, op->to))) fail("lane %d is %.10g for %.10g", lane, got, input);
  }
}
