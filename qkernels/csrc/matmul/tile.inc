// The tile kernel, written once for every engine, source and shape. The including file has picked a vocabulary,
// and defined REGISTERS and those of these that it has (a macro HAS_<KIND> says which):
//   WORDS  split_words(quad, odd)   the even or odd bytes of each lane, widened
//          word_zero(zero_points)   the lanes' zero points, to subtract from those
//          dot_words(sum, w, x)     adds their products with the two int16 at x
//   BYTES  dot_bytes(sum, quad, x)  adds the products of four codes with the four int8 at x
//          CODE_OFFSET              what must be subtracted from 8-bit codes first
//          widen_sum(sum)           with BYTES_SUM_IN_WORDS, where only 4-bit codes fit: from pairs of int16
//          dot_two_rows, split_two_rows  with BYTES_IN_TWO_ROWS: a matrix instruction
//   BF16   split_bf16, dot_bf16  as for words
// With LOOKS_UP_NIBBLES it has included `nibbles.inc`.
// It ends with ENGINE(symbol, kind) for each engine that it exports.
#include "qkernels/engine.h"
#include "qkernels/simd/elements.h"

#ifndef LOOKS_UP_NIBBLES
#define LOOKS_UP_NIBBLES 0
#endif

typedef enum { FLOATS, WORDS, BYTES, BF16 } kind;

#include "lower.inc"

enum { PANEL_VECTORS = QK_PANEL / LANES, MOST_VECTORS = 8, BEST_ROWS = QK_MIN(6, REGISTERS * 3 / 4 / PANEL_VECTORS) };

#define PARTS(kind) ((kind) == FLOATS ? 4 : (kind) == BYTES ? 1 : 2)  // lanes of activations per quad

// Constant wherever a kernel is compiled.
typedef struct {
  kind kind;
  qk_source source;
  int rows, vectors;
  bool any_zeros;  // the zero points need not lie among 4-bit codes
  bool one_zero;   // they are all the same
  bool short_segments;
} form;

#define EACH_ROW QK_UNROLL for (int r = 0; r < f.rows; r++)
#define EACH_LANE QK_UNROLL for (int lane = 0, lanes = 2 * PARTS(f.kind); lane < lanes; lane++)
#define EACH_VECTOR QK_UNROLL for (int v = 0; v < f.vectors; v++)

// Hides a pointer's value, so that the compiler steps it instead of keeping every address that it will have.
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

// A group's values in the panels from `panel` on.
typedef struct {
  const char *line;
  ptrdiff_t stride;
} reader;

QK_INLINE reader read_part(const qk_weight_part *part, ptrdiff_t panel, ptrdiff_t group) {
  return (reader){part->data + panel * part->panel_stride + group * part->group_stride, part->panel_stride};
}

// Call this with v = 0, 1, ...
QK_INLINE vi32 next_vector(reader *from, int v, qk_type type, bool prefetches) {
  if (v && v % PANEL_VECTORS == 0) from->line += from->stride;
  OPAQUE(from->line);
  if (prefetches && v % PANEL_VECTORS == 0) __builtin_prefetch(from->line + 256);
  return load_lanes(from->line + v % PANEL_VECTORS * LANES * qk_size(type), type);
}

QK_INLINE void read_zero_points(form f, const qk_weights *w, ptrdiff_t panel, ptrdiff_t group, vi32 *to) {
  if (w->zero_point.data) {
    reader from = read_part(&w->zero_point, panel, group);
    EACH_VECTOR to[v] = next_vector(&from, v, QK_U8, false) + w->zero_bias;
  } else {
    EACH_VECTOR to[v] = v_int(w->zero_bias);
  }
}

QK_INLINE void read_floats(form f, const qk_weight_part *part, bool half, ptrdiff_t panel, ptrdiff_t group, vf32 *to) {
  reader from = read_part(part, panel, group);
  if (half) {
    EACH_VECTOR to[v] = (vf32)next_vector(&from, v, QK_F16, f.rows <= 2);
  } else {
    EACH_VECTOR to[v] = (vf32)next_vector(&from, v, QK_F32, f.rows <= 2);
  }
}

// Whether codes lose their zero point while they are still bytes, and the difference indexes a table.
QK_INLINE bool looks_up(form f) {
  return LOOKS_UP_NIBBLES && f.source == QK_FROM_NIBBLES && !f.any_zeros && (f.kind == FLOATS || f.kind == BF16);
}

QK_INLINE vi32 prepare_zero(form f, vi32 zero_point) {
#ifdef HAS_WORDS
  if (f.kind == WORDS) return word_zero(zero_point);
#endif
#if LOOKS_UP_NIBBLES
  if (looks_up(f)) return in_each_byte(zero_point);
#endif
  return (vi32)(v_to_float(zero_point) + 0x1p23f);
}

typedef struct {
  vi32 zero;
  vf32 earlier;
#if LOOKS_UP_NIBBLES
  code_tables tables;
#endif
} unpacker;

QK_INLINE void prepare_unpackers(form f, const qk_weights *w, ptrdiff_t panel, ptrdiff_t group, unpacker *u) {
#if LOOKS_UP_NIBBLES
  if (f.one_zero) return (void)(u->tables = tabulate_codes(w->zero_bias));
#endif
  vi32 zero_points[MOST_VECTORS];
  read_zero_points(f, w, panel, group, zero_points);
  EACH_VECTOR u[v] = (unpacker){prepare_zero(f, zero_points[v]), v_float(0x1p23f)};
}

QK_INLINE ptrdiff_t octet_bytes(form f) {
  return QK_LINE * (f.source == QK_FROM_NIBBLES ? 1 : f.source == QK_FROM_BYTES ? 2 : 2 * PARTS(f.kind));
}

QK_INLINE vi32 load_quad(form f, const char *octet, int half) {
  if (f.source == QK_FROM_NIBBLES) return (vi32)((vu32)v_load(octet) >> 4 * half) & 0x0f0f0f0f;
#ifdef HAS_BYTES
  if (f.kind == BYTES && CODE_OFFSET) return v_load(octet + half * QK_LINE) ^ (int32_t)0x80808080;
#endif
  return v_load(octet + half * QK_LINE);
}

// The weights that lane `part` of a quad's activations multiplies. All but bytes have lost their zero point.
QK_INLINE vi32 load_weights(form f, const char *octet, int half, int part, unpacker *all, int v) {
#if LOOKS_UP_NIBBLES
  if (f.one_zero) return look_up_code(&all->tables, v_load(octet), half, part, f.kind == BF16);
#endif
  const vi32 zero = all[v].zero;
  vf32 *earlier = &all[v % (f.rows == 1 ? 4 : 2)].earlier;  // a few are enough to hide their latency
  if (f.source == QK_FROM_EXPANDED) return v_load(octet + (half * PARTS(f.kind) + part) * QK_LINE);
  const vi32 quad = load_quad(f, octet, half);
#ifdef HAS_WORDS
  if (f.kind == WORDS) return (vi32)((vi16)split_words(quad, part) - (vi16)zero);
#endif
#if LOOKS_UP_NIBBLES
  if (looks_up(f)) return look_up((vi32)((vu8)quad - (vu8)zero), part, f.kind == BF16);
#endif
#ifdef HAS_BF16
  if (f.kind == BF16) return split_bf16(quad, part, zero, earlier);
#endif
  return f.kind == FLOATS ? (vi32)(v_byte_as_float(quad, part, earlier) - (vf32)zero) : quad;
}

// Keeps a sum in a register, and its updates in order. Left to itself, the compiler regroups the unrolled products,
// or holds a sum in two types at once, and then spills.
#if defined(__x86_64__)
#define PIN(sum) __asm__ volatile("" : "+v"(sum))
#elif defined(__aarch64__)
#define PIN(sum) __asm__ volatile("" : "+w"(sum))
#else
#define PIN(sum)
#endif

// An engine uses one member.
typedef struct {
  vi32 integer;
  vf32 real;
} partial_sum, sums[QK_TILE_ROWS][MOST_VECTORS];

QK_INLINE bool sums_floats(form f) { return f.kind == FLOATS || f.kind == BF16; }

QK_INLINE void pin(form f, partial_sum *sum) {
  if (sums_floats(f)) {
    PIN(sum->real);
  } else {
    PIN(sum->integer);
  }
}

// `factor` holds the float at `x`.
QK_INLINE void multiply_add(form f, partial_sum *sum, vi32 w, const int32_t *x, float *factor) {
#ifdef HAS_WORDS
  if (f.kind == WORDS) sum->integer = dot_words(sum->integer, w, x);
#endif
#ifdef HAS_BYTES
  if (f.kind == BYTES) sum->integer = dot_bytes(sum->integer, w, x);
#endif
#ifdef HAS_BF16
  if (f.kind == BF16) sum->real = dot_bf16(sum->real, w, x);
#endif
#ifdef __aarch64__  // a factor that seems new each time is multiplied by element, not first copied to every lane
  if (f.kind == FLOATS) PIN(*factor);
#endif
  if (f.kind == FLOATS) sum->real = v_fma((vf32)w, v_float(*factor), sum->real);
#ifdef __x86_64__
  pin(f, sum);
#endif
}

// Rows from here on take one instruction each; those before go in pairs.
QK_INLINE int first_single_row(form f) {
#ifdef BYTES_IN_TWO_ROWS
  if (f.kind == BYTES) return f.rows & ~1;
#endif
  return 0;
}

// A broadcast into a register competes with unpacking, but one within AVX-512's multiply-add is only a load. Every
// other row takes that way, which keeps the loads fewer than the products.
QK_INLINE bool rereads_factors(form f) { return VBYTES == 64 && f.kind == FLOATS && f.source != QK_FROM_EXPANDED; }

#define LANES_OF(r, x) ((const int32_t *)((const char *)(x) + (r) * sizeof(qk_record)))
#define VECTOR_AT(v) (octet + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * VBYTES)

QK_INLINE void sum_octet(form f, sums sum, const char *octet, ptrdiff_t panel_stride, const int32_t *x, unpacker *u) {
#ifdef BYTES_IN_TWO_ROWS
  EACH_VECTOR QK_UNROLL for (int r = 0; r < first_single_row(f); r += 2)
      dot_two_rows(&sum[r][v].integer, &sum[r + 1][v].integer, load_quad(f, VECTOR_AT(v), 0),
                   load_quad(f, VECTOR_AT(v), 1), LANES_OF(r, x), LANES_OF(r + 1, x));
#endif
  if (f.rows == 1) {  // many vectors, so finish with one before loading the next
    QK_UNROLL for (int half = 0; half < 2; half++) {
      float factor[4];
      EACH_LANE if (lane / PARTS(f.kind) == half) factor[lane % PARTS(f.kind)] = ((const float *)x)[lane];
      EACH_VECTOR EACH_LANE if (lane / PARTS(f.kind) == half) {
        const int part = lane % PARTS(f.kind);
        multiply_add(f, &sum[0][v], load_weights(f, VECTOR_AT(v), half, part, u, v), x + lane, &factor[part]);
      }
    }
    return;
  }
  const int32_t *same_x[MOST_VECTORS];
  EACH_VECTOR {
    same_x[v] = x;
    if (v && rereads_factors(f)) OPAQUE(same_x[v]);
  }
  EACH_LANE {
    // Reading the codes again is cheaper than spilling sums to hold them.
    if (f.rows * f.vectors + 3 * f.vectors > REGISTERS - 4) OPAQUE(octet);
    vi32 w[MOST_VECTORS];
    EACH_VECTOR w[v] = load_weights(f, VECTOR_AT(v), lane / PARTS(f.kind), lane % PARTS(f.kind), u, v);
    if (first_single_row(f) < f.rows) EACH_VECTOR PIN(w[v]);
    EACH_ROW if (r >= first_single_row(f)) {
      float factor = *(const float *)(LANES_OF(r, x) + lane);
      EACH_VECTOR {
        if (v && r % 2 && rereads_factors(f)) factor = *(const float *)(LANES_OF(r, same_x[v]) + lane);
        multiply_add(f, &sum[r][v], w[v], LANES_OF(r, x) + lane, &factor);
      }
    }
  }
}

// The bytes engine multiplies the codes as they are, and makes up for zero points with the activations' sum.
QK_INLINE void add_corrections(form f, const qk_tile *t, const qk_record *x, sums sum, ptrdiff_t panel, int s) {
  if (!t->weights->zero_point.data) {
    EACH_ROW EACH_VECTOR sum[r][v].integer += x[r].segment[s].correction;
    return;
  }
  vi32 zero_points[MOST_VECTORS];
  read_zero_points(f, t->weights, panel, t->chunk->segments[s].group, zero_points);
  EACH_ROW EACH_VECTOR sum[r][v].integer += zero_points[v] * x[r].segment[s].correction;
}

// Rows of totals.
typedef struct {
  char *data;
  ptrdiff_t stride;
} totals;

// Between a chunk's segments the totals stay in a buffer, since their own place may be far away, and unaligned.
// Where segments are short, as the bytes engine's often are, that is in registers if enough are free.
QK_INLINE bool holds_totals(form f) {
  return (f.kind == BYTES || f.short_segments) && (2 * f.rows + 1) * f.vectors + 4 <= REGISTERS;
}

#define UPDATE(from, to, expression) \
  do { \
    const char *read = from.data; \
    char *written = to.data; \
    EACH_ROW { \
      if (!holds_totals(f)) OPAQUE(read); \
      if (!holds_totals(f)) OPAQUE(written); \
      EACH_VECTOR { \
        const vi32 total = v_load(read + v * VBYTES); \
        v_store(written + v * VBYTES, (vi32)(expression)); \
      } \
      read += from.stride, written += to.stride; \
    } \
  } while (0)

// after = before + the segment's sums, scaled. `column_sums` is NULL unless they are due.
QK_INLINE void add_to_totals(form f, const qk_tile *t, const qk_record *x, sums sum, ptrdiff_t panel, int s,
                             totals before, totals after, const char *column_sums) {
#define SCALED_SUM (sums_floats(f) ? sum[r][v].real : v_to_float(sum[r][v].integer) * x[r].segment[s].scale)
  const qk_weights *w = t->weights;
  const ptrdiff_t group = t->chunk->segments[s].group;
  vf32 factor[MOST_VECTORS];
  if (f.kind == BYTES && column_sums) {
    UPDATE(before, after, total + sum[r][v].integer - v_load(column_sums + v * VBYTES) * x[r].segment[0].zero_point);
  } else if (f.kind != BF16 && t->exact) {
    UPDATE(before, after, total + (sums_floats(f) ? v_round(sum[r][v].real) : sum[r][v].integer));
  } else if (f.kind == FLOATS && f.source == QK_FROM_EXPANDED && t->dequantized) {
    UPDATE(before, after, (vf32)total + sum[r][v].real);
  } else {
    read_floats(f, &w->scale, w->half_scales, panel, group, factor);
    UPDATE(before, after, v_fma(SCALED_SUM, factor[v], (vf32)total));
    if (!w->offset.data) return;
    read_floats(f, &w->offset, false, panel, group, factor);
    UPDATE(after, after, v_fma(factor[v], v_float(x[r].segment[s].sum), (vf32)total));
  }
#undef SCALED_SUM
}

QK_INLINE const char *chunk_codes(form f, const qk_tile *t, ptrdiff_t panel) {
  return read_part(&t->weights->codes, panel, 0).line + t->chunk->start / QK_OCTET * octet_bytes(f);
}

// In bytes. Few streams must each reach further to keep the memory busy.
QK_INLINE ptrdiff_t prefetch_ahead(form f) { return f.vectors <= 4 * PANEL_VECTORS ? 3072 : 1536; }

// How far a tile has come along K.
typedef struct {
  const char *octet;
  const int32_t *x;
  const char *next_rows;  // the next tile's activations
  const char *turn;       // from here on, prefetching moves to the start of the next panels
} position;

QK_INLINE void prefetch_octet(form f, const char *octet, ptrdiff_t panel_stride, bool second_level) {
  const int bytes = (int)octet_bytes(f);
  EACH_VECTOR {
    if (v % PANEL_VECTORS) continue;
    QK_UNROLL for (int line = 0; line < bytes; line += QK_LINE) {
      second_level ? __builtin_prefetch(VECTOR_AT(v) + line, 0, 2) : __builtin_prefetch(VECTOR_AT(v) + line);
    }
  }
}

// The first tile of rows brings the codes near. Those after it fetch the next tile's activations instead.
QK_INLINE void prefetch(form f, position *at, ptrdiff_t panel_stride, bool from_memory) {
  if (f.rows == BEST_ROWS && (f.source == QK_FROM_EXPANDED || __builtin_expect(!at->turn, 1))) {
    EACH_LANE if (lane % 2) __builtin_prefetch(at->next_rows += 8 * BEST_ROWS, 0, 2);
    return;
  }
  if (f.source == QK_FROM_EXPANDED) return;
  const char *ahead =
      at->octet + prefetch_ahead(f) + (at->octet < at->turn ? 0 : (f.vectors / PANEL_VECTORS - 1) * panel_stride);
  // The second-level cache can wait for more lines at once than the first, but the extra step costs cached codes 10%.
  if (from_memory) prefetch_octet(f, ahead, panel_stride, true), ahead = at->octet + 512;
  prefetch_octet(f, ahead, panel_stride, false);
}

QK_INLINE void sum_segment(form f, const qk_tile *t, const qk_record *records, sums sum, ptrdiff_t panel, int s,
                           position *at, ptrdiff_t panel_stride) {
#if defined(BYTES_SUM_IN_WORDS) || defined(BYTES_IN_TWO_ROWS)
  const bool corrects_first = false;
#else
  const bool corrects_first = f.kind == BYTES;
#endif
  const qk_segment segment = t->chunk->segments[s];
  unpacker u[MOST_VECTORS];
  if (f.source != QK_FROM_EXPANDED && f.kind != BYTES) prepare_unpackers(f, t->weights, panel, segment.group, u);
  EACH_ROW EACH_VECTOR sum[r][v] = (partial_sum){0};
  if (corrects_first) add_corrections(f, t, records, sum, panel, s);
  const int32_t *end = at->x + segment.octets * 2 * PARTS(f.kind);
  do {
    prefetch(f, at, panel_stride, t->weights->in_memory);
    sum_octet(f, sum, at->octet, panel_stride, at->x, u);
    at->octet += octet_bytes(f);
    at->x += 2 * PARTS(f.kind);
  } while (at->x < end);
  EACH_ROW EACH_VECTOR pin(f, &sum[r][v]);
#ifdef BYTES_SUM_IN_WORDS
  if (f.kind == BYTES) EACH_ROW EACH_VECTOR sum[r][v].integer = widen_sum(sum[r][v].integer);
#endif
#ifdef BYTES_IN_TWO_ROWS
  EACH_VECTOR QK_UNROLL for (int r = 0; r < first_single_row(f); r += 2)
      split_two_rows(&sum[r][v].integer, &sum[r + 1][v].integer);
#endif
  if (f.kind == BYTES && !corrects_first) add_corrections(f, t, records, sum, panel, s);
}

QK_INLINE void run_rows(form f, const qk_tile *restrict t, const qk_record *records, totals own) {
  static const vi32 zeros[MOST_VECTORS];
  vi32 buffer[QK_TILE_ROWS * MOST_VECTORS];
  const totals held = {(char *)buffer, f.vectors * VBYTES};
  const bool expanded = f.source == QK_FROM_EXPANDED;
  const ptrdiff_t panel_stride = expanded ? (ptrdiff_t)sizeof(qk_expanded_panel) : t->weights->codes.panel_stride;
  for (ptrdiff_t done = 0; done < t->panels; done += f.vectors / PANEL_VECTORS, own.data += f.vectors * VBYTES) {
    const ptrdiff_t panel = t->panel + done;
    position at = {expanded ? t->expanded[done].lines[0] : chunk_codes(f, t, panel), records->lanes,
                   (const char *)(records + f.rows)};
    if (f.rows != BEST_ROWS || records == t->x)
      at.turn = read_part(&t->weights->codes, panel + 1, 0).line - prefetch_ahead(f);
    for (int r = 0; f.rows > 1 && r < f.rows; r++)
      QK_UNROLL for (int line = 0; line <= f.vectors * VBYTES; line += QK_LINE)
          __builtin_prefetch(own.data + r * own.stride + line - !!line, 1, 2);
    totals before = t->starts ? (totals){(char *)zeros, 0} : own;
    if (holds_totals(f)) UPDATE(before, held, total);
    for (int s = 0; s < t->chunk->count; s++) {
      sums sum;
      sum_segment(f, t, records, sum, panel, s, &at, panel_stride);
      const bool last = s == t->chunk->count - 1;
      const totals after = last && !holds_totals(f) ? own : held;
      add_to_totals(f, t, records, sum, panel, s, holds_totals(f) ? held : before, after,
                    last && t->column_sums ? t->column_sums + done * QK_LINE : NULL);
      before = after;
    }
    if (holds_totals(f)) UPDATE(held, own, total);
  }
}

// Fetches a share of the codes that will be expanded next. All at once, most of the requests would be dropped.
QK_INLINE void prefetch_next_chunk(form f, const qk_tile *t, ptrdiff_t share) {
  const qk_weights *w = t->weights;
  const ptrdiff_t end = t->chunk->start + t->chunk->length, per_k = QK_PANEL * w->bits / 8;
  const char *next =
      read_part(&w->codes, t->panel + (end < w->k ? 0 : t->panels), 0).line + (end < w->k ? end * per_k : 0);
  const ptrdiff_t bytes = QK_CHUNK_LANES * 4 / PARTS(f.kind) * per_k;
  for (ptrdiff_t panel = 0; panel < t->panels; panel++, next += w->codes.panel_stride)
    for (ptrdiff_t line = share * QK_LINE; line < bytes; line += t->row_tiles * QK_LINE)
      __builtin_prefetch(next + line, 0, 2);
}

QK_INLINE void run_row_tiles(form f, const qk_tile *t) {
  for (ptrdiff_t row = 0; row < t->row_tiles * f.rows; row += f.rows) {
    if (f.source == QK_FROM_EXPANDED && f.rows == BEST_ROWS) prefetch_next_chunk(f, t, row / f.rows);
    run_rows(f, t, t->x + row, (totals){t->totals + row * t->totals_stride, t->totals_stride});
  }
}

QK_INLINE void run_tile(form f, const qk_tile *t) {
  form special = f;
  special.one_zero = looks_up(f) && f.rows <= 2;
  special.short_segments = f.source == QK_FROM_EXPANDED && f.rows == BEST_ROWS;
  if (special.one_zero && !t->weights->zero_point.data) return run_row_tiles(special, t);
  if (special.short_segments && holds_totals(special) && t->chunk->count > 2) return run_row_tiles(special, t);
  run_row_tiles(f, t);
}

QK_INLINE void expand_from(form f, const qk_tile *t) {
  // Among so many stores, too few loads would be under way.
  for (ptrdiff_t done = 0; done < t->panels; done++)
    qk_prefetch_all(chunk_codes(f, t, t->panel + done), t->chunk->length / QK_OCTET * octet_bytes(f));
  for (ptrdiff_t done = 0; done < t->panels; done++) {
    const char *octet = chunk_codes(f, t, t->panel + done);
    char *line = t->expanded[done].lines[0];
    for (int s = 0; s < t->chunk->count; s++) {
      const qk_segment segment = t->chunk->segments[s];
      unpacker u[PANEL_VECTORS];
      prepare_unpackers(f, t->weights, t->panel + done, segment.group, u);
      for (int i = 0; i < segment.octets; i++, octet += octet_bytes(f), line += 2 * PARTS(f.kind) * QK_LINE)
        EACH_VECTOR {
          vi32 w[QK_OCTET];  // all loads come first, lest they wait for a store that looks as if it overlapped
          unpacker fresh = u[v];
          EACH_LANE w[lane] =
              load_weights(f, octet + v * VBYTES, lane / PARTS(f.kind), lane % PARTS(f.kind), &fresh, 0);
          EACH_LANE v_store(line + lane * QK_LINE + v * VBYTES, w[lane]);
        }
    }
  }
}

QK_INLINE void expand(kind kind, const qk_tile *t) {
  if (LOOKS_UP_NIBBLES && kind == FLOATS && t->weights->bits == 4 && !t->weights->near_zeros)
    return expand_from((form){kind, QK_FROM_NIBBLES, 1, PANEL_VECTORS, true}, t);
  if (t->weights->bits == 4) return expand_from((form){kind, QK_FROM_NIBBLES, 1, PANEL_VECTORS}, t);
  expand_from((form){kind, QK_FROM_BYTES, 1, PANEL_VECTORS}, t);
}

// Groups that end inside an octet: each k gets its own parameters. Exact sums only lose the zero point.
QK_INLINE void dequantize_from(form f, const qk_tile *t) {
  const qk_weights *w = t->weights;
  for (ptrdiff_t panel = t->panel; panel < t->panel + t->panels; panel++) {
    const char *octet = chunk_codes(f, t, panel);
    char *line = t->expanded[panel - t->panel].lines[0];
    ptrdiff_t group = t->chunk->start / w->group_size, next = t->chunk->start;
    unpacker u[PANEL_VECTORS] = {0};
    vf32 scale[PANEL_VECTORS], offset[PANEL_VECTORS];
    EACH_VECTOR scale[v] = v_float(1), offset[v] = v_float(0);
    for (ptrdiff_t k = t->chunk->start; k < t->chunk->start + t->chunk->length; octet += octet_bytes(f))
      QK_UNROLL for (int lane = 0; lane < QK_OCTET; lane++, k++, line += QK_LINE) {
        if (k == next && k < w->k) {
          prepare_unpackers(f, w, panel, group, u);
          if (!t->exact) read_floats(f, &w->scale, w->half_scales, panel, group, scale);
          if (w->offset.data) read_floats(f, &w->offset, false, panel, group, offset);
          next = ++group * w->group_size;
        }
        EACH_VECTOR v_store(
            line + v * VBYTES,
            (vi32)v_fma((vf32)load_weights(f, octet + v * VBYTES, lane / 4, lane % 4, u, v), scale[v], offset[v]));
      }
  }
}

__attribute__((unused)) static void dequantize(const qk_tile *t) {
  if (t->weights->bits == 4) return dequantize_from((form){FLOATS, QK_FROM_NIBBLES, 1, PANEL_VECTORS, true}, t);
  dequantize_from((form){FLOATS, QK_FROM_BYTES, 1, PANEL_VECTORS}, t);
}

#include "shapes.inc"
