// Which tile kernels each engine has, and the macro that compiles them. Each costs about a tenth of a second of the
// build. So only the commonest sources have every height; more rows of the others are widened or expanded first.
// The conditions are macros because they fill a static table.

// X(kind, source, rows)
#define RARE_ROWS(X, ...) X(__VA_ARGS__, 1) X(__VA_ARGS__, 2)
#define FEW_ROWS(X, ...) RARE_ROWS(X, __VA_ARGS__) X(__VA_ARGS__, 4)
#define UP_TO_SIX(X, ...) FEW_ROWS(X, __VA_ARGS__) X(__VA_ARGS__, 3) X(__VA_ARGS__, 6)
#define SHARED_ROWS(X, ...) FEW_ROWS(X, __VA_ARGS__) X(__VA_ARGS__, 6)
#if REGISTERS * VBYTES == 32 * 64
#define SOME_ROWS(X, ...) FEW_ROWS(X, __VA_ARGS__) X(__VA_ARGS__, 8)
#define ALL_ROWS(X, ...) UP_TO_SIX(X, __VA_ARGS__) X(__VA_ARGS__, 8)
#define WORD_LOOKUP_TILES(X) X(FLOATS, SHORT_CODEBOOK, 1) X(FLOATS, SHORT_CODEBOOK, 2)
#else  // a taller tile would leave no registers for unpacking
#define SOME_ROWS FEW_ROWS
#define WORD_LOOKUP_TILES(X)
#define ALL_ROWS(X, ...) FEW_ROWS(X, __VA_ARGS__) X(__VA_ARGS__, 3)
#endif

#define FLOATS_TILES(X) \
  WORD_LOOKUP_TILES(X) \
  ALL_ROWS(X, FLOATS, 8_BITS) ALL_ROWS(X, FLOATS, 4_BITS) SOME_ROWS(X, FLOATS, CODEBOOK) \
  SOME_ROWS(X, FLOATS, FLOAT16) SOME_ROWS(X, FLOATS, BFLOAT16) \
  FEW_ROWS(X, FLOATS, E4M3) FEW_ROWS(X, FLOATS, E5M2) SHARED_ROWS(X, FLOATS, EXPANDED)
#define WORDS_TILES(X) \
  ALL_ROWS(X, WORDS, 8_BITS) SOME_ROWS(X, WORDS, 4_BITS) RARE_ROWS(X, WORDS, CODEBOOK) SHARED_ROWS(X, WORDS, EXPANDED)
#define BF16_TILES(X) \
  SOME_ROWS(X, BF16, 8_BITS) SOME_ROWS(X, BF16, 4_BITS) SOME_ROWS(X, BF16, CODEBOOK) \
  FEW_ROWS(X, BF16, BFLOAT16) SHARED_ROWS(X, BF16, EXPANDED)
#define BYTES_TILES(X) \
  UP_TO_SIX(X, BYTES, 8_BITS) UP_TO_SIX(X, BYTES, 4_BITS) RARE_ROWS(X, BYTES, CODEBOOK) \
  RARE_ROWS(X, BYTES, 2_BITS) RARE_ROWS(X, BYTES, 3_BITS) RARE_ROWS(X, BYTES, 5_BITS) RARE_ROWS(X, BYTES, 6_BITS)

// Sums get three quarters of the registers, or half where unpacking needs more. Floats must be summed in order, so a
// few rows of them need several sheets to have enough sums in flight.
#define UNPACKS(kind, source) ((kind) != BYTES && (source) != QK_FROM_EXPANDED)
#define MOST_SUMS(kind, source) (UNPACKS(kind, source) ? REGISTERS / 2 : REGISTERS * 3 / 4)
#define IS_ORDERED(kind, source) (((kind) == FLOATS || (kind) == BF16) && (source) != QK_FROM_EXPANDED)
// A product of one row waits for memory. With AVX2, reading two sheets at once gets the weights sooner. Codes of other
// widths take too many registers to unpack for that.
#define READS_TWO_SHEETS(source) (VBYTES == 32 && ((source) == QK_FROM_8_BITS || (source) == QK_FROM_4_BITS))
#define ONE_ROW_VECTORS(kind, source) \
  (IS_ORDERED(kind, source) || READS_TWO_SHEETS(source) ? MOST_VECTORS : SHEET_VECTORS)
#define WANTED_VECTORS(kind, source, rows) \
  ((rows) == 1 ? ONE_ROW_VECTORS(kind, source) : IS_ORDERED(kind, source) ? 4 : QK_MIN(SHEET_VECTORS, 4))
#define POWER_OF_TWO_WITHIN(n) ((n) >= 8 ? 8 : (n) >= 4 ? 4 : (n) >= 2 ? 2 : 1)
#define VECTORS(kind, source, rows) \
  POWER_OF_TWO_WITHIN(QK_MIN(WANTED_VECTORS(kind, source, rows), MOST_SUMS(kind, source) / (rows)))

#define DEFINE_TILE(kind, source, rows) \
  static void kind##_from_##source##_by_##rows(const qk_tile *tile) { \
    run_tile((form){kind, QK_FROM_##source, rows, VECTORS(kind, QK_FROM_##source, rows)}, tile); \
  }
#define LIST_TILE(kind, source, rows) \
  [QK_FROM_##source][rows] = {kind##_from_##source##_by_##rows, \
                              QK_MAX(1, VECTORS(kind, QK_FROM_##source, rows) / SHEET_VECTORS)},

// With more registers, a tile shares its unpacking among more rows.
enum { MOST_UNEXPANDED_ROWS = VBYTES == 64 ? 64 : REGISTERS == 32 ? 16 : 8 };
enum { MOST_UNEXPANDED_WORD_ROWS = VBYTES == 64 ? 64 : 16 };  // words take little unpacking

// 256 products of 255 and 32767 fit int32.
#define FLOATS_FIELDS \
  .name = "f32", .longest_segment = 256, .longest_narrow_segment = 256, .highest_byte = UINT8_MAX, \
  .needs_near_zeros = LOOKS_UP_NIBBLES, .prefers_codebooks = LOOKS_UP_NIBBLES, .expand = expand_FLOATS, \
  .most_unexpanded_rows = VBYTES == 64 ? 128 : MOST_UNEXPANDED_ROWS, \
  .convert_small = convert_small, .multiply_small = multiply_small, .convert_thin = convert_thin, .multiply_thin = multiply_thin
#define WORDS_FIELDS \
  .name = "int16", .longest_segment = 256, .longest_narrow_segment = 256, .highest_byte = UINT8_MAX, \
  .expand = expand_WORDS, .most_unexpanded_rows = MOST_UNEXPANDED_WORD_ROWS
#define BF16_FIELDS \
  .name = "bf16", .longest_segment = 2 * QK_CHUNK_LANES, .longest_narrow_segment = 2 * QK_CHUNK_LANES, \
  .highest_byte = UINT8_MAX, .needs_near_zeros = true, .prefers_codebooks = true, .expand = expand_BF16, \
  .most_unexpanded_rows = MOST_UNEXPANDED_ROWS
#if defined(BYTES_SUM_IN_WORDS)  // 16 products of 15 and 128 fit an int16
#define BYTES_LIMITS .longest_narrow_segment = 32, .highest_byte = INT8_MAX
#elif defined(SIGNED_BYTES)
#define BYTES_LIMITS .longest_narrow_segment = LONGEST_CHUNK, .highest_byte = UINT8_MAX, .needs_signed_bytes = true
#else
#define BYTES_LIMITS .longest_narrow_segment = LONGEST_CHUNK, .highest_byte = UINT8_MAX
#endif
#define BYTES_FIELDS .name = "int8", .longest_segment = LONGEST_CHUNK, BYTES_LIMITS

#define ENGINE(symbol, kind) \
  kind##_TILES(DEFINE_TILE) \
  static void lower_##kind(const qk_lowering *how, const qk_chunk *chunk, const char *from, qk_record *to) { \
    lower(kind, how, chunk, from, to); \
  } \
  static inline void expand_##kind(const qk_expansion *from, qk_expanded_sheet *to) { expand(kind, from, to); } \
  const qk_engine symbol = { \
      kind##_FIELDS, \
      .k_per_lane = QK_QUAD / PARTS(kind), \
      .multiplies_integers = kind == WORDS || kind == BYTES, \
      .products_per_nanosecond = 8 * LANES * QK_QUAD / PARTS(kind), \
      .lower = lower_##kind, \
      .tiles = {kind##_TILES(LIST_TILE)}, \
  };
