// Winograd's inner product, for CPUs that can add vectors on other pipes than those that multiply. For two lanes a and
// b,
//
//     xa wa + xb wb = (xa + wb) (xb + wa) - xa xb - wa wb
//
// takes one multiplication and two additions, since the last two terms are sums per row and per column. Sums wrap, so
// the result is exact. Each octet takes its first quad this way and its second plainly, which keeps all pipes busy.
#ifdef ADDS_BEFORE_MULTIPLYING

// The products of the pairs within an octet of words: lanes 0 and 1 of each four.
static int32_t sum_of_row_pairs(const int32_t *lanes, int count) {
  const vi32 is_first = (lane_numbers() & 3) == 0;
  vi32 sum = {0};
  for (int i = 0; i < count; i += LANES) {
    const vi32 words = count - i < LANES ? v_load_short(lanes + i, (count - i) * sizeof *lanes) : v_load(lanes + i);
    sum = multiply_words(sum, words & is_first, (vi32)((vu64)words >> 32));
  }
  return v_sum(sum);
}

static void prepare_row_pairs(const qk_chunk *chunk, qk_record *record) {
  const int32_t *lanes = record->lanes;
  for (int s = 0; s < chunk->count; s++) {
    const int count = chunk->segments[s].octets * 2 * PARTS(WORDS);
    record->correction[s] = -sum_of_row_pairs(lanes, count);
    lanes += count;
  }
}

static void prepare_column_pairs(const qk_chunk *chunk, qk_expanded_sheet *sheet) {
  enum { vectors = SHEET_VECTORS };
  int line = 0;
  for (int s = 0; s < chunk->count; s++) {
    vi32 sum[SHEET_VECTORS] = {0};
    for (int octet = 0; octet < chunk->segments[s].octets; octet++, line += 2 * PARTS(WORDS)) {
      EACH(v)
        sum[v] = multiply_words(sum[v], v_load(sheet->lines[line] + v * VBYTES),
                                v_load(sheet->lines[line + 1] + v * VBYTES));
    }
    EACH(v) v_store(&sheet->pair_sums[s][v * LANES], sum[v]);
  }
}

QK_INLINE vi32 add_words(vi32 a, vi32 b) { return (vi32)((vu16)a + (vu16)b); }

QK_INLINE void multiply_octet_in_pairs(form f, sums sum, const code_cursor *at, const int32_t *x) {
  vi32 w[2][MOST_VECTORS];
  QK_UNROLL for (int part = 0; part < 2; part++) {
    EACH_VECTOR w[part][v] = v_load_once(vector_at(f, at, v) + part * QK_SHEET_LINE);
  }
  EACH_ROW {
    const vi32 a = v_int(lanes_of_row(x, r)[0]);
    const vi32 b = v_int(lanes_of_row(x, r)[1]);
    EACH_VECTOR {
      sum[r][v].integer = multiply_words(sum[r][v].integer, add_words(a, w[1][v]), add_words(b, w[0][v]));
      pin(f, &sum[r][v]);
    }
  }
  QK_UNROLL for (int lane = 2; lane < 4; lane++) {
    EACH_VECTOR w[0][v] = v_load_once(vector_at(f, at, v) + lane * QK_SHEET_LINE);
    EACH_ROW EACH_VECTOR multiply_add(f, &sum[r][v], w[0][v], lanes_of_row(x, r) + lane, NULL);
  }
}

// This is for float activations, whose words leave room for the additions. It takes two expanded sheets.
static void run_tile_in_pairs(const qk_tile *restrict tile) {
  const form f = {WORDS, QK_FROM_EXPANDED, QK_PAIRED_ROWS, 2 * SHEET_VECTORS};
  const qk_expanded_sheet *expanded = (const qk_expanded_sheet *)tile->codes;
  for (ptrdiff_t row = 0; row < tile->row_tiles * f.rows; row += f.rows) {
    const qk_record *x = tile->x + row;
    position at = start_position(f, tile, row, 0);
    totals place = find_totals(tile, row, 0);
    prefetch_totals(f, &place);
    for (int index = 0; index < tile->chunk->count; index++) {
      const segment s = find_segment(tile->chunk, tile->parameters, index, 0);
      sums sum;
      EACH_VECTOR {
        const vi32 pair_sums = v_load(&expanded[v / SHEET_VECTORS].pair_sums[index][v % SHEET_VECTORS * LANES]);
        EACH_ROW sum[r][v].integer = x[r].correction[index] - pair_sums;
      }
      for (int octet = 0; octet < s.cut.octets; octet++) {
        __builtin_prefetch(at.next += at.next_step, 0, 2);
        __builtin_prefetch(at.next_rows += QK_LINE);
        multiply_octet_in_pairs(f, sum, &at.codes, at.x);
        at.codes.unit += unit_bytes(f);
        at.x += 2 * PARTS(WORDS);
      }
      finish_sums(f, sum);
      add_integer_sums(f, tile->constants, x, s, sum, &place);
    }
  }
}

#define TILE_IN_PAIRS {.run = run_tile_in_pairs, .sheets = 2}
#else
#define TILE_IN_PAIRS {0}
QK_INLINE void prepare_row_pairs(const qk_chunk *chunk, qk_record *record) {}
QK_INLINE void prepare_column_pairs(const qk_chunk *chunk, qk_expanded_sheet *sheet) {}
#endif
