// Moves boxes between strided and dense memory. The including file has picked a vocabulary and defined KERNELS.
// Each method does two loops, the innermost and the box's `partner`; `walk` does the others.
#include "qkernels/layout.h"

enum { BY_ELEMENT, BY_ROW, BY_SPLAT, BY_TRANSPOSING, BY_PICKING };

typedef struct {
  char *dense, *strided;
  ptrdiff_t cols, rows;
  ptrdiff_t col_stride, row_stride, pitch;  // `pitch` is the dense side's row stride
} plane;

#define WITH_SIZE(size, function, ...) \
  ((size) == 1   ? function(1, __VA_ARGS__) \
   : (size) == 2 ? function(2, __VA_ARGS__) \
   : (size) == 4 ? function(4, __VA_ARGS__) \
                 : function(8, __VA_ARGS__))

QK_INLINE void move_elements(int size, plane p, bool outward) {
  for (; p.rows--; p.dense += p.pitch, p.strided += p.row_stride) {
    QK_UNROLL_4 for (ptrdiff_t col = 0; col < p.cols; col++) {
      char *dense = p.dense + col * size, *strided = p.strided + col * p.col_stride;
      memcpy(outward ? strided : dense, outward ? dense : strided, size);
    }
  }
}

static void move_rows(plane p, int size, bool outward) {
  const ptrdiff_t bytes = p.cols * size, to_stride = outward ? p.row_stride : p.pitch, from_stride = outward ? p.pitch : p.row_stride;
  char *to = outward ? p.strided : p.dense;
  const char *from = outward ? p.dense : p.strided;
#define EACH_ROW for (; p.rows--; to += to_stride, from += from_stride)
  if (bytes == 4) {
    EACH_ROW memcpy(to, from, 4);
  } else if (bytes < VBYTES) {
    EACH_ROW v_copy_short(to, from, bytes);
  } else {
    EACH_ROW v_copy(to, from, bytes);
  }
#undef EACH_ROW
}

// Stores run past each row, into the next or the slack.
QK_INLINE void splat_rows(int size, plane p) {
  const ptrdiff_t bytes = p.cols * size;
  if (bytes <= VBYTES) {
    QK_UNROLL_4 for (; p.rows; p.rows--, p.dense += p.pitch, p.strided += p.row_stride) v_store(p.dense, v_splat(p.strided, size));
    return;
  }
  for (; p.rows--; p.dense += p.pitch, p.strided += p.row_stride) {
    const vi32 v = v_splat(p.strided, size);
    for (ptrdiff_t i = 0; i < bytes; i += 2 * VBYTES) v_store(p.dense + i, v), v_store(p.dense + i + VBYTES, v);
  }
}

// Reads a vector down each of 16 / size columns, and writes 16 bytes of VBYTES / size rows.
QK_INLINE void transpose_block(int size, char *to, ptrdiff_t pitch, const char *from, ptrdiff_t col_stride, ptrdiff_t cols, ptrdiff_t rows) {
  const int side = 16 / size;
  vi32 v[16], zipped[16];
  QK_UNROLL for (int i = 0; i < side; i++) {
    const char *column = from + QK_MIN(i, cols - 1) * col_stride;
    v[i] = rows * size < VBYTES ? v_load_short(column, rows * size) : v_load(column);
  }
  QK_UNROLL for (int round = 1; round < side; round *= 2) {
    QK_UNROLL for (int i = 0; i < side / 2; i++) {
      zipped[2 * i] = v_zip_low(v[i], v[i + side / 2], size);
      zipped[2 * i + 1] = v_zip_high(v[i], v[i + side / 2], size);
    }
    QK_UNROLL for (int i = 0; i < side; i++) v[i] = zipped[i];
  }
  QK_UNROLL for (int i = 0; i < side; i++) v_store_apart(to + i * pitch, side * pitch, v[i]);
}

QK_INLINE void transpose(int size, plane p) {
  const int side = 16 / size, height = VBYTES / size;
  if (p.row_stride < 0) {
    p.strided += (p.rows - 1) * p.row_stride;
    p.dense += (p.rows - 1) * p.pitch;
    p.pitch = -p.pitch;
  }
  if (p.cols >= side && p.rows >= height) {  // the last blocks overlap earlier ones
    for (ptrdiff_t next_col = 0; next_col < p.cols; next_col += side)
      for (ptrdiff_t next_row = 0; next_row < p.rows; next_row += height) {
        const ptrdiff_t col = QK_MIN(next_col, p.cols - side), row = QK_MIN(next_row, p.rows - height);
        transpose_block(size, p.dense + row * p.pitch + col * size, p.pitch, p.strided + col * p.col_stride + row * size, p.col_stride, side, height);
      }
    return;
  }
  for (ptrdiff_t col = 0; col < p.cols; col += side)
    for (ptrdiff_t row = 0; row < p.rows; row += height) {
      char block[VBYTES][16];
      const ptrdiff_t cols = QK_MIN(side, p.cols - col), rows = QK_MIN(height, p.rows - row);
      transpose_block(size, block[0], 16, p.strided + col * p.col_stride + row * size, p.col_stride, cols, rows);
      move_rows((plane){p.dense + row * p.pitch + col * size, block[0], cols, rows, size, 16, p.pitch}, size, false);
    }
}

#ifdef PICK_BYTES
#include "pick.inc"
#else
static bool prepare_picking(qk_box *box) { return false; }
static void pick(const qk_box *box, plane p) {}
#endif

static void prepare(qk_box *box, ptrdiff_t elements) {
  const int size = box->size;
  box->partner = 1;
  box->method = box->stride[0] == size ? BY_ROW : box->stride[0] || box->is_result ? BY_ELEMENT : BY_SPLAT;
  if (box->is_result) return;
  for (int dim = 1; box->method == BY_ELEMENT && dim < box->ndim; dim++) {
    if (qk_abs(box->stride[dim]) != size || box->extent[dim] * box->extent[0] < 16) continue;
    box->method = BY_TRANSPOSING;
    box->partner = dim;
  }
  const bool fills_vectors = box->method == BY_TRANSPOSING ? box->extent[0] * size >= 16 && box->extent[box->partner] * size >= VBYTES
                                                           : box->method != BY_ELEMENT && box->extent[0] * size > VBYTES / 2;
  if (!fills_vectors && elements >= 2048 && prepare_picking(box)) box->method = BY_PICKING;
}

static void move_plane(const qk_box *box, plane p) {
  switch (box->method) {
    case BY_ROW: return move_rows(p, box->size, box->is_result);
    case BY_SPLAT: return WITH_SIZE(box->size, splat_rows, p);
    case BY_TRANSPOSING: return WITH_SIZE(box->size, transpose, p);
    case BY_PICKING: return pick(box, p);
    default: return box->is_result ? WITH_SIZE(box->size, move_elements, p, true) : WITH_SIZE(box->size, move_elements, p, false);
  }
}

static void walk(const qk_box *box, const ptrdiff_t *extent, const ptrdiff_t *pitch, int dim, char *dense, char *strided) {
  const int partner = box->partner;
  // A loop that only repeats what is inside it doubles that.
  if (dim > 0 && dim >= partner && !box->stride[dim] && extent[dim] >= 8 && !box->is_result && box->method != BY_PICKING) {
    ptrdiff_t once[QK_BOX_RANK];
    memcpy(once, extent, sizeof once);
    once[dim] = 1;
    walk(box, once, pitch, dim, dense, strided);
    const ptrdiff_t total = extent[dim] * pitch[dim];
    for (ptrdiff_t done = pitch[dim]; done < total; done *= 2) v_copy(dense + done, dense, QK_MIN(done, total - done));
    return;
  }
  if (dim == partner) dim = box->method == BY_PICKING ? 0 : dim - 1;
  if (dim <= 0) return move_plane(box, (plane){dense, strided, extent[0], extent[partner], box->stride[0], box->stride[partner], pitch[partner]});
  for (ptrdiff_t i = 0; i < extent[dim]; i++) walk(box, extent, pitch, dim - 1, dense + i * pitch[dim], strided + i * box->stride[dim]);
}

static void swap_bytes(char *dense, ptrdiff_t bytes, int size) {
  for (ptrdiff_t i = 0; i < bytes; i += VBYTES) {
    vi32 v = v_load(dense + i);
    v = (vi32)((vu16)v << 8 | (vu16)v >> 8);
    if (size > 2) v = (vi32)((vu32)v << 16 | (vu32)v >> 16);
    if (size > 4) v = (vi32)((vu64)v << 32 | (vu64)v >> 32);
    v_store(dense + i, v);
  }
}

static void move(const qk_box *box, const ptrdiff_t *extent, char *dense, char *strided) {
  ptrdiff_t pitch[QK_BOX_RANK + 1] = {box->size};
  for (int dim = 0; dim < box->ndim; dim++) pitch[dim + 1] = pitch[dim] * extent[dim];
  if (box->swapped && box->is_result) swap_bytes(dense, pitch[box->ndim], box->size);
  walk(box, extent, pitch, box->ndim - 1, dense, strided);
  if (box->swapped && !box->is_result) swap_bytes(dense, pitch[box->ndim], box->size);
}

static void fence(void) { v_fence(); }

const qk_layout_kernels KERNELS = {prepare, move, fence};
