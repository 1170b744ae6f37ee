// From a tile's sums to its totals, or to the codes of the result.

// What a block does with its sums, by the lanes in which it has them.
typedef struct {
  vi32 starts[QK_WINDOW_VECTORS];
  vf32 factors[QK_WINDOW_VECTORS];
  bool divides, shifts, limits;
  vf32 scale, reciprocal;
  vi32 zero_point, lowest, highest, flipped_bits;
} ending;

// Depthwise, each few vectors have their columns in turns of 16 bytes.
QK_INLINE int interleaved_vectors(form f) { return f.method == QK_DEPTHWISE ? f.kind : 1; }

QK_INLINE vi32 load_by_lane(form f, const void *by_column, int v) {
  const int count = interleaved_vectors(f);
  const char *first = (const char *)by_column + v / count * count * VBYTES;
  return count == 1 ? v_load(first) : v_load_apart(first + v % count * 16, count * 16);
}

QK_INLINE void prepare_ending(form f, const qk_window_tile *tile, ending *end) {
  EACH_VECTOR end->starts[v] = f.kind == FLOATS ? v_int(0) : load_by_lane(f, tile->starts, v);
  if (tile->factors) EACH_VECTOR end->factors[v] = (vf32)load_by_lane(f, tile->factors, v);
  const qk_byte_store *codes = tile->codes;
  if (f.kind == FLOATS || !codes) return;
  end->divides = codes->scale != 1;
  end->shifts = codes->zero_point;
  end->limits = codes->lowest || codes->highest < UINT8_MAX || codes->flipped_bits;
  end->scale = v_float(codes->scale);
  end->reciprocal = v_float(1 / codes->scale);
  end->zero_point = v_int(codes->zero_point);
  end->lowest = v_splat(&codes->lowest, 1);
  end->highest = v_splat(&codes->highest, 1);
  end->flipped_bits = v_splat(&codes->flipped_bits, 1);
}

// One correction by the exact remainder makes a product with the rounded reciprocal the rounded quotient.
QK_INLINE vf32 divide(vf32 value, const ending *end) {
#ifdef FUSES_MULTIPLY_ADD
  const vf32 estimate = value * end->reciprocal;
  return v_fma(v_fma(-estimate, end->scale, value), end->reciprocal, estimate);
#else
  return value / end->scale;
#endif
}

// Each lane of packed codes holds 16 bytes' worth of sums. This says which of them belongs in each place.
QK_INLINE vi32 order_of_columns(form f) {
  const int count = interleaved_vectors(f);
  const int pieces = VBYTES / 16;
  vi32 order;
  QK_UNROLL for (int i = 0; i < LANES; i++) order[i] =
      (i / (count * pieces) * count + i % count) * pieces + i / count % pieces;
  return order;
}

// Each stage takes all the sums in turn. One sum at a time would fill the CPU's queues with steps that wait on each
// other.
QK_INLINE void store_codes(form f, const qk_window_tile *tile, const ending *end, sums sum, char *to) {
  EACH_SUM(real, v_to_float(sum[r][v].integer));
  EACH_SUM(real, sum[r][v].real * end->factors[v]);
  if (end->divides) EACH_SUM(real, divide(sum[r][v].real, end));
  EACH_SUM(integer, v_round(sum[r][v].real));
  if (end->shifts) EACH_SUM(integer, sum[r][v].integer + end->zero_point);
  vi32 packed[QK_WINDOW_ROWS];
  EACH_ROW {
    vi32 codes[QK_WINDOW_VECTORS];
    QK_UNROLL for (int v = 0; v < QK_WINDOW_VECTORS; v++) codes[v] = sum[r][v % f.vectors].integer;
    packed[r] = v_pack_u8(codes);
    if (interleaved_vectors(f) > 1 && VBYTES > 16) packed[r] = v_permute(packed[r], order_of_columns(f));
  }
  if (end->limits) EACH_ROW packed[r] = v_min_U8(v_max_U8(packed[r], end->lowest), end->highest) ^ end->flipped_bits;
  const ptrdiff_t stride = tile->totals_stride;
  const ptrdiff_t columns = tile->columns;
  if (columns == f.vectors * LANES && (!MASKS_LOADS || f.vectors == QK_WINDOW_VECTORS)) {
    EACH_ROW memcpy(to + r * stride, &packed[r], f.vectors * LANES);
  } else if (MASKS_LOADS) {
    EACH_ROW v_store_short(to + r * stride, packed[r], columns);
  } else {
    vi32 rows[QK_WINDOW_ROWS];  // a loop, because this way is long and rare
    EACH_ROW rows[r] = packed[r];
    for (int r = 0; r < f.rows; r++) v_copy_short(to + r * stride, &rows[r], columns);
  }
}

QK_INLINE void store_totals(form f, const qk_window_tile *tile, const ending *end, sums sum, char *to) {
  if (f.kind == FLOATS) {
    EACH_SUM(integer, (vi32)(sum[r][v].real * end->factors[v]));
  } else if (tile->factors) {
    EACH_SUM(integer, (vi32)(v_to_float(sum[r][v].integer) * end->factors[v]));
  }
  const ptrdiff_t stride = tile->totals_stride;
  const int count = interleaved_vectors(f);
  EACH_ROW {
    vi32 totals[QK_WINDOW_VECTORS];
    EACH_VECTOR totals[v] = sum[r][v].integer;
    QK_UNROLL for (int first = 0; first < f.vectors; first += count) v_interleave(16, count, totals + first);
    EACH_VECTOR v_store(to + r * stride + v * VBYTES, totals[v]);
  }
}
