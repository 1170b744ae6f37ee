// Moves boxes between strided and dense memory. The including file has picked a vocabulary and defined KERNELS.
// Each method does three loops: the innermost, the box's `partner`, and one more over such planes. `walk` does the
// rest.
#include "qkernels/layout.h"

enum { BY_ELEMENT, BY_ROW, BY_SPLAT, BY_TRANSPOSING, BY_PICKING };

// A pitch is a stride on the dense side.
typedef struct {
  ptrdiff_t cols, rows, planes;
  ptrdiff_t col_stride, row_stride, plane_stride;
  ptrdiff_t row_pitch, plane_pitch;
  const char *base;
  bool far;
} loops;

#define WITH_SIZE(size, function, ...) \
  ((size) == 1   ? function(1, __VA_ARGS__) \
   : (size) == 2 ? function(2, __VA_ARGS__) \
   : (size) == 4 ? function(4, __VA_ARGS__) \
                 : function(8, __VA_ARGS__))

// These step `dense` and `strided`, and within a plane `near` and `far`.
#define EACH_PLANE \
  for (ptrdiff_t plane = 0; plane < l->planes; plane++, dense += l->plane_pitch, strided += l->plane_stride)
#define EACH_ROW \
  EACH_PLANE QK_UNROLL_4 for (char *near = dense, *far = strided, *end = dense + l->rows * l->row_pitch; near != end; \
                              near += l->row_pitch, far += l->row_stride)

QK_INLINE void move_run(int size, char *near, ptrdiff_t pitch, char *far, ptrdiff_t stride, ptrdiff_t count,
                        bool outward) {
  QK_UNROLL_4 for (; count--; near += pitch, far += stride) memcpy(outward ? far : near, outward ? near : far, size);
}

QK_INLINE void move_elements(int size, const loops *restrict l, char *dense, char *strided, bool outward) {
  if (l->cols < 8 && l->rows > 2 * l->cols) {
    EACH_PLANE for (ptrdiff_t col = 0; col < l->cols; col++) move_run(
        size, dense + col * size, l->row_pitch, strided + col * l->col_stride, l->row_stride, l->rows, outward);
    return;
  }
  EACH_PLANE for (ptrdiff_t row = 0; row < l->rows; row++)
      move_run(size, dense + row * l->row_pitch, size, strided + row * l->row_stride, l->col_stride, l->cols, outward);
}

QK_INLINE void move_rows(const loops *restrict l, char *dense, char *strided, int size, bool outward) {
  const ptrdiff_t bytes = l->cols * size;
#define COPY(copy, bytes) EACH_ROW copy(outward ? far : near, outward ? near : far, bytes)
  if (bytes == 4) {
    COPY(memcpy, 4);
  } else if (bytes >= VBYTES) {
    COPY(v_copy, bytes);
  } else if (!outward && !l->row_stride) {
    EACH_PLANE {
      const vi32 row = v_load_short(strided, bytes);
      QK_UNROLL_4 for (ptrdiff_t i = 0; i < l->rows; i++) v_store(dense + i * bytes, row);
    }
  } else if (outward || !MASKS_LOADS) {
    COPY(v_copy_short, bytes);
  } else {
    EACH_ROW v_store(near, v_load_short(far, bytes));
  }
#undef COPY
}

// Stores run past each row, into the next or the slack.
QK_INLINE void splat_rows(int size, const loops *restrict l, char *dense, char *strided) {
  const ptrdiff_t bytes = l->cols * size;
  if (bytes <= VBYTES) {
    EACH_ROW v_store(near, v_splat(far, size));
    return;
  }
  EACH_ROW {
    const vi32 v = v_splat(far, size);
    for (ptrdiff_t i = 0; i < bytes; i += 2 * VBYTES) v_store(near + i, v), v_store(near + i + VBYTES, v);
  }
}

// Reads 16 bytes down each of VBYTES / size columns, and writes a vector of 16 / size rows.
QK_INLINE void transpose_wide_block(int size, char *to, ptrdiff_t pitch, const char *from, ptrdiff_t col_stride) {
  const int side = 16 / size;
  vi32 v[16];
  QK_UNROLL for (int i = 0; i < side; i++) v[i] = v_load_apart(from + i * col_stride, side * col_stride);
  v_transpose_squares(size, v);
  QK_UNROLL for (int i = 0; i < side; i++) v_store(to + i * pitch, v[i]);
}

// Reads a vector down each of 16 / size columns, and writes 16 bytes of VBYTES / size rows. This is slower.
QK_INLINE void transpose_block(int size, char *to, ptrdiff_t pitch, const char *from, ptrdiff_t col_stride,
                               ptrdiff_t cols, ptrdiff_t rows) {
  const int side = 16 / size;
  vi32 v[16];
  QK_UNROLL for (int i = 0; i < side; i++) {
    const char *column = from + QK_MIN(i, cols - 1) * col_stride;
    v[i] = rows * size < VBYTES ? v_load_short(column, rows * size) : v_load(column);
  }
  v_transpose_squares(size, v);
  QK_UNROLL for (int i = 0; i < side; i++) v_store_apart(to + i * pitch, side * pitch, v[i]);
}

// No hardware prefetcher follows so many short pieces.
QK_INLINE void prefetch_columns(const char *column, int count, ptrdiff_t stride, ptrdiff_t bytes) {
  for (int i = 0; i < count; i++, column += stride)
    for (ptrdiff_t line = 0; line < bytes + QK_LINE; line += QK_LINE)
      __builtin_prefetch(column + QK_MIN(line, bytes - 1), 0, 2);
}

// Down a few columns; the last block overlaps the one before.
QK_INLINE void transpose_strip(int size, bool wide, char *to, ptrdiff_t pitch, const char *from, ptrdiff_t col_stride,
                               ptrdiff_t rows) {
  const int side = 16 / size, height = wide ? side : VBYTES / size;
  for (ptrdiff_t left = rows - height;;) {
    wide ? transpose_wide_block(size, to, pitch, from, col_stride)
         : transpose_block(size, to, pitch, from, col_stride, side, height);
    if (!left) return;
    const ptrdiff_t step = QK_MIN(left, height);
    left -= step, to += step * pitch, from += step * size;
  }
}

QK_INLINE void transpose_plane(int size, const loops *restrict l, char *dense, const char *strided) {
  const int side = 16 / size, height = VBYTES / size;
  const ptrdiff_t pitch = l->row_stride < 0 ? -l->row_pitch : l->row_pitch;
  if (l->row_stride < 0) strided += (l->rows - 1) * l->row_stride, dense -= (l->rows - 1) * pitch;
#define EACH_STRIP(wide, width, height) \
  if (l->cols >= width && l->rows >= height) { \
    for (ptrdiff_t next = 0; next < l->cols; next += width) { \
      const ptrdiff_t col = QK_MIN(next, l->cols - width); \
      if (l->far) prefetch_columns(strided + (next + 32) * l->col_stride, width, l->col_stride, l->rows * size); \
      transpose_strip(size, wide, dense + col * size, pitch, strided + col * l->col_stride, l->col_stride, l->rows); \
    } \
    return; \
  }
  if (VBYTES > 16) EACH_STRIP(true, height, side)
  EACH_STRIP(false, side, height)
#undef EACH_STRIP
  for (ptrdiff_t col = 0; col < l->cols; col += side)
    for (ptrdiff_t row = 0; row < l->rows; row += height) {
      char block[VBYTES][16];
      const ptrdiff_t cols = QK_MIN(side, l->cols - col), rows = QK_MIN(height, l->rows - row);
      transpose_block(size, block[0], 16, strided + col * l->col_stride + row * size, l->col_stride, cols, rows);
      char *to = dense + row * pitch + col * size;
      for (int i = 0; i < rows; i++, to += pitch)
        cols == side ? (void)memcpy(to, block[i], 16) : v_copy_short(to, block[i], cols * size);
    }
}

QK_INLINE void transpose(int size, const loops *restrict l, char *dense, char *strided) {
  EACH_PLANE transpose_plane(size, l, dense, strided);
}

static void transpose_inward(int size, const loops *l, char *dense, char *strided) {
  WITH_SIZE(size, transpose, l, dense, strided);
}

// The same, with the sides' roles exchanged.
static void transpose_outward(int size, const loops *l, char *dense, char *strided) {
  const loops turned = {l->rows, l->cols,        l->planes,     l->row_pitch,
                        size,    l->plane_pitch, l->col_stride, l->plane_stride};
  transpose_inward(size, &turned, strided, dense);
}

#ifdef PICK_BYTES
#include "pick.inc"
#else
static bool prepare_picking(qk_box *box) { return false; }
static void pick(const qk_box *box, const loops *l, char *dense, char *strided) {}
#endif

static bool has_whole_blocks(int size, ptrdiff_t cols, ptrdiff_t rows) {
  return QK_MIN(cols, rows) * size >= 16 && QK_MAX(cols, rows) * size >= VBYTES;
}

// A block that is mostly padding takes longer than its elements would, one by one.
static bool pays_to_transpose(int size, ptrdiff_t cols, ptrdiff_t rows) {
  const int side = 16 / size, height = VBYTES / size;
  if (has_whole_blocks(size, cols, rows)) return true;
  const int per_vector = 5 + VBYTES / 16 + (rows < height && !MASKS_LOADS ? 12 : 0);  // in moves of an element
  return (QK_MIN(cols, side) - 1) * QK_MIN(rows, height) > side * per_vector;
}

static void prepare(qk_box *box, ptrdiff_t elements) {
  const int size = box->size;
  box->partner = 1;
  box->method = box->stride[0] == size ? BY_ROW : box->stride[0] || box->is_result ? BY_ELEMENT : BY_SPLAT;
  for (int dim = 1; box->method == BY_ELEMENT && dim < box->ndim; dim++) {
    const ptrdiff_t step = box->is_result ? box->stride[dim] : qk_abs(box->stride[dim]);
    if (step != size) continue;
    if (!pays_to_transpose(size, box->extent[box->is_result ? dim : 0], box->extent[box->is_result ? 0 : dim]))
      continue;
    box->method = BY_TRANSPOSING;
    box->partner = dim;
  }
  if (box->is_result) return;
  const bool fills_vectors = box->method == BY_TRANSPOSING
                                 ? has_whole_blocks(size, box->extent[0], box->extent[box->partner])
                                 : box->method != BY_ELEMENT && box->extent[0] * size > VBYTES / 2;
  if (!fills_vectors && elements >= 2048 && prepare_picking(box)) box->method = BY_PICKING;
}

static void move_planes(const qk_box *box, const loops *l, char *dense, char *strided) {
  const int size = box->size;
  switch (box->method) {
    case BY_ROW:
      return box->is_result ? move_rows(l, dense, strided, size, true) : move_rows(l, dense, strided, size, false);
    case BY_SPLAT: return WITH_SIZE(size, splat_rows, l, dense, strided);
    case BY_TRANSPOSING: return (box->is_result ? transpose_outward : transpose_inward)(size, l, dense, strided);
    case BY_PICKING: return pick(box, l, dense, strided);
    default:
      return box->is_result ? WITH_SIZE(size, move_elements, l, dense, strided, true)
                            : WITH_SIZE(size, move_elements, l, dense, strided, false);
  }
}

typedef struct {
  const qk_box *box;
  const ptrdiff_t *extent;
  ptrdiff_t pitch[QK_BOX_RANK + 1];
  int third;  // the loop over planes
  loops inner;
} walker;

static void walk(const walker *w, int dim, char *dense, char *strided) {
  while (dim > w->third && (dim == w->box->partner || w->extent[dim] == 1)) dim--;
  if (dim <= w->third) return move_planes(w->box, &w->inner, dense, strided);
  for (ptrdiff_t i = 0; i < w->extent[dim]; i++)
    walk(w, dim - 1, dense + i * w->pitch[dim], strided + i * w->box->stride[dim]);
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

static void move(const qk_box *box, const ptrdiff_t *extent, char *dense, char *strided, const char *base) {
  walker w;
  w.box = box, w.extent = extent, w.pitch[0] = box->size;
  for (int dim = 0; dim < box->ndim; dim++) w.pitch[dim + 1] = w.pitch[dim] * extent[dim];
  const int partner = box->partner;
  w.third = box->method == BY_TRANSPOSING && partner > 1 ? 1 : partner + 1;
  const bool planes = w.third < box->ndim;
  w.inner = (loops){extent[0],        extent[partner],      planes ? extent[w.third] : 1,
                    box->stride[0],   box->stride[partner], planes ? box->stride[w.third] : 0,
                    w.pitch[partner], w.pitch[w.third],     base,
                    box->far};
  if (box->swapped && box->is_result) swap_bytes(dense, w.pitch[box->ndim], box->size);
  walk(&w, box->ndim - 1, dense, strided);
  if (box->swapped && !box->is_result) swap_bytes(dense, w.pitch[box->ndim], box->size);
}

static void fence(void) { v_fence(); }

const qk_layout_kernels KERNELS = {prepare, move, fence};
