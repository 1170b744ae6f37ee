// Moves a tile of an awkwardly laid out operand to or from a dense buffer.
#pragma once
#include "qkernels/array.h"

enum { QK_BOX_RANK = 12, QK_BOX_SLACK = 2 * QK_LINE };

// The tile's loops, innermost first. The dense side holds the elements in that order, then QK_BOX_SLACK bytes.
typedef struct {
  int ndim, size;
  bool swapped, is_result;
  bool far;  // the job crowds the caches
  ptrdiff_t extent[QK_BOX_RANK], stride[QK_BOX_RANK];
  ptrdiff_t low, high;  // the operand's bytes, from its base; an empty range if it has gaps
  // Set by `prepare`.
  int method, partner;
  _Alignas(QK_LINE) char shuffle[3328];
} qk_box;

typedef struct qk_layout_kernels {
  // Chooses a method for a box that will move `elements` in all. Its two outermost extents may shrink later.
  void (*prepare)(qk_box *box, ptrdiff_t elements);
  void (*move)(const qk_box *box, const ptrdiff_t *extent, char *dense, char *strided, const char *base);
  // Orders earlier stores around the caches before later stores.
  void (*fence)(void);
} qk_layout_kernels;
