// From a segment's sums to the totals.

// A tile's totals. Until it has first written them, it may read zeros in their place.
typedef struct {
  char *data;
  ptrdiff_t stride;
  const char *source;
  ptrdiff_t source_stride;
} totals;

QK_INLINE totals find_totals(const qk_tile *tile, ptrdiff_t row, int first_vector) {
  static const vi32 zeros[MOST_VECTORS];
  char *data = tile->totals + row * tile->totals_stride + first_vector * VBYTES;
  if (tile->starts && tile->row_starts)
    return (totals){data, tile->totals_stride, tile->row_starts + row * QK_START_BYTES, QK_START_BYTES};
  if (tile->starts) return (totals){data, tile->totals_stride, (const char *)zeros, 0};
  return (totals){data, tile->totals_stride, data, tile->totals_stride};
}

// Replaces each `total` by an expression of it, its row `r` and its vector `v`.
#define UPDATE(place, expression) \
  do { \
    const char *read = (place)->source; \
    char *written = (place)->data; \
    EACH_ROW { \
      OPAQUE(read); \
      OPAQUE(written); \
      EACH_VECTOR { \
        const vi32 total = v_load(read + v * VBYTES); \
        v_store(written + v * VBYTES, (vi32)(expression)); \
      } \
      read += (place)->source_stride; \
      written += (place)->stride; \
    } \
    (place)->source = (place)->data; \
    (place)->source_stride = (place)->stride; \
  } while (0)

// Vector `v` of a group's parameters, given the first.
QK_INLINE vi32 parameter_at(const void *first, int v) {
  return v_load((const char *)first + v / SHEET_VECTORS * sizeof(qk_parameters) + v % SHEET_VECTORS * VBYTES);
}

// A segment, and its parameters from the tile's first column on.
typedef struct {
  int index;
  const qk_segment *cut;
  const float *scales;
  const int32_t *zero_points;
  const float *offsets;
} segment;

QK_INLINE segment find_segment(const qk_chunk *chunk, const qk_parameters *parameters, int index, int column) {
  const qk_segment *cut = &chunk->segments[index];
  return (segment){
      .index = index,
      .cut = cut,
      .scales = &parameters->scale[cut->group][column],
      .zero_points = &parameters->zero_point[cut->group][column],
      .offsets = &parameters->offset[cut->group][column],
  };
}

// Makes up for the weights' zero points with the activations' sum.
QK_INLINE void add_corrections(form f, const qk_tile_constants *constants, const qk_record *x, segment s, sums sum) {
  if (constants->has_zero_points) {
    EACH_ROW EACH_VECTOR sum[r][v].integer += parameter_at(s.zero_points, v) * x[r].correction[s.index];
  } else {
    EACH_ROW EACH_VECTOR sum[r][v].integer += x[r].correction[s.index];
  }
}

QK_INLINE void add_exact_sums(form f, const qk_record *x, sums sum, const int32_t *column_sums, totals *place) {
  if (column_sums) {
    UPDATE(place, total + sum[r][v].integer - v_load(column_sums + v * LANES) * x[r].zero_point);
  } else {
    UPDATE(place, total + sum[r][v].integer);
  }
}

QK_INLINE void add_float_sums(form f, const qk_tile_constants *constants, const qk_record *x, segment s, sums sum,
                              totals *place) {
  if (f.source == QK_FROM_EXPANDED && constants->dequantized) {
    UPDATE(place, (vf32)total + sum[r][v].real);
    return;
  }
  vf32 scale[MOST_VECTORS];
  EACH_VECTOR scale[v] = (vf32)parameter_at(s.scales, v);
  UPDATE(place, v_fma(sum[r][v].real, scale[v], (vf32)total));
  if (constants->has_offsets)
    UPDATE(place, v_fma((vf32)parameter_at(s.offsets, v), v_float(x[r].sum[s.index]), (vf32)total));
}

// The weighted sums of a run, before the scale of the activations.
typedef vf32 run_sums[QK_TILE_ROWS][MOST_VECTORS];

QK_INLINE void add_offsets(form f, const qk_record *x, segment s, run_sums run) {
  EACH_ROW EACH_VECTOR run[r][v] = v_fma((vf32)parameter_at(s.offsets, v), v_float(x[r].sum[s.index]), run[r][v]);
}

QK_INLINE void weigh_sums(form f, bool has_offsets, const qk_record *x, segment s, sums sum, run_sums run) {
  EACH_ROW EACH_VECTOR run[r][v] = v_to_float(sum[r][v].integer) * (vf32)parameter_at(s.scales, v);
  if (has_offsets) add_offsets(f, x, s, run);
}

// This takes the segment as a run of its own.
QK_INLINE void add_integer_sums(form f, const qk_tile_constants *constants, const qk_record *x, segment s, sums sum,
                                totals *place) {
  run_sums run;
  weigh_sums(f, constants->has_offsets, x, s, sum, run);
  UPDATE(place, v_fma(run[r][v], v_float(x[r].scale[s.index]), (vf32)total));
}

// Short segments of bytes would spend much of their time on the totals in memory. So they add to sums that are `held`
// in registers: those of a run or, if each run is one segment, the totals themselves.
QK_INLINE void start_held_sums(form f, const qk_chunk *chunk, const totals *place, run_sums held) {
  if (chunk->has_long_runs) {
    EACH_ROW EACH_VECTOR held[r][v] = v_float(0);
  } else {
    EACH_ROW EACH_VECTOR held[r][v] = (vf32)v_load(place->source + r * place->source_stride + v * VBYTES);
  }
}

QK_INLINE void add_to_held_run(form f, bool has_offsets, const qk_record *x, segment s, sums sum, run_sums held,
                               totals *place) {
  EACH_ROW EACH_VECTOR held[r][v] = v_fma(v_to_float(sum[r][v].integer), (vf32)parameter_at(s.scales, v), held[r][v]);
  if (has_offsets) add_offsets(f, x, s, held);
  if (!s.cut->ends_run) return;
  UPDATE(place, v_fma(held[r][v], v_float(x[r].scale[s.index]), (vf32)total));
  EACH_ROW EACH_VECTOR held[r][v] = v_float(0);
}

QK_INLINE void add_to_held_totals(form f, bool has_offsets, const qk_record *x, segment s, sums sum, run_sums held) {
  run_sums run;
  weigh_sums(f, has_offsets, x, s, sum, run);
  EACH_ROW EACH_VECTOR held[r][v] = v_fma(run[r][v], v_float(x[r].scale[s.index]), held[r][v]);
}
