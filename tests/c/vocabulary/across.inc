// The trials of ops that work across lanes, or need inputs of their own.

enum { PIECE = 16 };  // bytes, within which zips and transposes work

static int random_size(void) { return 1 << random_between(0, 3); }
static int random_lane(void) { return (int)random_between(0, LANES - 1); }

static void int_trial(const void *unused) {
  const int32_t value = random_vector(QK_S32)[0];
  for (int lane = 0; lane < LANES; lane++) expect_lane(v_int(value), QK_S32, lane, value);
}

static void float_trial(const void *unused) {
  const float value = one_in(10) ? -0.0f : float_of(random_vector(QK_F32)[0]);
  for (int lane = 0; lane < LANES; lane++) expect_lane((vi32)v_float(value), QK_F32, lane, value);
}

// Random lanes would nearly always give one answer, so these three decide it by a single lane.

#ifndef OWN_TESTS  // only the default tests need v_all, so other vocabularies lack it
static void all_trial(const void *unused) {
  const bool want = one_in(2);
  vi32 mask = v_int(-1);
  if (!want) mask[random_lane()] = 0;
  if (v_all(mask) != want) fail("is not %d", want);
}
#endif

static void all_differ_trial(const void *unused) {
  const bool want = one_in(2);
  const int32_t from = random_vector(QK_S32)[0];
  vi32 v;
  for (int lane = 0; lane < LANES; lane++) v[lane] = from ^ (int32_t)(1u << random_between(0, 31));
  if (!want) v[random_lane()] = from;
  if (v_all_differ(v, from) != want) fail("is not %d", want);
}

static void all_have_trial(const void *unused) {
  const bool want = one_in(2);
  const uint32_t shared_bit = 1u << random_between(0, 31);
  const int32_t bits = random_vector(QK_S32)[0] | (int32_t)shared_bit;
  vi32 v = (random_vector(QK_S32) & ~bits) | (int32_t)shared_bit;
  if (!want) v[random_lane()] = ~bits;
  if (v_all_have(v, bits) != want) fail("is not %d", want);
}

static void largest_trial(const void *unused) {
  const vi32 v = random_vector(QK_S32);
  int32_t want = INT32_MIN;
  for (int lane = 0; lane < LANES; lane++) want = QK_MAX(want, v[lane]);
  if (v_largest(v) != want) fail("is %d, not %d", v_largest(v), want);
}

static void sum_trial(const void *unused) {
  const vi32 v = random_vector(QK_S32);
  uint32_t wrapped = 0;
  for (int lane = 0; lane < LANES; lane++) wrapped += (uint32_t)v[lane];
  if (v_sum(v) != (int32_t)wrapped) fail("is %d, not %d", v_sum(v), (int32_t)wrapped);
}

// The order of the additions is the vocabulary's own, so these are sums that are exact in any.
static void float_sum_trial(const void *unused) {
  vf32 v;
  float want = 0;
  for (int lane = 0; lane < LANES; lane++) {
    v[lane] = random_between(INT16_MIN, INT16_MAX) / 4.0f;
    want += v[lane];
  }
  if (v_sum_f(v) != want) fail("is %.9g, not %.9g", v_sum_f(v), want);
}

static void mul_even_trial(const void *unused) {
  const vi32 a = random_vector(QK_S32);
  const vi32 b = random_vector(QK_S32);
  const vi64 got = v_mul_even(a, b);
  for (int lane = 0; lane < LANES; lane += 2)
    if (got[lane / 2] != (int64_t)a[lane] * b[lane]) fail("lane %d is wrong for %d and %d", lane, a[lane], b[lane]);
}

static void scale_trial(const void *unused) {
  enum { LARGEST_EXPONENT = 250 };
  vf32 v, n;
  for (int lane = 0; lane < LANES; lane++) {
    v[lane] = (float)random_real(0.5, 2);
    n[lane] = (float)random_between(-LARGEST_EXPONENT, LARGEST_EXPONENT);
  }
  const vi32 got = (vi32)v_scale(v, n);
  for (int lane = 0; lane < LANES; lane++) expect_lane(got, QK_F32, lane, (float)ldexp(v[lane], (int)n[lane]));
}

static void byte_as_float_trial(const void *unused) {
  const vi32 v = random_vector(QK_U8);
  vf32 earlier = v_float(0x1p23f);
  for (int which = 0; which < 4; which++) {
    const vi32 got = (vi32)v_byte_as_float(v, which, &earlier);
    for (int lane = 0; lane < LANES; lane++) expect_lane(got, QK_F32, lane, 0x1p23 + ((vu8)v)[4 * lane + which]);
  }
}

static void pack_top_halves_trial(const void *unused) {
  vi32 v[MOST_PACKED];
  for (int i = 0; i < MOST_PACKED; i++) v[i] = random_vector(QK_S32);
  const qk_type type = one_in(2) ? QK_S8 : QK_U8;
  const vi32 got = v_pack_top_halves(v, type == QK_S8);
  for (int i = 0; i < VBYTES; i++) expect_lane(got, type, i, converted(v[i / LANES][i % LANES] >> 16, type));
}

static void check_zip(bool is_high) {
  const int size = random_size();
  describe("size %d", size);
  vi32 inputs[2];
  fill_with_bytes(inputs, sizeof inputs);
  const vi32 got = is_high ? v_zip_high(inputs[0], inputs[1], size) : v_zip_low(inputs[0], inputs[1], size);
  char want[VBYTES];
  for (int piece = 0; piece < VBYTES; piece += PIECE)
    for (int i = 0; i < PIECE / size; i++) {
      const char *half = (const char *)&inputs[i % 2] + piece + (is_high ? PIECE / 2 : 0);
      memcpy(want + piece + i * size, half + i / 2 * size, size);
    }
  expect_bytes(&got, want, VBYTES);
}

static void zip_low_trial(const void *unused) { check_zip(false); }
static void zip_high_trial(const void *unused) { check_zip(true); }

static void interleave_pieces_trial(const void *unused) {
  enum { COUNT = 4 };
  vi32 v[COUNT], want[COUNT];
  fill_with_bytes(v, sizeof v);
  for (int i = 0; i < COUNT * VBYTES / PIECE; i++)
    memcpy((char *)want + i * PIECE, (const char *)&v[i % COUNT] + i / COUNT * PIECE, PIECE);
  v_interleave(PIECE, COUNT, v);
  expect_bytes(v, want, sizeof want);
}

static void permute_trial(const void *unused) {
  const vi32 v = random_vector(QK_S32);
  const vi32 from = random_vector(QK_S32) & (LANES - 1);
  for (int lane = 0; lane < LANES; lane++) expect_lane(v_permute(v, from), QK_S32, lane, v[from[lane]]);
}

static void transpose_squares_trial(const void *unused) {
  const int size = random_size();
  const int side = PIECE / size;
  describe("size %d", size);
  vi32 v[PIECE], want[PIECE];
  fill_with_bytes(v, sizeof v);
  for (int piece = 0; piece < VBYTES; piece += PIECE)
    for (int row = 0; row < side; row++)
      for (int col = 0; col < side; col++)
        memcpy((char *)&want[row] + piece + col * size, (const char *)&v[col] + piece + row * size, size);
  // Its loops unroll only for a constant.
  if (size == 1) v_transpose_squares(1, v);
  if (size == 2) v_transpose_squares(2, v);
  if (size == 4) v_transpose_squares(4, v);
  if (size == 8) v_transpose_squares(8, v);
  expect_bytes(v, want, side * VBYTES);
}

static void lookup_trial(const void *unused) {
  const uint8_t *table = random_elements(QK_U8, UINT8_MAX + 1);
  const vi32 index = random_vector(QK_U8);
  const vi32 got = v_lookup(table, index);
  for (int i = 0; i < VBYTES; i++) expect_lane(got, QK_U8, i, table[((vu8)index)[i]]);
}

static void shuffle_bytes_trial(const void *unused) {
  const uint8_t *table = random_elements(QK_U8, PIECE);
  const vi32 index = random_vector(QK_U8) & 0x0f0f0f0f;
  const vi32 got = v_shuffle_bytes(v_load_apart((const char *)table, 0), index);
  for (int i = 0; i < VBYTES; i++) expect_lane(got, QK_U8, i, table[((vu8)index)[i]]);
}

static void look_up_lanes_trial(const void *unused) {
  const char *table = random_elements(QK_S32, 16);
  const vi32 index = random_vector(QK_S32);
  const vi32 got = v_look_up_lanes(table, index);
  int32_t want[LANES];
  for (int i = 0; i < LANES; i++) memcpy(&want[i], table + (index[i] & 15) * sizeof *want, sizeof *want);
  expect_bytes(&got, want, VBYTES);
}
