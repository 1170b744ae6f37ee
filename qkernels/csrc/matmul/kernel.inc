// The engines, written once for every instruction set. The including file has picked a vocabulary, and defined
// REGISTERS and the hooks of those engines that it has. A macro HAS_<KIND> says which:
//   WORDS  split_words(quad, odd)   the even or odd bytes of each lane, widened
//          pair_words(a, b)         two vectors of int32, in the form that `split_words` gives
//          dot_words(sum, w, x)     adds the products of such words with the two int16 at x
//   BYTES  dot_bytes(sum, quad, x)  adds the products of four codes with the four int8 at x
//          with SIGNED_BYTES, those codes are signed
//          with BYTES_SUM_IN_WORDS, they must be below 128, and narrow ones can use dot_bytes_in_words and widen_sum
//          with BYTES_IN_TWO_ROWS, dot_two_rows and split_two_rows are a matrix instruction
//   BF16   split_bf16 and dot_bf16, as for words
// It ends with ENGINE(symbol, kind) for each engine that it exports.
#include "qkernels/engine.h"
#include "qkernels/program.h"
#include "qkernels/simd/across.h"
#include "qkernels/simd/elements.h"
#include "../weights/quads.inc"

typedef enum { FLOATS, WORDS, BYTES, BF16 } kind;

// The lanes of activations that a quad takes.
#define PARTS(kind) ((kind) == FLOATS ? 4 : (kind) == BYTES ? 1 : 2)

// Constant wherever a kernel is compiled.
typedef struct {
  kind kind;
  qk_source source;
  int rows, vectors;
} form;

// As a function, this does not hide a loop's bound from the pragma that unrolls it.
QK_INLINE int parts_of(form f) { return PARTS(f.kind); }

enum { MOST_VECTORS = 8 };

#define EACH_ROW QK_UNROLL for (int r = 0; r < f.rows; r++)
#define EACH_LANE QK_UNROLL for (int lane = 0; lane < 2 * parts_of(f); lane++)
#define EACH_VECTOR QK_UNROLL for (int v = 0; v < f.vectors; v++)

#include "lower.inc"
#include "unpack.inc"
#include "multiply.inc"
#include "totals.inc"
#include "tile.inc"
#include "expand.inc"
#include "small.inc"
#include "thin.inc"
#include "shapes.inc"
