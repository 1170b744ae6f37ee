// The engines of convolution, written once for every instruction set. The including file has picked a vocabulary, and
// has these from the products of matmul:
//   multiply_words(sum, a, b)  adds the products of the two int16 in each lane
//   multiply_bytes(sum, x, w)  likewise for four bytes, if it defines MULTIPLIES_BYTES as the type of x
// It ends with CONV_ENGINE(symbol, kind) for each engine that it exports.
#include "qkernels/conv.h"
#include "qkernels/simd/across.h"

// The value of each is the number of elements in a lane.
typedef enum { FLOATS = 1, WORDS = 2, BYTES = 4 } kind;

// Constant wherever a kernel is compiled.
typedef struct {
  kind kind;
  qk_conv_method method;
  int rows, vectors;
} form;

// One member is in use at a time.
typedef struct {
  vi32 integer;
  vf32 real;
} partial_sum, sums[QK_WINDOW_ROWS][QK_WINDOW_VECTORS];

#define EACH_ROW QK_UNROLL for (int r = 0; r < f.rows; r++)
#define EACH_VECTOR QK_UNROLL for (int v = 0; v < f.vectors; v++)

// Sets a member of each sum to an expression of its row `r` and its vector `v`.
#define EACH_SUM(member, expression) \
  EACH_ROW EACH_VECTOR { \
    sum[r][v].member = (expression); \
    PIN(sum[r][v].member); \
  }

#include "endings.inc"
#include "tiles.inc"
#include "winograd.inc"

#define DEFINE_TILES(kind, name, method, vectors) \
  static void kind##_##name(const qk_window_tile *tile) { run_tiles(kind, method, vectors, tile); }

#if REGISTERS == 32
#define DENSE_VECTORS(X, kind) X(kind, 1) X(kind, 2) X(kind, 3) X(kind, 4)
#else
#define DENSE_VECTORS(X, kind) X(kind, 1) X(kind, 2)
#endif
#define DEFINE_DENSE(kind, vectors) DEFINE_TILES(kind, dense_##vectors, QK_DENSE_WINDOWS, vectors)
#define LIST_DENSE(kind, vectors) [vectors] = kind##_dense_##vectors,

#ifdef SPLITS_WORDS  // each product of a pair is an instruction
enum { WORD_PRODUCTS = 1 };
#else
enum { WORD_PRODUCTS = 2 };
#endif

#define FLOATS_FIELDS .name = "f32", .type = QK_F32, .products_per_nanosecond = 8 * LANES
#define WORDS_FIELDS \
  .name = "int16", .type = QK_S16, .products_per_nanosecond = 8 * LANES * WORD_PRODUCTS, \
  .transform_inputs = transform_inputs, .transform_sums = transform_sums
#define BYTES_FIELDS .name = "int8", .type = MULTIPLIES_BYTES, .products_per_nanosecond = 8 * LANES * 4

#define CONV_ENGINE(symbol, kind) \
  DENSE_VECTORS(DEFINE_DENSE, kind) \
  DEFINE_TILES(kind, narrow, QK_NARROW_GROUPS, 1) \
  DEFINE_TILES(kind, depthwise, QK_DEPTHWISE, QK_WINDOW_VECTORS) \
  DEFINE_TILES(kind, one_filter, QK_FEW_FILTERS, 1) \
  DEFINE_TILES(kind, few_filters, QK_FEW_FILTERS, QK_WINDOW_VECTORS) \
  const qk_conv_engine symbol = { \
      kind##_FIELDS, \
      .lanes = LANES, \
      .most_vectors = REGISTERS / 8, \
      .dense = {DENSE_VECTORS(LIST_DENSE, kind)}, \
      .narrow = kind##_narrow, \
      .depthwise = kind##_depthwise, \
      .one_filter = kind##_one_filter, \
      .few_filters = kind##_few_filters, \
  };
