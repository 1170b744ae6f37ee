// From the stored fields to float32 scales and offsets, and int32 zero points.

QK_INLINE vf32 load_field(qk_field_type type, const char *from) {
  switch (type) {
    case QK_FLOAT32_FIELD: return (vf32)v_load(from);
    case QK_FLOAT16_FIELD: return v_load_f16(from);
    case QK_UINT8_FIELD: return v_to_float(v_load_u8(from));
    case QK_INT8_FIELD: return v_to_float(v_load_s8(from));
    case QK_POWER_FIELD: return v_scale(v_float(1), v_to_float(v_load_u8(from) - 128));
    case QK_E4M3_FIELD: return (vf32)load_lanes(from, QK_E4M3);
    default: return v_float(1);
  }
}

// A scale or an offset, with its factor.
typedef struct {
  const qk_field *outer;
  const char *outer_row;
  const char *factor_row;
  int width;
  int groups;
  ptrdiff_t groups_left;  // that share the current row of `outer`
  float unit;
  int prefetch_bytes;
} two_levels;

QK_INLINE void read_outer_row(two_levels *levels, int vectors, vf32 *to) {
  const qk_field *outer = levels->outer;
  __builtin_prefetch(levels->outer_row + levels->prefetch_bytes);
  if (outer->type == QK_FLOAT16_FIELD) {
    EACH(v) to[v] = load_field(QK_FLOAT16_FIELD, levels->outer_row + v * LANES * 2) * levels->unit;
    levels->outer_row += levels->width * 2;
  } else if (outer->type == QK_FLOAT32_FIELD) {
    __builtin_prefetch(levels->outer_row + levels->prefetch_bytes + QK_LINE);
    EACH(v) to[v] = load_field(QK_FLOAT32_FIELD, levels->outer_row + v * LANES * 4) * levels->unit;
    levels->outer_row += levels->width * 4;
  } else {
    EACH(v) to[v] = v_float(outer->constant * levels->unit);
  }
}

QK_INLINE void multiply_levels(qk_field_type factor_type, int vectors, two_levels levels, float (*to)[QK_SHEET]) {
  for (int group = 0; group < levels.groups; levels.groups_left = levels.outer->groups) {
    vf32 outer[SHEET_VECTORS];
    read_outer_row(&levels, vectors, outer);
    const int end = (int)QK_MIN(group + levels.groups_left, levels.groups);
    for (; group < end; group++, levels.factor_row += levels.width) {
      if (factor_type != QK_CONSTANT) __builtin_prefetch(levels.factor_row + levels.prefetch_bytes);
      EACH(v) v_store(&to[group][v * LANES], (vi32)(outer[v] * load_field(factor_type, levels.factor_row + v * LANES)));
    }
  }
}

QK_INLINE void multiply_any_levels(qk_field_type factor_type, int vectors, two_levels levels, float (*to)[QK_SHEET]) {
  switch (factor_type) {
    case QK_INT8_FIELD: return multiply_levels(QK_INT8_FIELD, vectors, levels, to);
    case QK_POWER_FIELD: return multiply_levels(QK_POWER_FIELD, vectors, levels, to);
    case QK_E4M3_FIELD: return multiply_levels(QK_E4M3_FIELD, vectors, levels, to);
    default: return multiply_levels(QK_CONSTANT, vectors, levels, to);
  }
}

// `name` is QK_SCALE or QK_OFFSET. Its factor is the next field.
static void decode_real(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, qk_field_name name,
                        float unit, int prefetch_bytes, float (*to)[QK_SHEET]) {
  const qk_field *outer = &format->fields[name];
  const two_levels levels = {
      .outer = outer,
      .outer_row = qk_in_sheet(sheet, stretch->fields[name]),
      .factor_row = qk_in_sheet(sheet, stretch->fields[name + 1]),
      .width = sheet.width,
      .groups = stretch->groups,
      .groups_left = outer->groups ? outer->groups - (stretch->first_group & (outer->groups - 1)) : stretch->groups,
      .unit = unit,
      .prefetch_bytes = prefetch_bytes,
  };
  const qk_field_type factor_type = format->fields[name + 1].type;
  if (sheet.width == QK_SHEET) return multiply_any_levels(factor_type, SHEET_VECTORS, levels, to);
  multiply_any_levels(factor_type, SHEET_VECTORS / 2, levels, to);
}

static void decode_parameters(const qk_format *format, qk_sheet sheet, const qk_stretch *stretch, qk_parameter_use use,
                              qk_parameters *to) {
  if (use.needs_scales) decode_real(format, sheet, stretch, QK_SCALE, use.unit, use.prefetch_bytes, to->scale);
  const qk_field *zero_point = &format->fields[QK_ZERO_POINT];
  const char *row = qk_in_sheet(sheet, stretch->fields[QK_ZERO_POINT]);
  for (int group = 0; zero_point->type != QK_CONSTANT && group < stretch->groups; group++) {
    __builtin_prefetch(row + use.prefetch_bytes);
    for (int column = 0; column < sheet.width; column += LANES)
      v_store(&to->zero_point[group][column], v_load_u8(row + column) + use.zero_bias);
    row += zero_point->groups * sheet.width;
  }
  if (format->has_offset) decode_real(format, sheet, stretch, QK_OFFSET, 1, use.prefetch_bytes, to->offset);
}
