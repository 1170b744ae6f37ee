// Light programs spend as long on the interpreter's jumps, and its bursts of loads and stores, as on arithmetic.
// So the commonest get a loop of their own, four vectors long, compiled from the same steps. `fused_list.h` says which.
// The including file has picked a vocabulary and defined LOOPS.
#include "qkernels/binary.h"
#include "qkernels/simd/elements.h"
#include "steps.inc"
#include "functions.inc"
#include "blocks.inc"

enum { vectors = 4 };

// An operand of a loop, in one row.
typedef struct {
  const char *at;
  const float *factors;  // of scales that all rows share
  vi32 splat;
  int width;  // of an element
  int apart;  // lanes from one vector of a block to the next; 0 makes them equal, so that just one is computed
  bool is_splat;
  int32_t ahead;
  ptrdiff_t masked;  // unless 0, the bytes of a vector that may be read
} cursor;

QK_INLINE cursor start(const qk_stream *stream, ptrdiff_t row, int size, bool is_splat, const float *factors) {
  if (!size) return (cursor){0};
  const char *at = stream->data + row * stream->row_stride;
  return (cursor){at, factors, v_splat(at, size), size, LANES, is_splat, stream->ahead};
}

// A well-predicted branch per step costs less than addressing by a stride that the compiler does not know.
QK_INLINE cursor known(cursor c, bool is_splat, int apart, ptrdiff_t masked) {
  return c.is_splat = is_splat, c.apart = apart, c.masked = masked, c;
}

#define X(type, size, ...) \
  QK_INLINE vi32 read_##type(cursor c, ptrdiff_t col, int i) { \
    if (size == 4 && c.is_splat) return c.splat; \
    if (c.masked) return v_load_short(c.at + col * c.width, c.masked); \
    const vi32 splat[2] = {c.splat, c.splat}; \
    return load_lanes(c.is_splat ? (const char *)splat : c.at + col * c.width + i * c.apart * size, QK_##type); \
  } \
  enum { SIZE_##type = size };
QK_TYPES(X)
#undef X

// Each step that a loop may have is a function, with its key and the size of its operand beside it.
#define STEP(name, key, size, ...) \
  enum { KEY_OF_##name = key, SIZE_OF_##name = size }; \
  QK_INLINE void step_##name(vi32 *value, cursor c, ptrdiff_t col, const quantizer *q) { __VA_ARGS__; }
#define LOAD(name, type, converts) \
  STEP(name, QK_##type | converts << 4, SIZE_##type, \
       EACH(i) value[i] = converts ? (vi32)v_to_float(read_##type(c, col, i)) : read_##type(c, col, i))
#define FLOAT_STEP(name, type) \
  STEP(name##_##type, QK_STEP_KEY(QK_OP_FLOAT + QK_STEP_##name, QK_##type), SIZE_##type, \
       EACH(i) value[i] = (vi32)name##_f((vf32)value[i], lanes_as_float(read_##type(c, col, i), QK_##type)))
#define BARE_STEP(name) \
  STEP(name, QK_STEP_KEY(QK_OP_FLOAT + QK_STEP_##name, QK_NO_TYPE), 0, \
       EACH(i) value[i] = (vi32)name##_f((vf32)value[i]))
#define INTEGER_STEP(name, type) \
  STEP(integer_##name##_##type, QK_STEP_KEY(QK_OP_INTEGER + QK_STEP_##name, QK_##type), SIZE_##type, \
       EACH(i) value[i] = name##_i(value[i], read_##type(c, col, i)))
#define NARROW_STEP(name, type) \
  STEP(narrow_##name##_##type, QK_STEP_KEY(QK_OP_##name##_##type, QK_NO_TYPE), SIZE_##type, \
       EACH(i) value[i] = v_##name##_##type(value[i], read_S32(c, col, i)))

STEP(none, 0, 0, )
STEP(narrow_1, QK_NO_TYPE, 1, EACH(i) value[i] = read_S32(c, col, i))
STEP(narrow_2, QK_NO_TYPE, 2, EACH(i) value[i] = read_S32(c, col, i))
STEP(round, QK_STEP_KEY(QK_OP_FLOAT + QK_STEP_round, QK_NO_TYPE), 0, round_four(value))

// This leaves the codes in the top halves of their lanes, for the store to take from there.
STEP(quantize, QK_STEP_KEY(QK_OP_QUANTIZE, QK_F32), 4, {
  if (c.is_splat) return quantize_four(value, q);
  quantize_four_by_element(value, c.at + col * 4, c.factors ? c.factors + col : NULL, c.apart, q);
})
#include "fused_list.h"

enum { MOST_FACTORS = 4096 };

// Scales that serve several rows are divided by just once.
static const float *share_factors(const qk_stream *scales, ptrdiff_t rows, ptrdiff_t cols, vi32 *buffer) {
  if (scales->splat || scales->row_stride || rows < 4 || cols > MOST_FACTORS) return NULL;
  for (ptrdiff_t next = 0; next < cols; next += LANES) {
    const ptrdiff_t col = QK_MIN(next, cols - LANES);
    v_store((float *)buffer + col, (vi32)prepare_quantizer((vf32)v_load(scales->data + 4 * col), v_int(0)).factor);
  }
  return (const float *)buffer;
}

// Where only some rows are streamed, those are the last ones, and take turns with the others. So the two ways to memory
// work at once, and far enough apart that no prefetcher fetches the lines that are about to be streamed.
typedef struct {
  ptrdiff_t cached, streamed, until_streamed;
} row_order;

QK_INLINE row_order order_rows(ptrdiff_t rows, int every) {
  return (row_order){0, every ? rows - rows / every : 0, every};
}

QK_INLINE ptrdiff_t next_row(row_order *order, int every) {
  if (order->until_streamed) return order->cached++;
  order->until_streamed = every;
  return order->streamed++;
}

#define EACH_STEP(X, from, a, b, c, d) X(0, from) X(1, a) X(2, b) X(3, c) X(4, d)
#define IS_SPLAT(k, step) &&(!SIZE_OF_##step || streams[fused->slots[k]].splat == (k > 0))
#define HOLD(k, step) \
  const qk_stream s##k = streams[SIZE_OF_##step ? fused->slots[k] : 0]; \
  if ((int)KEY_OF_##step == KEY_OF_quantize) { \
    zero_point = v_splat(streams[fused->zero_point].data, 4); \
    if (!splats) factors = share_factors(&s##k, rows, cols, shared); \
  }
#define START(k, step) \
  cursor c##k = start(&s##k, row, SIZE_OF_##step, splats ? k > 0 : s##k.splat, factors); \
  if ((int)KEY_OF_##step == KEY_OF_quantize) q = prepare_quantizer((vf32)c##k.splat, zero_point);
#define ADVANCE(k, step) \
  c##k.at += s##k.row_stride; \
  if (SIZE_OF_##step && c##k.is_splat && s##k.row_stride) { \
    c##k.splat = v_splat(c##k.at, SIZE_OF_##step); \
    if ((int)KEY_OF_##step == KEY_OF_quantize) q = prepare_quantizer((vf32)c##k.splat, zero_point); \
  }
#define APPLY(k, step) \
  if (top_halves && KEY_OF_##step) EACH(i) value[i] >>= 16; \
  __builtin_expect(c##k.is_splat, 0) ? step_##step(value, known(c##k, true, apart, masked), col, &q) \
                                     : step_##step(value, known(c##k, false, apart, masked), col, &q); \
  if (KEY_OF_##step) top_halves = (int)KEY_OF_##step == KEY_OF_quantize;
#define PREFETCH(k, step) \
  if (c##k.ahead && !c##k.is_splat) \
    qk_prefetch_stream(c##k.at + col * SIZE_OF_##step + c##k.ahead, block * SIZE_OF_##step, out.relay);
#define COMPUTE(lanes_apart, bytes, ...) \
  const int apart = lanes_apart; \
  const ptrdiff_t masked = bytes; \
  bool top_halves = false; \
  EACH_STEP(APPLY, __VA_ARGS__)
#define RUN_BLOCK(past_cache, to, ...) \
  COMPUTE(LANES, 0, __VA_ARGS__) \
  store_block(result + col * size, value, vectors, QK_##to, past_cache, top_halves);
#define RUN_VECTOR(to, short_bytes, ...) \
  COMPUTE(0, short_bytes, __VA_ARGS__) \
  const vi32 packed = pack_vector(value, QK_##to, top_halves); \
  masked ? v_store_short(result + col * size, packed, masked) \
         : (void)memcpy(result + col * size, &packed, lanes * size);

// In narrow lanes `to` is S32, for a plain store, and the key has the lanes' size in its place.
#define IS_NARROW(from) ((int)KEY_OF_##from == QK_NO_TYPE)
#define NAME(from, to, a, b, c, d) from##__##a##__##b##__##c##__##d##__##to

// In long rows, blocks start on a vector boundary of the wider of the result and the load. Single vectors, which may
// overlap, do the elements before and after the blocks. The inner loop goes on to any rows that start alike.
// Only narrow loops take rows of under a vector, and only where loads can be masked.
#define DEFINE(from, to, ...) \
  QK_INLINE void NAME(from, to##_rows, __VA_ARGS__)(const qk_program *program, qk_stream *streams, ptrdiff_t rows, \
                                                    ptrdiff_t cols, bool splats) { \
    const qk_fused *fused = &program->fused; \
    const int size = IS_NARROW(from) ? SIZE_OF_##from : (int)SIZE_##to, \
              lanes = VBYTES / (IS_NARROW(from) ? size : 4), block = vectors * lanes; \
    const qk_stream out = streams[0]; \
    const int widest = QK_MAX(size, SIZE_OF_##from); \
    const bool realigns = !out.in_place && cols >= (widest > 1 ? 8 : 32) * block; \
    vi32 zero_point = {0}, shared[MOST_FACTORS / LANES]; \
    const float *factors = NULL; \
    bool rows_are_alike = !out.far && !out.streamed_every; \
    rows_are_alike &= !realigns || out.row_stride * widest / size % VBYTES == 0; \
    EACH_STEP(HOLD, from, __VA_ARGS__) \
    for (row_order order = order_rows(rows, out.streamed_every); rows--;) { \
      const bool is_streamed = !--order.until_streamed; \
      const ptrdiff_t row = next_row(&order, out.streamed_every); \
      char *result = out.data + row * out.row_stride; \
      vi32 value[vectors]; \
      quantizer q; \
      EACH_STEP(START, from, __VA_ARGS__) \
      const bool past_cache = is_streamed && qk_can_stream(result); \
      const uintptr_t anchor = (uintptr_t)(widest > size ? c0.at : result); \
      const ptrdiff_t head = realigns && !past_cache ? -anchor % VBYTES / widest : 0; \
      const ptrdiff_t end = cols - (size_t)(cols - head) % block, ends = end - ((head + lanes - 1) & -lanes); \
      ptrdiff_t col = head; \
      for (; (out.far || past_cache) && col < end; col += block) { \
        EACH_STEP(PREFETCH, from, __VA_ARGS__) \
        if (out.ahead) qk_prefetch_all(result + col * size + out.ahead, block * size); \
        RUN_BLOCK(past_cache, to, from, __VA_ARGS__) \
      } \
      for (; IS_NARROW(from) && MASKS_LOADS && cols > 0 && cols < lanes; rows--, result += out.row_stride) { \
        RUN_VECTOR(to, cols * size, from, __VA_ARGS__) \
        if (!rows) return; \
        EACH_STEP(ADVANCE, from, __VA_ARGS__) \
      } \
      for (;; rows--, result += out.row_stride, col = head) { \
        if (col < end) { \
          do { \
            RUN_BLOCK(false, to, from, __VA_ARGS__) \
          } while (__builtin_expect_with_probability((col += block) < end, 1, 0.97)); \
        } \
        for (ptrdiff_t next = ends; next < cols; next += lanes) { \
          col = next < end ? next - ends : QK_MIN(next, cols - lanes); \
          RUN_VECTOR(to, 0, from, __VA_ARGS__) \
        } \
        if (!rows || !rows_are_alike) break; \
        EACH_STEP(ADVANCE, from, __VA_ARGS__) \
      } \
    } \
  } \
  static void NAME(from, to, __VA_ARGS__)(const void *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) { \
    __attribute__((unused)) const qk_fused *fused = &((const qk_program *)program)->fused; \
    if (true EACH_STEP(IS_SPLAT, from, __VA_ARGS__)) \
      return NAME(from, to##_rows, __VA_ARGS__)(program, streams, rows, cols, true); \
    NAME(from, to##_rows, __VA_ARGS__)(program, streams, rows, cols, false); \
  }
#define CASE(from, to, a, b, c, d) \
  case QK_FUSED_KEY(KEY_OF_##from, 0, IS_NARROW(from) ? SIZE_OF_##from : (int)QK_##to, \
                    KEY_OF_##a, KEY_OF_##b, KEY_OF_##c, KEY_OF_##d): \
    return NAME(from, to, a, b, c, d);

// Fills a list of steps up with `none`.
#define FIRST_SIX(X, from, to, a, b, c, d, ...) X(from, to, a, b, c, d)
#define LOOP(...) FIRST_SIX(DEFINE, __VA_ARGS__, none, none, none, none, none)
FUSED_LOOPS
#undef LOOP

static qk_kernel *find(uint64_t key) {
#define LOOP(...) FIRST_SIX(CASE, __VA_ARGS__, none, none, none, none, none)
  switch (key) {
    FUSED_LOOPS
    default: return NULL;
  }
#undef LOOP
}

#define QUOTED(name) #name
#define NAMED(name) {name, QUOTED(name)},
#define ROW(...) NAMED(NAME(__VA_ARGS__))
#define LOOP(...) FIRST_SIX(ROW, __VA_ARGS__, none, none, none, none, none)
static const qk_named_loop all[] = {FUSED_LOOPS{0}};
#undef LOOP

const qk_fused_loops LOOPS = {find, all};
