// The tile kernel, for every engine, source and shape: it walks a chunk's segments, and prefetches as it goes.

// How far a tile has come along K.
typedef struct {
  code_cursor codes;
  int octet;  // within the unit
  const int32_t *x;
  ptrdiff_t ahead;   // of the codes; 0 if they are cached
  const char *next;  // the codes of the next tile
  ptrdiff_t next_step;
  const char *next_rows;
} position;

QK_INLINE void prefetch_codes(form f, const position *at, int units) {
  QK_UNROLL for (int v = 0; v < f.vectors; v += SHEET_VECTORS) {
    const int bytes = units * unit_bytes(f);
    QK_UNROLL for (int line = 0; line < bytes; line += QK_LINE)
        __builtin_prefetch(vector_at(f, &at->codes, v) + at->ahead + line);
  }
}

// A tall tile has no registers for prefetching within its innermost loop. It does so before each few lanes.
enum { LANES_PER_PREFETCH = 8 };

QK_INLINE void prefetch_for_tall_tile(form f, position *at, ptrdiff_t lanes) {
  const int octets = LANES_PER_PREFETCH / (2 * PARTS(f.kind));
  if (f.source != QK_FROM_EXPANDED && at->ahead) return prefetch_codes(f, at, octets);
  QK_UNROLL for (int i = 0; i < octets; i += 2) __builtin_prefetch(at->next + i * at->next_step, 0, 2);
  at->next += (size_t)lanes / (2 * PARTS(f.kind)) * at->next_step;
  const int row_bytes = f.rows * LANES_PER_PREFETCH * (int)sizeof *at->x;
  QK_UNROLL for (int line = 0; line < row_bytes; line += QK_LINE) __builtin_prefetch(at->next_rows + line);
  at->next_rows += f.rows * lanes * sizeof *at->x;
}

// A step is an octet, or two if a unit has several. So a unit of four takes two steps.
QK_INLINE void multiply_step(form f, sums sum, position *at, unpacker *u) {
  const int lanes = 2 * PARTS(f.kind);
  if (unit_octets(f) == 4 && at->octet) {
    multiply_octet(f, sum, &at->codes, 2, at->x, u);
    multiply_octet(f, sum, &at->codes, 3, at->x + lanes, u);
  } else {
    if (!is_tall(f) && f.source != QK_FROM_EXPANDED) prefetch_codes(f, at, 1);
    multiply_octet(f, sum, &at->codes, 0, at->x, u);
    if (unit_octets(f) > 1) multiply_octet(f, sum, &at->codes, 1, at->x + lanes, u);
  }
  at->x += unit_octets(f) > 1 ? 2 * lanes : lanes;
  if (unit_octets(f) == 4) at->octet ^= 2;
  if (!at->octet) at->codes.unit += unit_bytes(f);
}

QK_INLINE void sum_segment(form f, const qk_tile_constants *constants, const qk_record *x, segment s, sums sum,
                           position *at, unpacker *u) {
  if (subtracts_zero_points(f) && constants->has_zero_points)
    EACH_VECTOR u->zero[v] = prepare_zero(f, parameter_at(s.zero_points, v));
  QK_UNROLL for (int r = 0; r < f.rows * copies_of_sums(f); r++) EACH_VECTOR sum[r][v] = (partial_sum){0};
  if (corrects_sums(f) && has_plain_sums(f)) add_corrections(f, constants, x, s, sum);
  const int32_t *end = at->x + s.cut->octets * 2 * PARTS(f.kind);
  do {
    const int32_t *pause = is_tall(f) ? QK_MIN(end, at->x + LANES_PER_PREFETCH) : end;
    if (is_tall(f)) prefetch_for_tall_tile(f, at, pause - at->x);
    do {
      multiply_step(f, sum, at, u);
    } while (at->x < pause);
  } while (at->x < end);
  finish_sums(f, sum);
  if (corrects_sums(f) && !has_plain_sums(f)) add_corrections(f, constants, x, s, sum);
}

QK_INLINE void prefetch_totals(form f, const totals *place) {
  for (int r = 0; f.rows > 1 && r < f.rows; r++) {
    const char *row = place->data + r * place->stride;
    QK_UNROLL for (int line = 0; line < f.vectors * VBYTES; line += QK_LINE) __builtin_prefetch(row + line, 1, 2);
    __builtin_prefetch(row + f.vectors * VBYTES - 1, 1, 2);
  }
}

QK_INLINE position start_position(form f, const qk_tile *tile, ptrdiff_t row, int first_vector) {
  const int sheet = first_vector / SHEET_VECTORS;
  position at = {
      .codes.unit = tile->codes + sheet * tile->sheet_stride + first_vector % SHEET_VECTORS * vector_step(f),
      .x = tile->x[row].lanes,
      .next = tile->next + row / f.rows * tile->next_step * (tile->chunk->stretch.length / QK_OCTET),
      .next_step = tile->next_step,
      .next_rows = (const char *)&tile->x[row + f.rows],
  };
  // In place of a sheet that is missing, the last one is multiplied again.
  QK_UNROLL for (int i = 1; i * SHEET_VECTORS < f.vectors; i++) {
    at.codes.sheet_offsets[i] = QK_MIN(i, tile->sheets - 1 - sheet) * tile->sheet_stride;
  }
  return at;
}

QK_INLINE void run_columns(form f, const qk_tile *restrict tile, ptrdiff_t row, int first_vector) {
  const qk_tile_constants *constants = tile->constants;
  const qk_record *x = tile->x + row;
  const qk_parameters *parameters = tile->parameters + first_vector / SHEET_VECTORS;
  const int column = first_vector % SHEET_VECTORS * LANES;
  const bool fetches_codes = row == 0 || !is_tall(f);
  const char *turn = tile->turn + first_vector / SHEET_VECTORS * tile->sheet_stride;
  position at = start_position(f, tile, row, first_vector);
  totals place = find_totals(tile, row, first_vector);
  prefetch_totals(f, &place);
  unpacker u;
  start_unpacker(f, constants, &u);
  if (subtracts_zero_points(f)) EACH_VECTOR u.zero[v] = prepare_zero(f, v_int(constants->zero_bias));
  run_sums held;
  if (f.kind == BYTES) start_held_sums(f, tile->chunk, &place, held);

  const int count = tile->chunk->count;
  for (int index = 0; index < count; index++) {
    const segment s = find_segment(tile->chunk, parameters, index, column);
    if (fetches_codes)
      at.ahead = f.vectors > SHEET_VECTORS && at.codes.unit >= turn ? tile->ahead_after_turn : tile->ahead;
    sums sum;
    sum_segment(f, constants, x, s, sum, &at, &u);
    if (sums_floats(f)) {
      add_float_sums(f, constants, x, s, sum, &place);
    } else if (constants->exact) {
      const bool subtracts = tile->column_sums && index == count - 1;
      add_exact_sums(f, x, sum, subtracts ? tile->column_sums + first_vector * LANES : NULL, &place);
    } else if (f.kind != BYTES) {
      add_integer_sums(f, constants, x, s, sum, &place);
    } else if (tile->chunk->has_long_runs) {
      add_to_held_run(f, constants->has_offsets, x, s, sum, held, &place);
    } else {
      add_to_held_totals(f, constants->has_offsets, x, s, sum, held);
    }
  }
  if (f.kind == BYTES && !constants->exact && !tile->chunk->has_long_runs) UPDATE(&place, ((void)total, held[r][v]));
}

QK_INLINE void run_tile(form f, const qk_tile *tile) {
  for (ptrdiff_t row = 0; row < tile->row_tiles * f.rows; row += f.rows)
    for (int first_vector = 0; first_vector < tile->sheets * SHEET_VECTORS; first_vector += f.vectors)
      run_columns(f, tile, row, first_vector);
}
