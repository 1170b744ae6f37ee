// Cuts rows into the blocks and single vectors of a fused loop. Doing that here, once, keeps each loop small.

enum {
  FUSED_VECTORS = 4,    // in a block
  ALIGNED_BLOCKS = 8,   // a row of fewer is not worth aligning; with bytes on both sides, it takes four times as many
  MOST_FACTORS = 4096,  // scales whose factors are computed once for all rows
  SHARING_ROWS = 4,     // that make this worthwhile
};

static ptrdiff_t fused_lanes(const qk_program *program) { return VBYTES >> program->lane_bytes / 2; }

// `head` elements come before the blocks. The row has at least a vector.
static void cut_row(qk_fused_rows *cuts, ptrdiff_t head, ptrdiff_t cols, ptrdiff_t lanes) {
  const ptrdiff_t tail = (cols - head) & (FUSED_VECTORS * lanes - 1);
  cuts->first_block = head;
  cuts->blocks_end = cols - tail;
  cuts->vector_count = 0;
  for (ptrdiff_t col = 0; col < head; col += lanes) cuts->vectors[cuts->vector_count++] = col;
  for (ptrdiff_t col = cuts->blocks_end; col < cols; col += lanes)
    cuts->vectors[cuts->vector_count++] = QK_MIN(col, cols - lanes);
}

// In long rows, blocks start on a vector boundary of the result or of the load, whichever is wider.
static void run_aligned_rows(const qk_program *program, qk_stream *streams, qk_fused_rows *cuts, ptrdiff_t cols) {
  const qk_fused *fused = &program->fused;
  const bool load_is_wider = fused->load_size > fused->store_size;
  const qk_stream *anchor = &streams[load_is_wider ? fused->slots[0] : 0];
  const int size_shift = QK_MAX(fused->load_size, fused->store_size) / 2;
  const bool rows_line_up = anchor->row_stride % VBYTES == 0;
  ptrdiff_t calls = 1;
  if (!rows_line_up) {
    calls = cuts->rows;
    cuts->rows = 1;
  }
  for (; calls > 0; calls--) {
    const ptrdiff_t head = (-(uintptr_t)anchor->data % VBYTES) >> size_shift;
    cut_row(cuts, head, cols, fused_lanes(program));
    fused->loop(program, streams, cuts);
    if (calls > 1) qk_next_row(streams, program->streams);
  }
}

static void run_whole_vectors(const qk_program *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols,
                              const float *factors) {
  const qk_fused *fused = &program->fused;
  const ptrdiff_t lanes = fused_lanes(program);
  qk_fused_rows cuts;
  cuts.rows = rows;
  cuts.streams_blocks = qk_streams_all_rows(&streams[0]);
  cuts.short_bytes = 0;
  cuts.factors = factors;
  const bool only_bytes = fused->load_size == 1 && fused->store_size == 1;
  const bool is_long = cols >= (only_bytes ? 4 : 1) * ALIGNED_BLOCKS * FUSED_VECTORS * lanes;
  if (is_long && !streams[0].in_place && !cuts.streams_blocks) return run_aligned_rows(program, streams, &cuts, cols);
  cut_row(&cuts, 0, cols, lanes);
  fused->loop(program, streams, &cuts);
}

// Scales that serve several rows are divided by just once. This is out of line for the sake of its buffer.
__attribute__((noinline)) static void run_sharing_factors(const qk_program *program, qk_stream *streams, ptrdiff_t rows,
                                                          ptrdiff_t cols) {
  _Alignas(QK_LINE) float factors[MOST_FACTORS];
  const float *scales = (const float *)streams[program->fused.scale].data;
  for (ptrdiff_t next = 0; next < cols; next += LANES) {
    const ptrdiff_t col = QK_MIN(next, cols - LANES);
    v_store(factors + col, (vi32)prepare_quantizer((vf32)v_load(scales + col), v_int(0)).factor);
  }
  run_whole_vectors(program, streams, rows, cols, factors);
}

static bool can_share_factors(const qk_program *program, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  if (program->fused.scale == QK_NO_SLOT || rows < SHARING_ROWS || cols > MOST_FACTORS) return false;
  const qk_stream *scales = &streams[program->fused.scale];
  return !scales->splat && !scales->row_stride;
}

// Takes less than a vector of each row, from `col` on, through buffers.
static void run_padded(const qk_program *program, const qk_stream *streams, ptrdiff_t rows, ptrdiff_t col,
                       ptrdiff_t count) {
  const qk_fused_rows one_vector = {.rows = 1, .vector_count = 1};
  vi32 padded[QK_MOST_FUSED_STREAMS];
  qk_stream ends[QK_MOST_FUSED_STREAMS + QK_MOST_CONSTANT_STREAMS];
  qk_add_constant_streams(program, ends);
  for (ptrdiff_t row = 0; row < rows; row++) {
    for (int i = 0; i < program->streams; i++) {
      const ptrdiff_t step = streams[i].step;
      char *start = qk_row_of(&streams[i], row) + col * step;
      if (i > 0 && step) padded[i] = v_load_short(start, count * step);
      ends[i] = (qk_stream){.data = step ? (char *)&padded[i] : start, .splat = !step};
    }
    program->fused.loop(program, ends, &one_vector);
    v_store_short(qk_row_of(&streams[0], row) + col * streams[0].step, padded[0], count * streams[0].step);
  }
}

static void run_fused(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols) {
  const qk_program *program = context.program;
  const ptrdiff_t lanes = fused_lanes(program);
  qk_add_constant_streams(program, streams);
  if (cols < lanes) {
    const bool loop_can_mask = MASKS_LOADS && program->lane_bytes < 4;
    if (!loop_can_mask) return run_padded(program, streams, rows, 0, cols);
    return program->fused.loop(program, streams,
                               &(qk_fused_rows){.rows = rows, .short_bytes = cols * program->lane_bytes});
  }
  // A row's last vector overlaps the one before, which in place it must not.
  const ptrdiff_t ragged = streams[0].in_place ? cols & (lanes - 1) : 0;
  cols -= ragged;
  if (ragged) run_padded(program, streams, rows, cols, ragged);
  if (can_share_factors(program, streams, rows, cols)) return run_sharing_factors(program, streams, rows, cols);
  run_whole_vectors(program, streams, rows, cols, NULL);
}
