// Builds each vector by shuffling a few windows of the source. One mechanism serves reversed and stepped views,
// broadcasts over short rows, and interleaving or separating a few channels.
// A vector holds the whole of the loops below the box's `partner`, for `steps` steps of that.

enum { MOST_WINDOWS = 8, MOST_PADDED = 1024 };

typedef struct {
  vpick picks[MOST_WINDOWS];
  ptrdiff_t window[MOST_WINDOWS];  // in rising order
  ptrdiff_t offset[VBYTES];        // of each element
  int windows, steps, step_bytes;
  bool in_pairs;
} picking;
_Static_assert(sizeof(picking) <= sizeof((qk_box *)0)->shuffle, "the box holds it");

static bool prepare_picking(qk_box *box) {
  if (PICK_READS_GAPS && box->low == box->high) return false;
  picking *p = (picking *)box->shuffle;
  const int size = box->size;
  int dim = 0, count = 1;
  p->offset[0] = 0;
  p->in_pairs = size > 1;
  for (;; dim++) {
    const bool whole = dim < box->ndim - 2 && count * size * box->extent[dim] <= VBYTES;
    p->step_bytes = count * size;
    p->steps = whole ? (int)box->extent[dim] : VBYTES / p->step_bytes;
    p->in_pairs &= box->stride[dim] % 2 == 0;
    for (int i = count; i < count * p->steps; i++) p->offset[i] = p->offset[i - count] + box->stride[dim];
    count *= p->steps;
    if (!whole) break;
  }
  if (box->extent[dim] < p->steps) return false;

  // Each window has to save more than the other methods spend on an element or, if rows are plain, on a row.
  const bool by_rows = box->method == BY_ROW || box->method == BY_SPLAT;
  const int units = by_rows ? count / (int)box->extent[0] : count / (MASKS_LOADS ? 2 : 1);
  p->windows = 0;
  for (ptrdiff_t covered = PTRDIFF_MIN;; p->windows++) {
    ptrdiff_t start = PTRDIFF_MAX;
    for (int i = 0; i < count; i++) start = p->offset[i] > covered ? QK_MIN(start, p->offset[i]) : start;
    if (start == PTRDIFF_MAX) break;
    if (p->windows == MOST_WINDOWS || p->windows + 1 >= units) return false;
    covered = start + PICK_BYTES - size;
    vi8 index = (vi8)v_int(-1);
    for (int i = 0; i < count; i++)
      for (int byte = 0; byte < size && p->offset[i] >= start && p->offset[i] <= covered; byte++)
        index[i * size + byte] = (int8_t)(p->offset[i] - start + byte);
    p->window[p->windows] = start;
    p->picks[p->windows] = v_prepare_pick(index);
  }
  box->partner = dim;
  return true;
}

QK_INLINE void pick_elements(int size, const picking *p, char *to, const char *from, ptrdiff_t steps) {
  for (ptrdiff_t i = 0; i < QK_MIN(steps * p->step_bytes, VBYTES) / size; i++)
    memcpy(to + i * size, from + p->offset[i], size);
}

QK_INLINE void pick_runs(const qk_box *box, const loops *restrict l, char *dense, const char *strided, const char *low,
                         const char *high, int windows, bool in_pairs) {
  const picking *p = (const picking *)box->shuffle;
  const ptrdiff_t steps = p->steps;
  // Local copies stay in registers, whatever the stores may alias.
  vpick picks[MOST_WINDOWS];
  ptrdiff_t window[MOST_WINDOWS];
  for (int i = 0; i < windows; i++) picks[i] = p->picks[i], window[i] = p->window[i];
  const uintptr_t lowest = (uintptr_t)low - window[0], highest = (uintptr_t)high - window[windows - 1] - PICK_BYTES;
#define INSIDE(from) (!PICK_READS_GAPS || ((uintptr_t)(from) >= lowest && (uintptr_t)(from) <= highest))
#define PICK(to, from) \
  do { \
    vi32 v = v_pick((from) + window[0], &picks[0], in_pairs); \
    QK_UNROLL_4 for (int i = 1; i < windows; i++) v |= v_pick((from) + window[i], &picks[i], in_pairs); \
    v_store(to, v); \
  } while (0)
  // Where a window would leave the array, elements go singly.
  const ptrdiff_t last = l->rows - steps, stride = l->row_stride, pitch = l->row_pitch;  // the last vector overlaps
  // No hardware prefetcher follows short planes that run one way and succeed each other the other way.
  const ptrdiff_t reach = l->rows * stride,
                  prefetched = l->far && reach < 0 && reach > -8192 && l->plane_stride > 0 ? -reach : 0;
  EACH_PLANE {
    qk_prefetch_all(strided + 2 * l->plane_stride - prefetched, prefetched);
    if (INSIDE(strided) && INSIDE(strided + last * stride)) {
      for (ptrdiff_t step = 0; step < last; step += steps) PICK(dense + step * pitch, strided + step * stride);
      PICK(dense + last * pitch, strided + last * stride);
      continue;
    }
    for (ptrdiff_t next = 0; next < l->rows; next += steps) {
      const char *from = strided + QK_MIN(next, last) * stride;
      char *to = dense + QK_MIN(next, last) * pitch;
      if (INSIDE(from)) {
        PICK(to, from);
        continue;
      }
      WITH_SIZE(box->size, pick_elements, p, to, from, steps);
    }
  }
#undef PICK
#undef INSIDE
}

static void pick(const qk_box *box, const loops *l, char *dense, char *strided) {
  const picking *p = (const picking *)box->shuffle;
  if (l->rows < p->steps) {
    EACH_PLANE WITH_SIZE(box->size, pick_elements, p, dense, strided, l->rows);
    return;
  }
  const char *low = l->base + box->low, *high = l->base + box->high;
  char padded[MOST_PADDED + PICK_BYTES];
  if (PICK_READS_GAPS && high - low <= MOST_PADDED) {  // so small an array is mostly edge
    v_copy(padded, low, high - low);
    strided = padded + (strided - low), low = padded, high = padded + sizeof padded;
  }
#define RUN(windows) \
  (!PICK_READS_GAPS && p->in_pairs ? pick_runs(box, l, dense, strided, low, high, windows, true) \
                                   : pick_runs(box, l, dense, strided, low, high, windows, false))
  switch (p->windows) {
    case 1: return RUN(1);
    case 2: return RUN(2);
    case 3: return RUN(3);
    case 4: return RUN(4);
    default: return RUN(p->windows);
  }
#undef RUN
}
