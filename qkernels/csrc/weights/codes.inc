// Between plain, widened and packed codes.

// Calls `function` with the width as a constant.
#define WITH_BITS(bits, function, ...) \
  switch (bits) { \
    case 2: function(2, __VA_ARGS__); break; \
    case 3: function(3, __VA_ARGS__); break; \
    case 4: function(4, __VA_ARGS__); break; \
    case 5: function(5, __VA_ARGS__); break; \
    case 6: function(6, __VA_ARGS__); break; \
    default: function(8, __VA_ARGS__); break; \
  }

enum { PIECE_LENGTH = 256 };  // in k, of the buffers on the stack

QK_INLINE vi32 add_to_bytes(vi32 bytes, int bias) { return (vi32)((vu8)bytes + (uint8_t)bias); }

// Four rows of adjacent columns make a line.
QK_INLINE void gather_line(const char *rows, ptrdiff_t k_stride, ptrdiff_t columns, int bias, char *line) {
  QK_UNROLL for (int v = 0; v < SHEET_VECTORS; v++) {
    const ptrdiff_t count = columns - v * LANES;
    vu32 quads = {0};
    QK_UNROLL for (int k = 0; k < QK_QUAD; k++) {
      if (count > 0) quads |= (vu32)load_some_lanes(rows + k * k_stride + v * LANES, QK_U8, count) << 8 * k;
    }
    v_store(line + v * VBYTES, add_to_bytes((vi32)quads, bias));
  }
}

// Rows are often a power of two apart, and so push each other out of the cache. All sheets take their part at once.
static void gather_rows(qk_plain codes, ptrdiff_t quads, int bias, char *widened) {
  enum { AHEAD = 256 };  // bytes along a row
  for (ptrdiff_t quad = 0; quad < quads; quad++, codes.data += QK_QUAD * codes.k_stride) {
    char *line = widened + quad * QK_SHEET_LINE;
    ptrdiff_t column = 0;
    for (; column + QK_SHEET <= codes.columns; column += QK_SHEET, line += QK_WIDENED_BYTES)
      gather_line(codes.data + column, codes.k_stride, QK_SHEET, bias, line);
    if (column < codes.columns) gather_line(codes.data + column, codes.k_stride, codes.columns - column, bias, line);
    for (column = 0; column < codes.columns; column += QK_LINE) {
      QK_UNROLL for (int k = 0; k < QK_QUAD; k++)
          __builtin_prefetch(codes.data + k * codes.k_stride + column + AHEAD, 0, 2);
    }
  }
}

// Where each column is dense, its quads only need transposing: four of them for a vector of columns at a time.
static void gather_columns(qk_plain codes, ptrdiff_t quads, int bias, char *widened) {
  for (int v = 0; v < SHEET_VECTORS; v++) {
    const char *columns = codes.data + v * LANES * codes.column_stride;
    for (ptrdiff_t quad = 0; quad < quads; quad += 4) {
      vi32 square[4];
      QK_UNROLL for (int i = 0; i < 4; i++) {
        square[i] = v_load_apart(columns + i * codes.column_stride + quad * QK_QUAD, 4 * codes.column_stride);
      }
      v_transpose_squares(QK_QUAD, square);
      QK_UNROLL for (int i = 0; i < 4; i++) {
        v_store(widened + (quad + i) * QK_SHEET_LINE + v * VBYTES, add_to_bytes(square[i], bias));
      }
    }
  }
}

// Any layout. The rest of the last unit, and the columns that are missing, become `bias`.
static void gather_elements(qk_plain codes, ptrdiff_t start, ptrdiff_t length, int bias, char *widened) {
  const ptrdiff_t end = qk_round_up(length, QK_LONGEST_UNIT);
  memset(widened + start * QK_SHEET, bias, (end - start) * QK_SHEET);
  for (ptrdiff_t column = 0; column < codes.columns; column++) {
    const char *from = codes.data + column * codes.column_stride;
    char *lane = widened + column * QK_QUAD;
    for (ptrdiff_t k = start; k < length; k++)
      lane[k / QK_QUAD * QK_SHEET_LINE + k % QK_QUAD] = (char)(from[k * codes.k_stride] + bias);
  }
}

static void gather(qk_plain codes, ptrdiff_t length, int bias, char *widened) {
  const bool has_dense_rows = codes.column_stride == 1 && codes.columns > QK_QUAD;
  if (has_dense_rows) gather_rows(codes, length / QK_QUAD, bias, widened);
  for (ptrdiff_t column = 0; column < codes.columns; column += QK_SHEET, widened += QK_WIDENED_BYTES) {
    qk_plain sheet = codes;
    sheet.data += column * codes.column_stride;
    sheet.columns = QK_MIN(codes.columns - column, QK_SHEET);
    ptrdiff_t quads = has_dense_rows ? length / QK_QUAD : 0;
    if (!has_dense_rows && codes.k_stride == 1 && sheet.columns == QK_SHEET) {
      quads = length / (4 * QK_QUAD) * 4;
      gather_columns(sheet, quads, bias, widened);
    }
    if (quads * QK_QUAD < qk_round_up(length, QK_LONGEST_UNIT))
      gather_elements(sheet, quads * QK_QUAD, length, bias, widened);
  }
}

QK_INLINE void widen_units(int bits, const char *unit, int width, ptrdiff_t length, const uint8_t *codebook,
                           int prefetch_bytes, char *widened) {
  const int line_bytes = width * QK_QUAD;
  const int unit_bytes = qk_unit_lines(bits) * line_bytes;
  const vi32 table = codebook ? v_load_apart((const char *)codebook, 0) : v_int(0);
  for (ptrdiff_t k = 0; k < length; k += qk_unit_quads(bits) * QK_QUAD) {
    qk_prefetch_all(unit + prefetch_bytes, qk_unit_lines(bits) * QK_SHEET_LINE);
    for (int offset = 0; offset < line_bytes; offset += VBYTES) {
      vi32 quads[QK_LONGEST_UNIT / QK_QUAD];
      QK_UNROLL for (int i = 0; i < qk_unit_quads(bits); i++) quads[i] =
          decode_quad(bits, unit + offset, line_bytes, i);
      QK_UNROLL for (int i = 0; i < qk_unit_quads(bits); i++) {
        if (bits <= 4 && codebook) quads[i] = v_shuffle_bytes(table, quads[i]);
        v_store(widened + k * QK_SHEET + i * QK_SHEET_LINE + offset, quads[i]);
      }
    }
    unit += unit_bytes;
  }
}

static void widen(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, bool looks_up, int prefetch_bytes,
                  char *widened) {
  const uint8_t *codebook = looks_up ? format->byte_codebook : NULL;
  const char *unit = qk_in_sheet(sheet, stretch->codes);
  WITH_BITS(format->bits, widen_units, unit, sheet.width, stretch->length, codebook, prefetch_bytes, widened)
}

// The reverse of `widen_units`.
QK_INLINE void narrow_units(int bits, char *unit, int width, ptrdiff_t length, const char *widened) {
  const int line_bytes = width * QK_QUAD;
  for (ptrdiff_t k = 0; k < length; k += qk_unit_quads(bits) * QK_QUAD) {
    for (int offset = 0; offset < line_bytes; offset += VBYTES) {
      vu32 lines[QK_LONGEST_UNIT / QK_QUAD] = {0};
      QK_UNROLL for (int i = 0; i < qk_unit_quads(bits); i++) {
        const vu32 quad = (vu32)v_load(widened + k * QK_SHEET + i * QK_SHEET_LINE + offset);
        QK_UNROLL for (int index = 0; index < QK_MOST_PIECES; index++) {
          const qk_piece piece = qk_piece_of(bits, i, index);
          lines[piece.line] |= (quad & piece.mask) << piece.shift;
        }
      }
      QK_UNROLL for (int i = 0; i < qk_unit_lines(bits); i++) v_store(unit + i * line_bytes + offset, (vi32)lines[i]);
    }
    unit += qk_unit_lines(bits) * line_bytes;
  }
}

QK_INLINE void write_floats(int size, char *row, int width, qk_plain codes, ptrdiff_t length) {
  const int side = 16 / size;  // of the squares that the vocabulary transposes
  const int vector_columns = VBYTES / size;
  const bool has_dense_columns = codes.k_stride == size && codes.columns % vector_columns == 0;
  ptrdiff_t k = 0;
  for (; has_dense_columns && k + side <= length; k += side, row += side * width * size) {
    for (ptrdiff_t column = 0; column < codes.columns; column += vector_columns) {
      const char *first = codes.data + k * size + column * codes.column_stride;
      vi32 square[16];
      QK_UNROLL for (int i = 0; i < side; i++) square[i] =
          v_load_apart(first + i * codes.column_stride, side * codes.column_stride);
      v_transpose_squares(size, square);
      QK_UNROLL for (int i = 0; i < side; i++) v_store(row + (i * width + column) * size, square[i]);
    }
  }
  for (; k < length; k++, row += width * size) {
    const char *from = codes.data + k * codes.k_stride;
    if (codes.column_stride == size) {
      v_copy(row, from, codes.columns * size);
      continue;
    }
    for (ptrdiff_t column = 0; column < codes.columns; column++)
      memcpy(row + column * size, from + column * codes.column_stride, size);
  }
}

static void write_stretch(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, qk_plain codes,
                          int bias) {
  char *packed = qk_in_sheet(sheet, stretch->codes);
  codes.data += stretch->start * codes.k_stride;
  if (format->float_type != QK_NO_TYPE) {
    if (format->bits == 8) write_floats(1, packed, sheet.width, codes, stretch->length);
    if (format->bits == 16) write_floats(2, packed, sheet.width, codes, stretch->length);
    return;
  }
  _Alignas(QK_LINE) char widened[PIECE_LENGTH * QK_SHEET];
  gather(codes, stretch->length, bias, widened);
  WITH_BITS(format->bits, narrow_units, packed, sheet.width, stretch->length, widened)
}

// The sheets take turns, so that the lines of a source with dense rows are used whole while they are cached.
static void write_codes(const qk_format *format, char *matrix, ptrdiff_t first_column, qk_plain codes, int bias) {
  const bool has_dense_rows = qk_abs(codes.column_stride) < qk_abs(codes.k_stride);
  const ptrdiff_t together = has_dense_rows ? 8 * QK_SHEET : QK_SHEET;
  for (ptrdiff_t first = 0; first < codes.columns; first += together) {
    for (ptrdiff_t start = 0; start < format->k;) {
      const qk_stretch stretch = qk_locate(format, start, PIECE_LENGTH);
      for (ptrdiff_t column = first; column < QK_MIN(first + together, codes.columns); column += QK_SHEET) {
        qk_plain part = codes;
        part.data += column * codes.column_stride;
        part.columns = QK_MIN(codes.columns - column, QK_SHEET);
        write_stretch(format, qk_sheet_of(format, matrix, first_column + column), &stretch, part, bias);
      }
      start += stretch.length;
    }
  }
}
