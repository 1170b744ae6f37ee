// The trials of ops that read or write memory. Each buffer is exactly as long as the op may go.

static char *random_bytes(ptrdiff_t bytes) {
  char *buffer = guarded(bytes, 1);
  fill_with_bytes(buffer, bytes);
  return buffer;
}

static qk_type random_type(void) {
  const qk_type type = random_between(0, QK_NO_TYPE - 1);
  describe("%s; ", type_name(type));
  return type;
}

static ptrdiff_t random_length(ptrdiff_t least, ptrdiff_t most) {
  const ptrdiff_t length = random_between(least, most);
  describe("length %td; ", length);
  return length;
}

static void load_trial(const void *unused) {
  const char *from = random_bytes(VBYTES);
  const vi32 got = v_load(from);
  expect_bytes(&got, from, VBYTES);
}

static void load_once_trial(const void *unused) {
  const char *from = random_bytes(VBYTES);
  const vi32 got = v_load_once(from);
  expect_bytes(&got, from, VBYTES);
}

static void store_trial(const void *unused) {
  const vi32 v = random_vector(QK_U8);
  char *to = guarded(VBYTES, 1);
  v_store(to, v);
  expect_bytes(to, &v, VBYTES);
}

static void stream_trial(const void *unused) {
  const vi32 v = random_vector(QK_U8);
  char *to = guarded(VBYTES, QK_STREAMED_PIECE);
  v_stream(to, v);
  v_fence();
  expect_bytes(to, &v, VBYTES);
}

static void splat_trial(const void *unused) {
  const int size = random_size();
  const char *from = random_bytes(size);
  const vi32 got = v_splat(from, size);
  for (int i = 0; i < VBYTES; i += size) expect_bytes((const char *)&got + i, from, size);
}

enum { PIECES = VBYTES / PIECE };

static void load_apart_trial(const void *unused) {
  const ptrdiff_t stride = random_length(0, VBYTES);
  const char *from = random_bytes((PIECES - 1) * stride + PIECE);
  const vi32 got = v_load_apart(from, stride);
  for (int i = 0; i < PIECES; i++) expect_bytes((const char *)&got + i * PIECE, from + i * stride, PIECE);
}

static void store_apart_trial(const void *unused) {
  const ptrdiff_t stride = random_length(PIECE, VBYTES);
  const ptrdiff_t bytes = (PIECES - 1) * stride + PIECE;
  const vi32 v = random_vector(QK_U8);
  char *to = random_bytes(bytes);
  char *want = copy_of(to, bytes);
  for (int i = 0; i < PIECES; i++) memcpy(want + i * stride, (const char *)&v + i * PIECE, PIECE);
  v_store_apart(to, stride, v);
  expect_bytes(to, want, bytes);
}

static void load_short_trial(const void *unused) {
  const ptrdiff_t bytes = random_length(0, VBYTES);
  const char *from = random_bytes(bytes);
  char want[VBYTES] = {0};
  memcpy(want, from, bytes);
  const vi32 got = v_load_short(from, bytes);
  expect_bytes(&got, want, VBYTES);
}

static void store_short_trial(const void *unused) {
  const ptrdiff_t bytes = random_length(0, VBYTES);
  const vi32 v = random_vector(QK_U8);
  char *to = guarded(bytes, 1);
  v_store_short(to, v, bytes);
  expect_bytes(to, &v, bytes);
}

static void copy_short_trial(const void *unused) {
  const ptrdiff_t bytes = random_length(0, VBYTES);
  const char *from = random_bytes(bytes);
  char *to = guarded(bytes, 1);
  v_copy_short(to, from, bytes);
  expect_bytes(to, from, bytes);
}

static void copy_trial(const void *unused) {
  const ptrdiff_t bytes = random_length(0, 4 * VBYTES);
  const char *from = random_bytes(bytes);
  char *to = guarded(bytes, 1);
  v_copy(to, from, bytes);
  expect_bytes(to, from, bytes);
}

static void pad_trial(const void *unused) {
  enum { VECTORS = 4 };
  const ptrdiff_t bytes = random_length(0, VECTORS * VBYTES);
  const char *from = random_bytes(bytes);
  char want[VECTORS * VBYTES] = {0};
  memcpy(want, from, bytes);
  vi32 *to = guarded(sizeof want, VBYTES);
  v_pad(to, VECTORS, from, bytes);
  expect_bytes(to, want, sizeof want);
}

static void load_lanes_trial(const void *unused) {
  const qk_type type = random_type();
  const char *from = random_elements(type, LANES);
  expect_widened(load_lanes(from, type), from, type, LANES);
}

static void load_some_lanes_trial(const void *unused) {
  const qk_type type = random_type();
  const ptrdiff_t count = random_length(1, LANES + 1);
  const char *from = random_elements(type, QK_MIN(count, LANES));
  expect_widened(load_some_lanes(from, type, count), from, type, count);
}

static void splat_lanes_trial(const void *unused) {
  const qk_type type = random_type();
  const char *from = random_elements(type, 1);
  const vi32 got = splat_lanes(from, type);
  for (int lane = 0; lane < LANES; lane++) expect_lane(got, lane_type(type), lane, load_lane(from, type));
}

static void store_some_lanes_trial(const void *unused) {
  const int size = 1 << random_between(0, 2);
  const ptrdiff_t count = random_length(1, LANES);
  const vi32 packed = random_vector(QK_U8);
  char *to = guarded(count * size, 1);
  store_some_lanes(to, packed, size, count);
  expect_bytes(to, &packed, count * size);
}

#ifdef PICK_BYTES
static void pick_trial(const void *unused) {
  const bool in_pairs = one_in(2);
  const int unit = in_pairs ? 2 : 1;
  const int units = PICK_READS_GAPS ? PICK_BYTES / unit : (int)random_length(1, PICK_BYTES / unit);
  const char *window = random_bytes(units * unit);
  vi8 index;
  char want[VBYTES];
  for (int i = 0; i < VBYTES; i += unit) {
    const bool is_skipped = one_in(4);
    const int source = unit * (int)random_between(0, units - 1);
    for (int byte = 0; byte < unit; byte++) {
      index[i + byte] = is_skipped ? -1 : source + byte;
      want[i + byte] = is_skipped ? 0 : window[source + byte];
    }
  }
  const vpick pick = v_prepare_pick(index);
  const vi32 got = v_pick(window, &pick, in_pairs);
  expect_bytes(&got, want, VBYTES);
}
#endif
