// The decoder of integer codes, for one vector of columns.

enum { SHEET_VECTORS = QK_SHEET / LANES };

// The codes of one quad, a byte each. `unit` is the first line of the quad's unit.
QK_INLINE vi32 decode_quad(int bits, const char *unit, ptrdiff_t line_bytes, int quad) {
  vu32 codes = {0};
  QK_UNROLL for (int index = 0; index < QK_MOST_PIECES; index++) {
    const qk_piece piece = qk_piece_of(bits, quad, index);
    if (piece.mask) codes |= (vu32)v_load(unit + piece.line * line_bytes) >> piece.shift & piece.mask;
  }
  return (vi32)codes;
}
