// Which tile shapes each engine has, and the macro that compiles them.

#ifndef BYTES_SUM_IN_WORDS
enum { BYTES_TAKE_BYTES = 1, LONGEST_BYTE_SEGMENT = 4 * QK_CHUNK_LANES };
#else
enum { BYTES_TAKE_BYTES = 0, LONGEST_BYTE_SEGMENT = 32 };  // 16 products of 15 and 128 fit an int16
#endif
#ifndef HAS_BYTES
enum { CODE_OFFSET = 0 };
#endif

// Sums get three quarters of the registers, or half where unpacking needs more.
#define MOST_SUMS(kind, source) ((kind) == BYTES || (source) == QK_FROM_EXPANDED ? REGISTERS * 3 / 4 : REGISTERS / 2)
#define FITS(kind, source, rows, vectors) \
  ((rows) * (vectors) <= MOST_SUMS(kind, source) && (vectors) <= ((rows) == 1 ? MOST_VECTORS : 4))

// Beside the widest, narrower shapes serve the last panels: all of them for few rows, which need every sum
// in flight that they can get, and else only the narrowest. The driver also asks for some by choice.
#define HAS_HALF_WIDTH(kind, source, rows) \
  ((rows) > 4 && ((kind) == BYTES || ((kind) == FLOATS && (source) == QK_FROM_EXPANDED)))
#define IS_USEFUL(kind, source, rows, panels) \
  (FITS(kind, source, rows, (panels) * PANEL_VECTORS) && ((kind) != BYTES || (panels) <= 4) && \
   ((rows) <= 2 || (panels) == 1 || HAS_HALF_WIDTH(kind, source, rows) || \
    !FITS(kind, source, rows, 2 * (panels) * PANEL_VECTORS)))

// Floats have expanded tiles for every row count, since odd groups and far zero points always expand.
#define HAS_SOURCE(kind, source, rows) \
  ((source) == QK_FROM_EXPANDED ? (kind) == FLOATS || ((kind) != BYTES && (rows) == BEST_ROWS) \
                                : (source) == QK_FROM_NIBBLES || (kind) != BYTES || BYTES_TAKE_BYTES)

#define FOR_PANELS(X, ...) X(__VA_ARGS__, 0) X(__VA_ARGS__, 1) X(__VA_ARGS__, 2) X(__VA_ARGS__, 3)
#define FOR_ROWS(X, ...) \
  FOR_PANELS(X, __VA_ARGS__, 1) \
  FOR_PANELS(X, __VA_ARGS__, 2) FOR_PANELS(X, __VA_ARGS__, 3) FOR_PANELS(X, __VA_ARGS__, 4) \
      FOR_PANELS(X, __VA_ARGS__, 5) FOR_PANELS(X, __VA_ARGS__, 6) FOR_PANELS(X, __VA_ARGS__, 7) \
          FOR_PANELS(X, __VA_ARGS__, 8)
#define FOR_SHAPES(X, kind) FOR_ROWS(X, kind, BYTES) FOR_ROWS(X, kind, NIBBLES) FOR_ROWS(X, kind, EXPANDED)

#define EXISTS(kind, source, rows, log) \
  (HAS_SOURCE(kind, QK_FROM_##source, rows) && IS_USEFUL(kind, QK_FROM_##source, rows, 1 << log))
#define DEFINE_TILE(kind, source, rows, log) \
  static inline void kind##_##source##_##rows##x##log(const qk_tile *t) { \
    if (EXISTS(kind, source, rows, log)) run_tile((form){kind, QK_FROM_##source, rows, PANEL_VECTORS << log}, t); \
  }
#define LIST_TILE(kind, source, rows, log) \
  [QK_FROM_##source][rows - 1][log] = EXISTS(kind, source, rows, log) ? kind##_##source##_##rows##x##log : NULL,

// 256 products of 255 and 32767 fit int32, and as many of 255 and 255 are exact in float32.
#define ENGINE(symbol, kind) \
  FOR_SHAPES(DEFINE_TILE, kind) \
  static void lower_##kind(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *to) { \
    lower(kind, how, chunk, from, to); \
  } \
  static inline void expand_##kind(const qk_tile *t) { expand(kind, t); } \
  const qk_engine symbol = { \
      .name = kind == FLOATS ? "f32" : kind == WORDS ? "int16" : kind == BYTES ? "int8" : "bf16", \
      .k_per_lane = 4 / PARTS(kind), \
      .longest_segment = kind == BYTES ? LONGEST_BYTE_SEGMENT : kind == BF16 ? 2 * QK_CHUNK_LANES : 256, \
      .code_offset = kind == BYTES ? CODE_OFFSET : 0, \
      .needs_near_zeros = LOOKS_UP_NIBBLES && kind == FLOATS, \
      .best_rows = BEST_ROWS, \
      .most_unexpanded_rows = VBYTES == 64 ? (kind == FLOATS ? 128 : 64) : REGISTERS == 32 ? 24 : 10, \
      .products_per_nanosecond = 8 * LANES * 4 / PARTS(kind), \
      .lower = lower_##kind, \
      .expand = kind == BYTES ? NULL : expand_##kind, \
      .dequantize = kind == FLOATS ? dequantize : NULL, \
      .tiles = {FOR_SHAPES(LIST_TILE, kind)}, \
  };
