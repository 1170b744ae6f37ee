// Where each part of packed weights lies. No other file computes an offset from a format.
#include <math.h>
#include <string.h>

#include "qkernels/weights.h"

enum {
  BLOCK_LENGTH = 1024,  // in k; as much as the bytes engine multiplies at once
  SHORTEST_PADDED = 128,
};

static ptrdiff_t block_length(const qk_format *format) { return format->block_groups * format->group_size; }

// The rows that a field has for so many groups.
static ptrdiff_t rows_in_block(const qk_field *field, ptrdiff_t groups) {
  if (field->groups <= 1) return field->groups * groups;
  return qk_ceil_div(groups, field->groups);
}

// A whole sheet's lines stay aligned as long as its offsets are even.
static ptrdiff_t made_even(ptrdiff_t bytes) { return bytes + bytes % 2; }

// Sets the offsets of the fields that serve whole columns, and returns their size.
static ptrdiff_t place_column_fields(const qk_format *format, ptrdiff_t *offsets) {
  ptrdiff_t bytes = 0;
  for (int name = 0; name < QK_FIELDS; name++) {
    if (format->fields[name].groups) continue;
    offsets[name] = bytes;
    bytes += qk_field_size(format->fields[name].type);
  }
  return made_even(bytes);
}

// Likewise for the other fields, in a block of this length that starts at `start`.
static ptrdiff_t place_block_fields(const qk_format *format, ptrdiff_t start, ptrdiff_t length, ptrdiff_t *offsets) {
  const ptrdiff_t groups = qk_ceil_div(length, format->group_size);
  ptrdiff_t bytes = 0;
  for (int name = 0; name < QK_FIELDS; name++) {
    if (!format->fields[name].groups) continue;
    offsets[name] = start + bytes;
    bytes += qk_field_size(format->fields[name].type) * rows_in_block(&format->fields[name], groups);
  }
  return length >= SHORTEST_PADDED ? made_even(bytes) : bytes;
}

static ptrdiff_t code_bytes(const qk_format *format, ptrdiff_t length) {
  const int unit = qk_unit_quads(format->bits) * QK_QUAD;
  return ((length + unit - 1) & -unit) * format->bits / 8;
}

static ptrdiff_t block_bytes(const qk_format *format, ptrdiff_t length) {
  ptrdiff_t unused[QK_FIELDS];
  return place_block_fields(format, 0, length, unused) + code_bytes(format, length);
}

// A block ends on a whole unit, and on a whole row of each field.
static ptrdiff_t choose_block_groups(const qk_format *format) {
  ptrdiff_t groups = QK_BLOCK_GROUPS;
  const ptrdiff_t sharing = QK_MAX(format->fields[QK_SCALE].groups, format->fields[QK_OFFSET].groups);
  const bool any_count_fits = format->group_size % QK_LONGEST_UNIT == 0;
  while (any_count_fits && groups > QK_MAX(sharing, 1) && groups * format->group_size > BLOCK_LENGTH) groups /= 2;
  return groups;
}

// The largest power of two of which each entry is a multiple.
static float codebook_unit(const float *codebook) {
  float unit = 0x1p126f;
  for (int i = 0; i < QK_CODEBOOK; i++)
    while (unit > 0x1p-126f && fmodf(codebook[i], unit) != 0) unit /= 2;
  return unit;
}

static void make_byte_codebook(qk_format *format) {
  const float unit = codebook_unit(format->codebook);
  float lowest = 0;
  float highest = 0;
  for (int i = 0; i < QK_CODEBOOK; i++) {
    if (fmodf(format->codebook[i], unit) != 0) return;
    lowest = fminf(lowest, format->codebook[i] / unit);
    highest = fmaxf(highest, format->codebook[i] / unit);
  }
  if (highest - lowest > UINT8_MAX) return;
  format->integer_unit = highest == lowest ? 1 : unit;
  format->zero_bias = (int)-lowest;
  format->highest_byte = (int)(highest - lowest);
  for (int i = 0; i < QK_CODEBOOK; i++) format->byte_codebook[i] = (uint8_t)(format->codebook[i] / unit - lowest);
}

void qk_lay_out(qk_format *format) {
  format->varies_along_k = false;
  for (int name = 0; name < QK_FIELDS; name++) format->varies_along_k |= format->fields[name].groups != 0;
  if (!format->varies_along_k) format->group_size = qk_round_up(QK_MAX(format->k, 1), QK_LONGEST_UNIT);
  format->block_groups = format->varies_along_k ? choose_block_groups(format) : 1;

  ptrdiff_t unused[QK_FIELDS];
  const ptrdiff_t whole_blocks = format->k / block_length(format);
  format->column_bytes = place_column_fields(format, unused) + block_bytes(format, format->k % block_length(format));
  if (whole_blocks) format->column_bytes += whole_blocks * block_bytes(format, block_length(format));

  const bool has_integer_codes = format->float_type == QK_NO_TYPE && !format->has_codebook;
  format->integer_unit = has_integer_codes ? 1 : 0;
  format->highest_byte = has_integer_codes ? (1 << format->bits) - 1 : 0;
  if (format->has_codebook) make_byte_codebook(format);
}

qk_stretch qk_locate(const qk_format *format, ptrdiff_t start, ptrdiff_t most) {
  qk_stretch stretch = {.start = start, .groups = 1};
  ptrdiff_t offset = place_column_fields(format, stretch.fields);
  if (!format->varies_along_k) {
    stretch.length = QK_MIN(most, format->k - start);
    stretch.codes = offset + code_bytes(format, start);
    return stretch;
  }
  const ptrdiff_t block = start / block_length(format);
  const ptrdiff_t block_start = block * block_length(format);
  const ptrdiff_t length = QK_MIN(block_length(format), format->k - block_start);
  if (block) offset += block * block_bytes(format, block_length(format));
  offset += place_block_fields(format, offset, length, stretch.fields);
  stretch.codes = offset + code_bytes(format, start - block_start);
  stretch.length = QK_MIN(most, block_start + length - start);
  stretch.first_group = start / format->group_size;
  stretch.groups = (int)(qk_ceil_div(start + stretch.length, format->group_size) - stretch.first_group);
  const ptrdiff_t group_in_block = stretch.first_group - block * format->block_groups;
  for (int name = 0; name < QK_FIELDS && group_in_block; name++) {
    const qk_field *field = &format->fields[name];
    if (field->groups) stretch.fields[name] += group_in_block / field->groups * qk_field_size(field->type);
  }
  return stretch;
}

QK_INLINE void move_row(int size, char *packed, char *plain, ptrdiff_t column_stride, ptrdiff_t count, bool inward) {
  for (ptrdiff_t i = 0; i < count; i++, packed += size, plain += column_stride)
    inward ? memcpy(packed, plain, size) : memcpy(plain, packed, size);
}

// For columns within one sheet.
static void move_in_sheet(const qk_format *format, qk_sheet sheet, qk_field_name name, int lane, qk_plain values,
                          bool inward) {
  const qk_field *field = &format->fields[name];
  const int size = qk_field_size(field->type);
  ptrdiff_t start = 0;
  do {
    const qk_stretch block = qk_locate(format, start, format->k);
    const ptrdiff_t rows = field->groups ? rows_in_block(field, block.groups) : 1;
    char *packed = qk_in_sheet(sheet, block.fields[name]) + lane * size;
    for (ptrdiff_t row = 0; row < rows; row++, packed += sheet.width * size, values.data += values.k_stride) {
      if (size == 1) move_row(1, packed, values.data, values.column_stride, values.columns, inward);
      if (size == 2) move_row(2, packed, values.data, values.column_stride, values.columns, inward);
      if (size == 4) move_row(4, packed, values.data, values.column_stride, values.columns, inward);
    }
    start += block.length;
  } while (field->groups && start < format->k);
}

void qk_move_field(const qk_format *format, char *matrix, qk_field_name name, ptrdiff_t first_column, qk_plain values,
                   bool inward) {
  for (ptrdiff_t done = 0; done < values.columns;) {
    const int lane = (int)((first_column + done) % QK_SHEET);
    qk_plain part = values;
    part.data += done * values.column_stride;
    part.columns = QK_MIN(values.columns - done, QK_SHEET - lane);
    move_in_sheet(format, qk_sheet_of(format, matrix, first_column + done), name, lane, part, inward);
    done += part.columns;
  }
}
