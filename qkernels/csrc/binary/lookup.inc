// Where only one byte varies along a row, a chain runs once on all 256 bytes, and the row goes through that table.
// The including file has picked a vocabulary, and defined KERNELS and COST.
#include "qkernels/binary.h"

enum { TABLES = 16 };  // made at once, where each row has its own

QK_INLINE void map_row(const uint8_t *source, char *to, const char *from, ptrdiff_t cols, ptrdiff_t ahead,
                       bool past_cache) {
  vi32 table[256 / VBYTES];  // a copy can stay in registers
  QK_UNROLL for (int i = 0; i < 256 / VBYTES; i++) table[i] = v_load(source + i * VBYTES);
#define FIND(bytes) v_lookup((const uint8_t *)table, bytes)
  if (cols < VBYTES) return v_store_short(to, FIND(v_load_short(from, cols)), cols);
  // The ends overlap the aligned vectors. They are read first, in case this is in place.
  const vi32 first = FIND(v_load_once(from)), last = FIND(v_load_once(from + cols - VBYTES));
  ptrdiff_t col = -(uintptr_t)to % (past_cache ? QK_STREAMED_PIECE : VBYTES);
  const bool has_head = col;
  for (; (ahead || past_cache) && col + VBYTES <= cols; col += VBYTES) {
    __builtin_prefetch(from + col + ahead);
    past_cache ? v_stream(to + col, FIND(v_load_once(from + col))) : v_store(to + col, FIND(v_load_once(from + col)));
  }
  for (; col + VBYTES <= cols; col += VBYTES) v_store(to + col, FIND(v_load_once(from + col)));
#undef FIND
  if (has_head) v_store(to, first);
  if (col < cols) v_store(to + cols - VBYTES, last);
}

QK_INLINE char *row_of(const qk_stream *stream, ptrdiff_t plane, ptrdiff_t row) {
  return stream->data + plane * stream->plane_stride + row * stream->row_stride;
}

static void run(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_program *program = context.program;
  const qk_lookup *lookup = &program->lookup;
  const qk_stream result = streams[0], input = streams[lookup->input];
  bool suits = !input.splat, shared = true;
  for (int i = 1; i < program->streams; i++)
    if (i != lookup->input) suits &= streams[i].splat, shared &= !streams[i].row_stride;
  const ptrdiff_t planes = 1 + result.more_planes;
  if (!suits || planes * (shared ? rows * cols : cols) < lookup->shortest) {
    for (ptrdiff_t plane = 0; plane < planes; plane++) {
      qk_stream of_plane[QK_MAX_STREAMS];  // a copy, because a kernel may change its streams
      memcpy(of_plane, streams, program->streams * sizeof *streams);
      of_plane[0].data = row_of(&result, plane, 0);
      of_plane[lookup->input].data = row_of(&input, plane, 0);
      lookup->direct(context, of_plane, rows, cols);
    }
    return;
  }

#define FOUR(n) n, n + 1, n + 2, n + 3
#define SIXTEEN(n) FOUR(n), FOUR(n + 4), FOUR(n + 8), FOUR(n + 12)
#define SIXTY_FOUR(n) SIXTEEN(n), SIXTEEN(n + 16), SIXTEEN(n + 32), SIXTEEN(n + 48)
  _Alignas(QK_LINE) static const uint8_t bytes[256] = {SIXTY_FOUR(0), SIXTY_FOUR(64), SIXTY_FOUR(128), SIXTY_FOUR(192)};
  _Alignas(QK_LINE) uint8_t tables[TABLES][256];
  for (ptrdiff_t first = 0, count; first < rows; first += count) {
    count = shared ? rows : QK_MIN(TABLES, rows - first);
    qk_stream all_bytes[QK_MAX_STREAMS];
    for (int i = 1; i < program->streams; i++)
      all_bytes[i] = (qk_stream){row_of(&streams[i], 0, first), .row_stride = streams[i].row_stride, .splat = true};
    all_bytes[0] = (qk_stream){(char *)tables, 1, 256};
    all_bytes[lookup->input] = (qk_stream){(char *)bytes, 1, 0};
    lookup->direct(context, all_bytes, shared ? 1 : count, 256);
    for (ptrdiff_t plane = 0; plane < planes; plane++)
      for (ptrdiff_t row = 0; row < count; row++)
        map_row(tables[shared ? 0 : row], row_of(&result, plane, first + row), row_of(&input, plane, first + row), cols,
                input.ahead + input.relay, result.is_streamed);
  }
}

const qk_lookup_kernels KERNELS = {run, COST};
