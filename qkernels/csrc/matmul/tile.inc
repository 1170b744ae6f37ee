// The tile kernel, written once for every engine, source and shape. The including file has picked a vocabulary,
// and defined REGISTERS and those of these that it has (a macro HAS_<KIND> says which):
//   WORDS  split_words(quad, odd)   the even or odd bytes of each lane, widened
//          word_zero(zero_points)   the lanes' zero points, to subtract from those
//          dot_words(sum, w, x)     adds their products with the two int16 at x
//   BYTES  dot_bytes(sum, quad, x)  adds the products of four codes with the four int8 at x
//          CODE_OFFSET              what must be subtracted from 8-bit codes first
//          widen_sum(sum)           with BYTES_SUM_IN_WORDS, where only 4-bit codes fit: from pairs of int16
//          dot_two_rows, split_two_rows  with BYTES_IN_TWO_ROWS: a matrix instruction
//   BF16   bf16_zero, split_bf16, dot_bf16  as for words
// It ends with ENGINE(symbol, kind) for each engine that it exports.
#include "qkernels/engine.h"
#include "qkernels/simd/elements.h"

typedef enum { FLOATS, WORDS, BYTES, BF16 } kind;

#include "lower.inc"

enum { PANEL_VECTORS = QK_PANEL / LANES, MOST_VECTORS = 8 };

#define PARTS(kind) ((kind) == FLOATS ? 4 : (kind) == BYTES ? 1 : 2)  // lanes of activations per quad

// Constant wherever a kernel is compiled.
typedef struct {
  kind kind;
  qk_source source;
  int rows, vectors;
} form;

#define EACH_ROW QK_UNROLL for (int r = 0; r < f.rows; r++)
#define EACH_LANE QK_UNROLL for (int lane = 0, lanes = 2 * PARTS(f.kind); lane < lanes; lane++)
#define EACH_VECTOR QK_UNROLL for (int v = 0; v < f.vectors; v++)

// Where vector `v` of the panels from `panel` has its values for a group.
QK_INLINE const char *part_at(const qk_weight_part *part, ptrdiff_t panel, ptrdiff_t group, int v, int size) {
  return part->data + (panel + v / PANEL_VECTORS) * part->panel_stride + group * part->group_stride + v % PANEL_VECTORS * LANES * size;
}

QK_INLINE vi32 zero_points(const qk_weights *w, ptrdiff_t panel, ptrdiff_t group, int v) {
  return w->zero_point.data ? v_load_u8(part_at(&w->zero_point, panel, group, v, 1)) + w->zero_bias : v_int(w->zero_bias);
}

QK_INLINE vf32 scales(const qk_weights *w, ptrdiff_t panel, ptrdiff_t group, int v, bool half) {
  return half ? v_load_f16(part_at(&w->scale, panel, group, v, 2)) : (vf32)v_load(part_at(&w->scale, panel, group, v, 4));
}

QK_INLINE vi32 prepare_zero(form f, vi32 zero_point) {
#ifdef HAS_WORDS
  if (f.kind == WORDS) return word_zero(zero_point);
#endif
#ifdef HAS_BF16
  if (f.kind == BF16 && f.source == QK_FROM_NIBBLES) return bf16_zero(zero_point);
#endif
  return (vi32)(v_to_float(zero_point) + 0x1p23f);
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
QK_INLINE vi32 load_weights(form f, const char *octet, int half, int part, vi32 zero) {
  if (f.source == QK_FROM_EXPANDED) return v_load(octet + (half * PARTS(f.kind) + part) * QK_LINE);
  const vi32 quad = load_quad(f, octet, half);
#ifdef HAS_WORDS
  if (f.kind == WORDS) return (vi32)((vi16)split_words(quad, part) - (vi16)zero);
#endif
#ifdef HAS_BF16
  if (f.kind == BF16) return split_bf16(quad, part, zero, f.source == QK_FROM_NIBBLES);
#endif
  return f.kind == FLOATS ? (vi32)(v_byte_as_float(quad, part) - (vf32)zero) : quad;
}

QK_INLINE vi32 multiply_add(form f, vi32 sum, vi32 w, const int32_t *x) {
#ifdef HAS_WORDS
  if (f.kind == WORDS) return dot_words(sum, w, x);
#endif
#ifdef HAS_BYTES
  if (f.kind == BYTES) return dot_bytes(sum, w, x);
#endif
#ifdef HAS_BF16
  if (f.kind == BF16) return dot_bf16(sum, w, x);
#endif
  return (vi32)v_fma((vf32)w, v_float(*(const float *)x), (vf32)sum);
}

typedef vi32 sums[QK_TILE_ROWS][MOST_VECTORS];

// Rows from here on take one instruction each; those before go in pairs.
QK_INLINE int first_single_row(form f) {
#ifdef BYTES_IN_TWO_ROWS
  if (f.kind == BYTES) return f.rows & ~1;
#endif
  return 0;
}

#define LANES_OF(r, x) ((const int32_t *)((const char *)(x) + (r) * sizeof(qk_record)))
#define VECTOR_AT(v) (octet + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * VBYTES)

QK_INLINE void sum_octet(form f, sums sum, const char *octet, ptrdiff_t panel_stride, const int32_t *x, const vi32 *zero) {
#ifdef BYTES_IN_TWO_ROWS
  EACH_VECTOR QK_UNROLL for (int r = 0; r < first_single_row(f); r += 2)
    dot_two_rows(&sum[r][v], &sum[r + 1][v], load_quad(f, VECTOR_AT(v), 0), load_quad(f, VECTOR_AT(v), 1), LANES_OF(r, x), LANES_OF(r + 1, x));
#endif
  EACH_LANE {
    // Reading the codes again is cheaper than spilling sums to hold them.
    if (f.rows * f.vectors + 3 * f.vectors > REGISTERS - 4) __asm__("" : "+r"(octet));
    vi32 w[MOST_VECTORS];
    EACH_VECTOR w[v] = load_weights(f, VECTOR_AT(v), lane / PARTS(f.kind), lane % PARTS(f.kind), zero[v]);
    EACH_ROW if (r >= first_single_row(f)) EACH_VECTOR sum[r][v] = multiply_add(f, sum[r][v], w[v], LANES_OF(r, x) + lane);
  }
}

// The bytes engine multiplies the codes as they are, and makes up for zero points with the activations' sum.
QK_INLINE void add_corrections(form f, const qk_tile *t, sums sum, ptrdiff_t panel, int s) {
  if (!t->weights->zero_point.data) {
    EACH_ROW EACH_VECTOR sum[r][v] += t->x[r].segment[s].correction;
    return;
  }
  EACH_VECTOR {
    const vi32 zero = zero_points(t->weights, panel, t->chunk->segments[s].group, v);
    EACH_ROW sum[r][v] += zero * t->x[r].segment[s].correction;
  }
}

static const _Alignas(QK_LINE) char NO_TOTALS[MOST_VECTORS * VBYTES];

QK_INLINE void add_to_totals(form f, const qk_tile *t, sums sum, char *totals, ptrdiff_t panel, int s) {
  const qk_weights *w = t->weights;
  const ptrdiff_t group = t->chunk->segments[s].group, stride = t->totals_stride;
  const bool starts = t->starts && !s, floats = f.kind == FLOATS || f.kind == BF16;
  const char *before = starts ? NO_TOTALS : totals;
  const ptrdiff_t before_stride = starts ? 0 : stride;
#define UPDATE(expression) \
  EACH_ROW EACH_VECTOR { \
    const vi32 total = v_load(before + r * before_stride + v * VBYTES); \
    v_store(totals + r * stride + v * VBYTES, (vi32)(expression)); \
  }
  if (f.kind != BF16 && t->exact) {
    UPDATE((vu32)total + (vu32)(floats ? v_round((vf32)sum[r][v]) : sum[r][v]));
    return;
  }
  if (f.kind == FLOATS && f.source == QK_FROM_EXPANDED && t->dequantized) {
    UPDATE((vf32)total + (vf32)sum[r][v]);
    return;
  }
  vf32 scale[MOST_VECTORS];
  if (w->half_scales) {
    EACH_VECTOR scale[v] = scales(w, panel, group, v, true);
  } else {
    EACH_VECTOR scale[v] = scales(w, panel, group, v, false);
  }
  const qk_record *x = t->x;
  float step[QK_TILE_ROWS];
  EACH_ROW step[r] = floats ? 1 : x[r].segment[s].scale;
  UPDATE(v_fma(floats ? (vf32)sum[r][v] : v_to_float(sum[r][v]) * step[r], scale[v], (vf32)total));
#undef UPDATE
  if (!w->offset.data) return;
  EACH_VECTOR {
    const vf32 offset = (vf32)v_load(part_at(&w->offset, panel, group, v, 4));
    EACH_ROW {
      char *total = totals + r * stride + v * VBYTES;
      v_store(total, (vi32)v_fma(offset, v_float(x[r].segment[s].sum), (vf32)v_load(total)));
    }
  }
}

QK_INLINE const char *chunk_codes(form f, const qk_tile *t, ptrdiff_t panel) {
  return part_at(&t->weights->codes, panel, 0, 0, 1) + t->chunk->start / QK_OCTET * octet_bytes(f);
}

enum { PREFETCH_AHEAD = 512 };  // bytes

QK_INLINE void run_tile(form f, const qk_tile *restrict t) {
  const bool expanded = f.source == QK_FROM_EXPANDED;
  const ptrdiff_t panel_stride = expanded ? (ptrdiff_t)sizeof(qk_expanded_panel) : t->weights->codes.panel_stride;
  bool corrects_first = f.kind == BYTES;
#if defined(BYTES_SUM_IN_WORDS) || defined(BYTES_IN_TWO_ROWS)
  corrects_first = false;
#endif
  for (ptrdiff_t done = 0; done < t->panels; done += f.vectors / PANEL_VECTORS) {
    const ptrdiff_t panel = t->panel + done;
    const char *octet = expanded ? t->expanded[done].lines[0] : chunk_codes(f, t, panel);
    const int32_t *x = t->x->lanes;
    for (int s = 0; s < t->chunk->count; s++) {
      const qk_segment segment = t->chunk->segments[s];
      vi32 zero[MOST_VECTORS];
      sums sum;
      EACH_VECTOR zero[v] = expanded || f.kind == BYTES ? v_int(0) : prepare_zero(f, zero_points(t->weights, panel, segment.group, v));
      EACH_ROW EACH_VECTOR sum[r][v] = v_int(0);
      if (corrects_first) add_corrections(f, t, sum, panel, s);
      const int32_t *end = x + segment.octets * 2 * PARTS(f.kind);
      do {
        if (!expanded) EACH_VECTOR if (v % PANEL_VECTORS == 0) {
          __builtin_prefetch(VECTOR_AT(v) + PREFETCH_AHEAD);
          if (f.source == QK_FROM_BYTES) __builtin_prefetch(VECTOR_AT(v) + PREFETCH_AHEAD + QK_LINE);
        }
        sum_octet(f, sum, octet, panel_stride, x, zero);
        octet += octet_bytes(f);
        x += 2 * PARTS(f.kind);
      } while (x < end);
#ifdef BYTES_SUM_IN_WORDS
      if (f.kind == BYTES) EACH_ROW EACH_VECTOR sum[r][v] = widen_sum(sum[r][v]);
#endif
#ifdef BYTES_IN_TWO_ROWS
      EACH_VECTOR QK_UNROLL for (int r = 0; r < first_single_row(f); r += 2) split_two_rows(&sum[r][v], &sum[r + 1][v]);
#endif
      if (f.kind == BYTES && !corrects_first) add_corrections(f, t, sum, panel, s);
      add_to_totals(f, t, sum, t->totals + done * QK_LINE, panel, s);
    }
  }
}

QK_INLINE void expand_from(form f, const qk_tile *t) {
  for (ptrdiff_t done = 0; done < t->panels; done++) {
    const char *octet = chunk_codes(f, t, t->panel + done);
    char *line = t->expanded[done].lines[0];
    for (int s = 0; s < t->chunk->count; s++) {
      const qk_segment segment = t->chunk->segments[s];
      vi32 zero[PANEL_VECTORS];
      EACH_VECTOR zero[v] = prepare_zero(f, zero_points(t->weights, t->panel + done, segment.group, v));
      for (int i = 0; i < segment.octets; i++, octet += octet_bytes(f), line += 2 * PARTS(f.kind) * QK_LINE)
        EACH_LANE EACH_VECTOR v_store(line + lane * QK_LINE + v * VBYTES, load_weights(f, octet + v * VBYTES, lane / PARTS(f.kind), lane % PARTS(f.kind), zero[v]));
    }
  }
}

QK_INLINE void expand(kind kind, const qk_tile *t) {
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
    vi32 zero[PANEL_VECTORS] = {0};
    vf32 scale[PANEL_VECTORS] = {0}, offset[PANEL_VECTORS] = {0};
    for (ptrdiff_t k = t->chunk->start; k < t->chunk->start + t->chunk->length; octet += octet_bytes(f))
      QK_UNROLL for (int lane = 0; lane < QK_OCTET; lane++, k++, line += QK_LINE) {
        if (k == next && k < w->k) {
          EACH_VECTOR {
            zero[v] = prepare_zero(f, zero_points(w, panel, group, v));
            scale[v] = t->exact ? v_float(1) : scales(w, panel, group, v, w->half_scales);
            if (w->offset.data) offset[v] = (vf32)v_load(part_at(&w->offset, panel, group, v, 4));
          }
          next = ++group * w->group_size;
        }
        EACH_VECTOR v_store(line + v * VBYTES, (vi32)v_fma((vf32)load_weights(f, octet + v * VBYTES, lane / 4, lane % 4, zero[v]), scale[v], offset[v]));
      }
  }
}

__attribute__((unused)) static void dequantize(const qk_tile *t) {
  if (t->weights->bits == 4) return dequantize_from((form){FLOATS, QK_FROM_NIBBLES, 1, PANEL_VECTORS}, t);
  dequantize_from((form){FLOATS, QK_FROM_BYTES, 1, PANEL_VECTORS}, t);
}

#include "shapes.inc"
