// Chooses the engine for a product, and where its tiles read their weights.
#include "schedule.h"

static const char NO_BYTES[] = "this back end has no exact 8-bit dot product for these codes, so 16 bits were used";

static const qk_engine *because(qk_schedule *schedule, const qk_engine *engine, const char *reason) {
  schedule->reason = reason;
  return engine;
}

static bool has_odd_x_groups(const qk_matmul *matmul) {
  return matmul->x_group_size < matmul->weights.format->k && matmul->x_group_size % QK_OCTET;
}

static const qk_engine *engine_for_integers(qk_schedule *schedule, const qk_backend *backend) {
  const qk_matmul *matmul = schedule->matmul;
  const qk_type type = matmul->x.type;
  const bool has_zero_point = matmul->x_zero_point.data;
  if (matmul->x_scales.data && has_odd_x_groups(matmul))
    return because(schedule, backend->floats, "x_group_size is not a multiple of 8, so float32 was used");
  schedule->uses_column_sums = matmul->weights.column_sums;
  if (type == QK_S16 && has_zero_point && !matmul->exact)
    return because(schedule, backend->floats, "x less its zero point needs over 16 bits, so float32 was used");
  if (type == QK_S16) return backend->words;
  const qk_engine *bytes = qk_bytes_engine(backend, schedule->format);
  if (!bytes) return because(schedule, backend->words, NO_BYTES);
  const bool is_shifted = type == QK_U8 || (type == QK_S8 && has_zero_point);
  if (is_shifted && !schedule->uses_column_sums)
    return because(schedule, backend->words,
                   "x is uint8 or has a zero point, and without column sums that takes 16 bits");
  return bytes;
}

static const qk_engine *engine_for_bf16(qk_schedule *schedule, const qk_backend *backend) {
  const qk_format *format = schedule->format;
  if (!backend->bf16)
    return because(schedule, backend->floats, "this back end has no bfloat16 product, so float32 was used");
  if (format->float_type == QK_F16)
    return because(schedule, backend->floats, "the weights are another float type, so float32 was used");
  return backend->bf16;
}

static const qk_engine *engine_for(qk_schedule *schedule, const qk_backend *backend) {
  const qk_matmul *matmul = schedule->matmul;
  const qk_format *format = schedule->format;
  const bool x_is_float = qk_is_float(matmul->x.type);
  if (schedule->is_small || schedule->is_thin) return backend->floats;
  if (schedule->constants.dequantized) {
    schedule->uses_column_sums = matmul->x.type == QK_S16 && matmul->weights.column_sums;
    if (matmul->exact)
      return because(schedule, backend->words, "group_size is not a multiple of 8, so 16 bits were used");
    return because(schedule, backend->floats, "group_size is not a multiple of 8, so float32 was used");
  }
  if (x_is_float && matmul->compute == QK_COMPUTE_F32) return backend->floats;
  if (x_is_float && matmul->compute == QK_COMPUTE_BF16) return engine_for_bf16(schedule, backend);
  if (!format->integer_unit)
    return because(schedule, backend->floats, "the weights are not integers, so float32 was used");
  if (!x_is_float) return engine_for_integers(schedule, backend);
  if (matmul->compute == QK_COMPUTE_INT16) return backend->words;
  if (has_odd_x_groups(matmul))
    return because(schedule, backend->floats, "x_group_size is not a multiple of 8, so float32 was used");
  const qk_engine *bytes = qk_bytes_engine(backend, format);
  return bytes ? bytes : because(schedule, backend->words, NO_BYTES);
}

static void set_constants(qk_schedule *schedule) {
  const qk_format *format = schedule->format;
  qk_tile_constants *constants = &schedule->constants;
  const bool flips = schedule->engine->needs_signed_bytes && format->highest_byte > INT8_MAX;
  const int flipped_bit = flips ? 0x80 : 0;
  constants->flipped_bits = (int32_t)(flipped_bit * 0x01010101u);
  constants->zero_bias = format->zero_bias - flipped_bit;
  constants->has_zero_points = format->fields[QK_ZERO_POINT].type != QK_CONSTANT;
  constants->has_offsets = format->has_offset;
  constants->exact = schedule->matmul->exact;
  // Whole numbers within 255 of zero, times a power of two.
  schedule->is_codebook_short = format->integer_unit;
  for (int i = 0; i < QK_CODEBOOK; i++) {
    constants->codebook[i] = format->has_codebook ? format->codebook[i] : (float)(i - format->zero_bias);
    constants->byte_codebook[i] = format->byte_codebook[i] ^ flipped_bit;
  }
  const float float_unit = format->float_type == QK_E4M3 ? QK_E4M3_UNIT : 1;
  schedule->parameter_use = (qk_parameter_use){
      .needs_scales = !constants->exact,
      .unit = schedule->engine->multiplies_integers ? format->integer_unit : float_unit,
      .zero_bias = constants->zero_bias,
      .prefetch_bytes = schedule->tuning->weight_prefetch_bytes,
  };
}

static bool is_small(const qk_matmul *matmul) {
  const qk_format *format = matmul->weights.format;
  const bool x_is_simple = matmul->x.type != QK_S16 && !matmul->x_scales.data && matmul->x_zero_point.ndim == 0;
  return 0 < format->k && format->k <= QK_SMALL_K && format->n <= QK_SHEET && x_is_simple;
}

void qk_choose_engine(qk_schedule *schedule, const qk_backend *backend) {
  const qk_matmul *matmul = schedule->matmul;
  const qk_format *format = schedule->format;
  const bool has_odd_groups = format->varies_along_k && format->group_size % QK_OCTET;
  schedule->is_small = is_small(matmul) && !matmul->balance;
  schedule->is_thin = !schedule->is_small && !matmul->balance && format->n <= QK_THIN_N && matmul->x.type != QK_S16;
  schedule->constants.dequantized = has_odd_groups || schedule->is_small || schedule->is_thin;
  schedule->engine = engine_for(schedule, backend);
  schedule->has_long_sums = matmul->exact && format->k > qk_short_k(matmul->x.type);
  set_constants(schedule);
}

// The source that reads the packed codes as they are, or QK_SOURCES if none can.
static qk_source packed_source(const qk_schedule *schedule, bool in_sixteens) {
  const qk_format *format = schedule->format;
  const qk_engine *engine = schedule->engine;
  if (format->float_type == QK_F16) return QK_FROM_FLOAT16;
  if (format->float_type == QK_BF16) return QK_FROM_BFLOAT16;
  if (format->float_type == QK_E4M3) return QK_FROM_E4M3;
  if (format->float_type == QK_E5M2) return QK_FROM_E5M2;
  if (format->has_codebook) return format->bits == 4 ? QK_FROM_CODEBOOK : QK_SOURCES;
  if (format->bits == 8) return QK_FROM_8_BITS;
  if (format->bits != 4) return in_sixteens ? QK_FROM_2_BITS + format->bits - 2 : QK_SOURCES;
  if (engine->prefers_codebooks && !schedule->constants.has_zero_points) return QK_FROM_CODEBOOK;
  return engine->needs_near_zeros && !format->near_zeros ? QK_SOURCES : QK_FROM_4_BITS;
}

qk_route qk_choose_route(const qk_schedule *schedule, ptrdiff_t rows, bool is_whole_sheet, bool in_sixteens) {
  const qk_format *format = schedule->format;
  const qk_engine *engine = schedule->engine;
  const bool has_float_codes = format->float_type != QK_NO_TYPE;
  const bool is_in_place = is_whole_sheet && !schedule->matmul->weights.is_plain;
  const bool are_bytes_in_place = is_in_place && format->bits == 8;
  const qk_route expanded = {QK_FROM_EXPANDED, .widens = !has_float_codes && !are_bytes_in_place, .expands = true};
  if (schedule->constants.dequantized || (engine->expand && rows > engine->most_unexpanded_rows)) return expanded;

  const qk_source packed = is_in_place ? packed_source(schedule, in_sixteens) : QK_SOURCES;
  const bool has_short_codebook = packed == QK_FROM_CODEBOOK && schedule->is_codebook_short;
  if (has_short_codebook && rows <= 2 && engine->tiles[QK_FROM_SHORT_CODEBOOK][1].run)
    return (qk_route){QK_FROM_SHORT_CODEBOOK};
  const bool has_tiles = packed != QK_SOURCES && engine->tiles[packed][1].run;
  const bool has_tall_tiles = has_tiles && engine->tiles[packed][4].run;
  if (has_tall_tiles || (has_tiles && rows <= 2)) return (qk_route){packed};
  const bool needs_float_values = has_float_codes || (format->has_codebook && !schedule->engine->multiplies_integers);
  return needs_float_values ? expanded : (qk_route){QK_FROM_8_BITS, .widens = true};
}
