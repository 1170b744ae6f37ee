// The products of one octet, for all the rows and columns of a tile.

// An engine uses one member.
typedef struct {
  vi32 integer;
  vf32 real;
} partial_sum, sums[QK_TILE_ROWS][MOST_VECTORS];

// Where a tile's codes are. Its first sheet's are at `unit`.
typedef struct {
  const char *unit;
  ptrdiff_t sheet_offsets[QK_TILE_SHEETS];
} code_cursor;

QK_INLINE const char *vector_at(form f, const code_cursor *at, int v) {
  const ptrdiff_t sheet_offset = v < SHEET_VECTORS ? 0 : at->sheet_offsets[v / SHEET_VECTORS];
  return at->unit + sheet_offset + v % SHEET_VECTORS * vector_step(f);
}

QK_INLINE const int32_t *lanes_of_row(const int32_t *x, int row) {
  return (const int32_t *)((const char *)x + row * sizeof(qk_record));
}

QK_INLINE bool is_tall(form f) { return f.rows > 4; }

QK_INLINE bool sums_in_words(form f) {
#ifdef BYTES_SUM_IN_WORDS
  return f.kind == BYTES && f.source <= QK_FROM_4_BITS;
#endif
  return false;
}

// One row has too few sums to keep the multipliers busy. Integers add up in any order, so they can have several.
QK_INLINE int copies_of_sums(form f) {
  if (f.rows > 1 || sums_floats(f) || sums_in_words(f)) return 1;
  return QK_MIN(2 * PARTS(f.kind), MOST_VECTORS / f.vectors);
}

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
#ifdef BYTES_SUM_IN_WORDS
  if (sums_in_words(f)) sum->integer = dot_bytes_in_words(sum->integer, w, x);
#endif
#ifdef HAS_BYTES
  if (f.kind == BYTES && !sums_in_words(f)) sum->integer = dot_bytes(sum->integer, w, x);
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
  // AVX2 has no register to spare. If a multiply-add overwrote a factor, the sum would move, and then be spilled.
  if (f.kind == FLOATS && VBYTES == 32 && is_tall(f)) __asm__ volatile("" : : "v"(w), "v"(v_float(*factor)));
#endif
}

// Rows from here on take one instruction each; those before go in pairs.
QK_INLINE int first_single_row(form f) {
#ifdef BYTES_IN_TWO_ROWS
  if (f.kind == BYTES) return f.rows & ~1;
#endif
  return 0;
}

// With many vectors, it saves registers to finish with one before loading the next.
QK_INLINE void multiply_one_row(form f, sums sum, const code_cursor *at, int octet, const int32_t *x, unpacker *u) {
  QK_UNROLL for (int half = 0; half < 2; half++) {
    const int32_t *lanes = x + half * PARTS(f.kind);
    float factor[QK_QUAD];
    QK_UNROLL for (int part = 0; part < parts_of(f); part++) factor[part] = ((const float *)lanes)[part];
    EACH_VECTOR {
      QK_UNROLL for (int part = 0; part < parts_of(f); part++) {
        const vi32 w = load_weights(f, vector_at(f, at, v), 2 * octet + half, part, u, v);
        const int copy = (half * PARTS(f.kind) + part) % copies_of_sums(f);
        multiply_add(f, &sum[copy][v], w, lanes + part, &factor[part]);
      }
    }
  }
}

// A broadcast into a register competes with unpacking, but one within AVX-512's multiply-add is only a load. Every
// other row takes that way, which keeps the loads fewer than the products.
QK_INLINE bool rereads_factors(form f) { return VBYTES == 64 && f.kind == FLOATS && f.source != QK_FROM_EXPANDED; }

QK_INLINE void multiply_single_rows(form f, sums sum, code_cursor at, int octet, const int32_t *x, unpacker *u) {
  const int32_t *same_x[MOST_VECTORS];
  EACH_VECTOR {
    same_x[v] = x;
    if (v && rereads_factors(f)) OPAQUE(same_x[v]);
  }
  EACH_LANE {
    // Reading the codes again is cheaper than spilling sums to hold them.
    if (f.rows * f.vectors + 3 * f.vectors > REGISTERS - 4) OPAQUE(at.unit);
    vi32 w[MOST_VECTORS];
    EACH_VECTOR w[v] =
        load_weights(f, vector_at(f, &at, v), 2 * octet + lane / PARTS(f.kind), lane % PARTS(f.kind), u, v);
    EACH_VECTOR PIN(w[v]);
    EACH_ROW {
      if (r < first_single_row(f)) continue;
      float factor = ((const float *)lanes_of_row(x, r))[lane];
      EACH_VECTOR {
        if (v && r % 2 && rereads_factors(f)) factor = ((const float *)lanes_of_row(same_x[v], r))[lane];
        multiply_add(f, &sum[r][v], w[v], lanes_of_row(x, r) + lane, &factor);
      }
    }
  }
}

// `octet` counts within the unit.
QK_INLINE void multiply_octet(form f, sums sum, const code_cursor *at, int octet, const int32_t *x, unpacker *u) {
  if (f.rows == 1) return multiply_one_row(f, sum, at, octet, x, u);
#ifdef BYTES_IN_TWO_ROWS
  EACH_VECTOR {
    const vi32 first = load_quad(f, vector_at(f, at, v), 2 * octet, u);
    const vi32 second = load_quad(f, vector_at(f, at, v), 2 * octet + 1, u);
    QK_UNROLL for (int r = 0; r < first_single_row(f); r += 2) {
      dot_two_rows(&sum[r][v].integer, &sum[r + 1][v].integer, first, second, lanes_of_row(x, r),
                   lanes_of_row(x, r + 1));
    }
  }
#endif
  if (first_single_row(f) < f.rows) multiply_single_rows(f, sum, *at, octet, x, u);
}

// Whether a sum's lanes are the columns' int32 sums all along, so that it can start from a correction.
QK_INLINE bool has_plain_sums(form f) { return !sums_in_words(f) && first_single_row(f) == 0; }

// Makes them so at the end of a segment.
QK_INLINE void finish_sums(form f, sums sum) {
  EACH_ROW EACH_VECTOR pin(f, &sum[r][v]);
  QK_UNROLL for (int copy = 1; copy < copies_of_sums(f); copy++) EACH_VECTOR sum[0][v].integer += sum[copy][v].integer;
#ifdef BYTES_SUM_IN_WORDS
  if (sums_in_words(f)) EACH_ROW EACH_VECTOR sum[r][v].integer = widen_sum(sum[r][v].integer);
#endif
#ifdef BYTES_IN_TWO_ROWS
  QK_UNROLL for (int r = 0; r < first_single_row(f); r += 2) {
    EACH_VECTOR split_two_rows(&sum[r][v].integer, &sum[r + 1][v].integer);
  }
#endif
}
