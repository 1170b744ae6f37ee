// Packed weights: the descriptor of their format, their layout, and the kernels that write and read it.
//
// A matrix is cut into sheets of 32 columns. The last sheet has only 16 if that is enough. A sheet is one stream, in
// the order in which a product reads it:
//
//     | parameters of whole columns | parameters of block 0 | codes of block 0 | parameters of block 1 | ...
//
// A block is up to 32 groups along K. Each parameter is a field: a row of values across the sheet for each group.
//
// Integer codes are unsigned, in lines with a 32-bit lane per column. The four bytes of a lane belong to four
// consecutive k, which make a quad. Narrow codes share those bytes, as `qk_piece_of` describes. Float codes are
// simply a row across the sheet for each k.
#pragma once
#include "qkernels/array.h"

enum {
  QK_PANEL = 16,  // columns of half a sheet
  QK_SHEET = 32,
  QK_QUAD = 4,
  QK_OCTET = 8,
  QK_LONGEST_UNIT = 32,
  QK_SHEET_LINE = QK_SHEET * QK_QUAD,  // bytes
  QK_BLOCK_GROUPS = 32,
  QK_CODEBOOK = 16,
};

// How a field's values are stored.
typedef enum {
  QK_CONSTANT,  // not at all
  QK_FLOAT32_FIELD,
  QK_FLOAT16_FIELD,
  QK_UINT8_FIELD,
  QK_INT8_FIELD,
  QK_POWER_FIELD,  // a byte e that stands for 2^(e - 128)
  QK_E4M3_FIELD,
} qk_field_type;

typedef struct {
  qk_field_type type;
  ptrdiff_t groups;  // that share a value; 0 if it serves the whole column
  float constant;
} qk_field;

// A weight is (code - zero point) * (scale * its factor) + offset * its factor. A factor has a value for each group.
typedef enum { QK_SCALE, QK_SCALE_FACTOR, QK_ZERO_POINT, QK_OFFSET, QK_OFFSET_FACTOR, QK_FIELDS } qk_field_name;

typedef struct {
  ptrdiff_t k, n;
  ptrdiff_t group_size;
  int bits;            // as stored: 2 to 6, 8 or 16
  qk_type float_type;  // of the codes, or QK_NO_TYPE
  bool has_codebook;
  bool has_offset;
  bool near_zeros;  // all zero points lie among the codes
  int zero_bias;    // is added to each stored zero point
  float codebook[QK_CODEBOOK];
  qk_field fields[QK_FIELDS];

  // qk_lay_out sets the rest.
  bool varies_along_k;
  ptrdiff_t block_groups;
  ptrdiff_t column_bytes;  // a sheet takes this many for each of its columns
  // If `integer_unit` is not 0, an integer engine can multiply the codes, or the bytes that they index in
  // `byte_codebook`. Those are at most `highest_byte`, and stand for (byte - zero point) * integer_unit.
  float integer_unit;
  int highest_byte;
  uint8_t byte_codebook[QK_CODEBOOK];
} qk_format;

void qk_lay_out(qk_format *format);

// Where the data for a stretch of K lies within its sheet, in bytes per column. The stretch is within one block.
typedef struct {
  ptrdiff_t start, length;  // in k
  ptrdiff_t first_group;
  int groups;  // that it touches
  ptrdiff_t codes;
  ptrdiff_t fields[QK_FIELDS];
} qk_stretch;

// The stretch from `start`, a multiple of QK_LONGEST_UNIT, that is as long as it can be up to `most`.
qk_stretch qk_locate(const qk_format *format, ptrdiff_t start, ptrdiff_t most);

typedef struct {
  char *data;
  int width;
} qk_sheet;

QK_INLINE qk_sheet qk_sheet_of(const qk_format *format, const char *matrix, ptrdiff_t column) {
  const ptrdiff_t first = column / QK_SHEET * QK_SHEET;
  return (qk_sheet){(char *)matrix + first * format->column_bytes, format->n - first > QK_PANEL ? QK_SHEET : QK_PANEL};
}

QK_INLINE char *qk_in_sheet(qk_sheet sheet, ptrdiff_t bytes_per_column) {
  return sheet.data + bytes_per_column * sheet.width;
}

QK_INLINE ptrdiff_t qk_matrix_bytes(const qk_format *format) {
  return qk_round_up(format->n, QK_PANEL) * format->column_bytes;
}

QK_INLINE int qk_field_size(qk_field_type type) {
  return type == QK_CONSTANT ? 0 : type == QK_FLOAT32_FIELD ? 4 : type == QK_FLOAT16_FIELD ? 2 : 1;
}

// A unit is the fewest whole octets that fill whole lines. K is padded to units.
QK_INLINE int qk_unit_quads(int bits) { return bits % 4 == 0 ? 2 : bits % 2 == 0 ? 4 : 8; }
QK_INLINE int qk_unit_lines(int bits) { return qk_unit_quads(bits) * bits / 8; }

// A part of a quad's codes: shift the line down, and mask it.
typedef struct {
  int line;
  int shift;
  uint32_t mask;  // 0 if the quad has no such piece
} qk_piece;

enum { QK_MOST_PIECES = 3 };

// Each byte of a unit holds as many whole codes as fit, from its lowest bits up. The bits that are left over at the
// top of its lines, taken in order, make the unit's last quads. So most quads need one shift at most, and one mask.
QK_INLINE qk_piece qk_piece_of(int bits, int quad, int index) {
  enum { EACH_BYTE = 0x01010101 };
  const int per_byte = 8 / bits;
  const int whole_quads = per_byte * qk_unit_lines(bits);
  if (quad < whole_quads) {
    const uint32_t mask = index == 0 ? ((1u << bits) - 1) * EACH_BYTE : 0;
    return (qk_piece){.line = quad / per_byte, .shift = quad % per_byte * bits, .mask = mask};
  }
  const int spare = 8 - per_byte * bits;  // bits in each line
  const int first = (quad - whole_quads) * bits;
  const int line = first / spare + index;
  const int low = QK_MAX(line * spare - first, 0);  // of the code's bits that this line holds
  const int high = QK_MIN((line + 1) * spare - first, bits);
  if (high <= low) return (qk_piece){0};
  return (qk_piece){
      .line = line, .shift = 8 - (line + 1) * spare + first, .mask = ((1u << high) - (1u << low)) * EACH_BYTE};
}

// Values (K, columns) or (groups, columns) in any layout.
typedef struct {
  char *data;
  ptrdiff_t k_stride, column_stride;
  ptrdiff_t columns;
} qk_plain;

// Copies a field's stored values for some columns, from `first_column` on, into a matrix or out of it.
void qk_move_field(const qk_format *format, char *matrix, qk_field_name name, ptrdiff_t first_column, qk_plain values,
                   bool inward);

// The parameters of a stretch of one sheet, as a kernel reads them.
typedef struct {
  _Alignas(QK_LINE) float scale[QK_BLOCK_GROUPS][QK_SHEET];
  int32_t zero_point[QK_BLOCK_GROUPS][QK_SHEET];  // only if they are not constant
  float offset[QK_BLOCK_GROUPS][QK_SHEET];        // only if there are any
} qk_parameters;

// What an engine wants of them.
typedef struct {
  bool needs_scales;
  float unit;  // multiplies the scales
  int zero_bias;
  int prefetch_bytes;
} qk_parameter_use;

// "Widened" codes are the lines of a whole sheet of 8-bit codes, for up to 1024 k. A spare line staggers the sheets.
enum { QK_WIDENED_BYTES = 1024 * QK_SHEET + QK_SHEET_LINE };

typedef struct qk_codec_kernels {
  // Widens `length` k of some sheets of plain bytes, and adds `bias` to each.
  void (*gather)(qk_plain codes, ptrdiff_t length, int bias, char *widened);
  // Widens a stretch of a sheet's integer codes. With `looks_up`, it puts them through the byte codebook.
  void (*widen)(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, bool looks_up, int prefetch_bytes,
                char *widened);
  void (*decode_parameters)(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, qk_parameter_use use,
                            qk_parameters *to);
  // Packs all of K for the columns from `first_column`, which starts a sheet, and adds `bias` to each integer code.
  void (*write_codes)(const qk_format *format, char *matrix, ptrdiff_t first_column, qk_plain codes, int bias);
  // One column's codes, less `bias`, in a byte each or in their float type.
  void (*read_codes)(const qk_format *format, const char *matrix, ptrdiff_t column, int bias, char *to);
  void (*read_weights)(const qk_format *format, const char *matrix, ptrdiff_t column, float *to);
} qk_codec_kernels;
