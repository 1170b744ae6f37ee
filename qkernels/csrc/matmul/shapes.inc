// Which tile shapes each engine has, and the macro that compiles them. The conditions are macros because they fill a
// static table.

#ifdef BYTES_SUM_IN_WORDS
enum { MULTIPLIES_8_BIT_BYTES = false, LONGEST_BYTE_SEGMENT = 32 };  // 16 products of 15 and 128 fit an int16
#else
enum { MULTIPLIES_8_BIT_BYTES = true, LONGEST_BYTE_SEGMENT = 4 * QK_CHUNK_LANES };
#endif
#ifndef HAS_BYTES
enum { CODE_OFFSET = 0 };
#endif

// Sums get three quarters of the registers, or half where unpacking needs more.
#define UNPACKS(kind, source) ((kind) != BYTES && (source) != QK_FROM_EXPANDED)
#define MOST_SUMS(kind, source) (UNPACKS(kind, source) ? REGISTERS / 2 : REGISTERS * 3 / 4)
#define WIDEST(kind, rows) ((rows) > 1 ? 4 : (kind) == BYTES ? QK_MIN(MOST_VECTORS, 4 * PANEL_VECTORS) : MOST_VECTORS)
#define FITS(kind, source, rows, vectors) ((rows) * (vectors) <= MOST_SUMS(kind, source) && (vectors) <= WIDEST(kind, rows))

// Each height has its widest shape, and one of a single panel for the last columns. The driver also asks for tall
// tiles of half the width.
#define HAS_HALF_WIDTH(kind, source, rows) ((rows) > 4 && (kind) != WORDS && (kind) != BF16 && !UNPACKS(kind, source))
#define IS_WIDEST(kind, source, rows, panels) !FITS(kind, source, rows, 2 * (panels) * PANEL_VECTORS)
#define IS_USEFUL(kind, source, rows, panels) \
  ((panels) == 1 || ((rows) == 1 && (panels) == 4) || HAS_HALF_WIDTH(kind, source, rows) || \
   IS_WIDEST(kind, source, rows, panels))

// Floats have expanded tiles of every height, since odd groups and far zero points always expand.
#define READS_EXPANDED(kind, rows) ((kind) == FLOATS || ((kind) != BYTES && (rows) == BEST_ROWS))
#define READS_PACKED(kind, source) ((kind) != BYTES || (source) == QK_FROM_NIBBLES || MULTIPLIES_8_BIT_BYTES)
#define READS(kind, source, rows) ((source) == QK_FROM_EXPANDED ? READS_EXPANDED(kind, rows) : READS_PACKED(kind, source))

#define EXISTS(kind, source, rows, panels) \
  (READS(kind, source, rows) && FITS(kind, source, rows, (panels) * PANEL_VECTORS) && \
   IS_USEFUL(kind, source, rows, panels))

// X(kind, source, rows, the logarithm of the panels), for every shape that might exist.
#define FOR_WIDTHS(X, ...) X(__VA_ARGS__, 0) X(__VA_ARGS__, 1) X(__VA_ARGS__, 2) X(__VA_ARGS__, 3)
#define FOR_HEIGHTS(X, ...) \
  FOR_WIDTHS(X, __VA_ARGS__, 1) FOR_WIDTHS(X, __VA_ARGS__, 2) FOR_WIDTHS(X, __VA_ARGS__, 3) \
  FOR_WIDTHS(X, __VA_ARGS__, 4) FOR_WIDTHS(X, __VA_ARGS__, 5) FOR_WIDTHS(X, __VA_ARGS__, 6) \
  FOR_WIDTHS(X, __VA_ARGS__, 7) FOR_WIDTHS(X, __VA_ARGS__, 8)
#define FOR_SHAPES(X, kind) FOR_HEIGHTS(X, kind, BYTES) FOR_HEIGHTS(X, kind, NIBBLES) FOR_HEIGHTS(X, kind, EXPANDED)

#define DEFINE_TILE(kind, source, rows, logarithm) \
  static inline void kind##_##source##_##rows##x##logarithm(const qk_tile *tile) { \
    if (!EXISTS(kind, QK_FROM_##source, rows, 1 << logarithm)) return; \
    run_tile((form){kind, QK_FROM_##source, rows, PANEL_VECTORS << logarithm}, tile); \
  }
#define LIST_TILE(kind, source, rows, logarithm) \
  [QK_FROM_##source][rows - 1][logarithm] = \
      EXISTS(kind, QK_FROM_##source, rows, 1 << logarithm) ? kind##_##source##_##rows##x##logarithm : NULL,

// 256 products of 255 and 32767 fit int32, and as many of 255 and 255 are exact in float32.
#define FLOATS_FIELDS \
  .name = "f32", .longest_segment = 256, .needs_near_zeros = LOOKS_UP_NIBBLES, .expand = expand_FLOATS, \
  .dequantize = dequantize, .most_unexpanded_rows = VBYTES == 64 ? 128 : MOST_UNEXPANDED_ROWS
#define WORDS_FIELDS \
  .name = "int16", .longest_segment = 256, .expand = expand_WORDS, .most_unexpanded_rows = MOST_UNEXPANDED_ROWS
#define BF16_FIELDS \
  .name = "bf16", .longest_segment = 2 * QK_CHUNK_LANES, .expand = expand_BF16, \
  .most_unexpanded_rows = MOST_UNEXPANDED_ROWS
#define BYTES_FIELDS .name = "int8", .longest_segment = LONGEST_BYTE_SEGMENT, .code_offset = CODE_OFFSET

// With more registers, a tile shares its unpacking among more rows.
enum { MOST_UNEXPANDED_ROWS = VBYTES == 64 ? 64 : REGISTERS == 32 ? 24 : 10 };

#define ENGINE(symbol, kind) \
  FOR_SHAPES(DEFINE_TILE, kind) \
  static void lower_##kind(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *to) { \
    lower(kind, how, chunk, from, to); \
  } \
  static inline void expand_##kind(const qk_tile *tile) { expand(kind, tile); } \
  const qk_engine symbol = { \
      kind##_FIELDS, \
      .k_per_lane = 4 / PARTS(kind), \
      .best_rows = BEST_ROWS, \
      .products_per_nanosecond = 8 * LANES * 4 / PARTS(kind), \
      .lower = lower_##kind, \
      .tiles = {FOR_SHAPES(LIST_TILE, kind)}, \
  };
