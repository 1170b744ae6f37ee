// Reads single columns back: an embedding lookup, and the way from packed weights to arrays.

enum { COLUMN_PIECE = 1024 };  // in k

// One lane of `decode_quad`, for whole units.
QK_INLINE void read_lane(int bits, const char *unit, ptrdiff_t line_bytes, ptrdiff_t length, char *to) {
  for (ptrdiff_t k = 0; k < length; k += qk_unit_quads(bits) * QK_QUAD, unit += qk_unit_lines(bits) * line_bytes) {
    uint32_t lines[QK_LONGEST_UNIT / QK_QUAD];
    QK_UNROLL for (int i = 0; i < qk_unit_lines(bits); i++) memcpy(&lines[i], unit + i * line_bytes, QK_QUAD);
    QK_UNROLL for (int quad = 0; quad < qk_unit_quads(bits); quad++) {
      uint32_t codes = 0;
      QK_UNROLL for (int index = 0; index < QK_MOST_PIECES; index++) {
        const qk_piece piece = qk_piece_of(bits, quad, index);
        codes |= lines[piece.line] >> piece.shift & piece.mask;
      }
      __asm__("" : "+r"(codes));  // or the compiler gathers lanes into vectors, which is slower
      memcpy(to + k + quad * QK_QUAD, &codes, QK_QUAD);
    }
  }
}

// Copies one column of `count` rows.
QK_INLINE void read_elements(int size, qk_sheet sheet, ptrdiff_t offset, int lane, ptrdiff_t count, char *to) {
  const char *from = qk_in_sheet(sheet, offset) + lane * size;
  for (ptrdiff_t i = 0; i < count; i++) memcpy(to + i * size, from + i * sheet.width * size, size);
}

static void read_any_elements(int size, qk_sheet sheet, ptrdiff_t offset, int lane, ptrdiff_t count, char *to) {
  if (size == 1) read_elements(1, sheet, offset, lane, count, to);
  if (size == 2) read_elements(2, sheet, offset, lane, count, to);
  if (size == 4) read_elements(4, sheet, offset, lane, count, to);
}

// Room for a piece of the widest codes, and for a vector that reads past them.
typedef struct {
  _Alignas(QK_LINE) char bytes[2 * COLUMN_PIECE + VBYTES];
} column_codes;

static void read_stretch(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, int lane,
                         column_codes *to) {
  if (format->float_type != QK_NO_TYPE)
    return read_any_elements(format->bits / 8, sheet, stretch->codes, lane, stretch->length, to->bytes);
  const char *unit = qk_in_sheet(sheet, stretch->codes) + lane * QK_QUAD;
  WITH_BITS(format->bits, read_lane, unit, sheet.width * QK_QUAD, stretch->length, to->bytes)
}

static void read_codes(const qk_format *format, const char *matrix, ptrdiff_t column, int bias, char *to) {
  const qk_sheet sheet = qk_sheet_of(format, matrix, column);
  const int size = format->bits == 16 ? 2 : 1;
  column_codes codes;
  for (ptrdiff_t start = 0; start < format->k;) {
    const qk_stretch stretch = qk_locate(format, start, COLUMN_PIECE);
    read_stretch(format, sheet, &stretch, (int)(column % QK_SHEET), &codes);
    for (ptrdiff_t i = 0; bias && i < stretch.length; i += VBYTES)
      v_store(codes.bytes + i, add_to_bytes(v_load(codes.bytes + i), -bias));
    v_copy(to + start * size, codes.bytes, stretch.length * size);
    start += stretch.length;
  }
}

// A field's value for each group of a stretch.
static void read_field(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, int lane, qk_field_name name,
                       float *to) {
  const qk_field *field = &format->fields[name];
  if (field->type == QK_CONSTANT) {
    for (int group = 0; group < stretch->groups; group += LANES) v_store(to + group, (vi32)v_float(field->constant));
    return;
  }
  const int size = qk_field_size(field->type);
  const ptrdiff_t skipped = field->groups ? stretch->first_group & (field->groups - 1) : 0;
  const int shift = field->groups ? __builtin_ctzll(field->groups) : 31;  // from a group to its row
  const ptrdiff_t rows = ((skipped + stretch->groups - 1) >> shift) + 1;
  char stored[QK_BLOCK_GROUPS * sizeof(float)] = {0};
  read_any_elements(size, sheet, stretch->fields[name], lane, rows, stored);
  for (int row = 0; row < rows; row += LANES) v_store(to + row, (vi32)load_field(field->type, stored + row * size));
  for (int group = stretch->groups - 1; shift && group > 0; group--) to[group] = to[(skipped + group) >> shift];
}

// The steps are those of `dequantize`, with one rounding each.
QK_INLINE void dequantize_group(qk_type type, const qk_format *format, const char *codes, ptrdiff_t count,
                                const float parameters[QK_FIELDS], float *to) {
  const vf32 scale = v_float(parameters[QK_SCALE] * parameters[QK_SCALE_FACTOR]);
  const vf32 offset = v_float(parameters[QK_OFFSET] * parameters[QK_OFFSET_FACTOR]);
  const vf32 zero_point = v_float(parameters[QK_ZERO_POINT] + (float)format->zero_bias);
  const bool has_codebook = format->has_codebook;
  const bool has_offset = format->has_offset;
  for (ptrdiff_t i = 0; i < count; i += LANES) {
    const vi32 lanes = load_lanes(codes + i * qk_size(type), type);
    vf32 weights = (vf32)lanes;
    if (type == QK_U8)
      weights = has_codebook ? (vf32)v_look_up_lanes(format->codebook, lanes) : v_to_float(lanes) - zero_point;
    weights *= scale;
    if (has_offset) weights += offset;
    store_some_lanes(to + i, (vi32)weights, sizeof(float), QK_MIN(count - i, LANES));
  }
}

static void read_weights(const qk_format *format, const char *matrix, ptrdiff_t column, float *to) {
  const qk_sheet sheet = qk_sheet_of(format, matrix, column);
  const int lane = (int)(column % QK_SHEET);
  column_codes codes;
  float fields[QK_FIELDS][QK_BLOCK_GROUPS];
  for (ptrdiff_t start = 0; start < format->k;) {
    const qk_stretch stretch = qk_locate(format, start, COLUMN_PIECE);
    const ptrdiff_t end = start + stretch.length;
    read_stretch(format, sheet, &stretch, lane, &codes);
    for (int name = 0; name < QK_FIELDS; name++) read_field(format, sheet, &stretch, lane, name, fields[name]);
    for (int group = 0; group < stretch.groups; group++) {
      const ptrdiff_t count = QK_MIN((stretch.first_group + group + 1) * format->group_size, end) - start;
      const ptrdiff_t done = start - stretch.start;
      float parameters[QK_FIELDS];
      for (int name = 0; name < QK_FIELDS; name++) parameters[name] = fields[name][group];
#define CASE(type) \
  case type: dequantize_group(type, format, codes.bytes + done * qk_size(type), count, parameters, to + start); break;
      switch (format->float_type) {
        CASE(QK_F16)
        CASE(QK_BF16)
        CASE(QK_E4M3)
        CASE(QK_E5M2)
        default: CASE(QK_U8)
      }
#undef CASE
      start += count;
    }
  }
}
