// From each source to the lanes that each engine multiplies.

// With AVX-512, a lookup is the fastest way from a 4-bit code to a float.
enum { LOOKS_UP_NIBBLES = VBYTES == 64 };

QK_INLINE int source_bits(qk_source source) {
  switch (source) {
    case QK_FROM_8_BITS:
    case QK_FROM_E4M3:
    case QK_FROM_E5M2: return 8;
    case QK_FROM_CODEBOOK:
    case QK_FROM_SHORT_CODEBOOK: return 4;
    case QK_FROM_FLOAT16:
    case QK_FROM_BFLOAT16: return 16;
    default: return 2 + source - QK_FROM_2_BITS;
  }
}

QK_INLINE qk_type source_float_type(qk_source source) {
  switch (source) {
    case QK_FROM_FLOAT16: return QK_F16;
    case QK_FROM_BFLOAT16: return QK_BF16;
    case QK_FROM_E4M3: return QK_E4M3;
    case QK_FROM_E5M2: return QK_E5M2;
    default: return QK_NO_TYPE;
  }
}

// Weights are finite, so no code is special.
QK_INLINE vf32 load_floats(const char *row, qk_type type) {
  enum { ALL_BUT_TOP_OF_EXPONENT = 0xbfff };
  if (type == QK_E4M3) return v_load_as_f16(row, 7, ALL_BUT_TOP_OF_EXPONENT);
  if (type == QK_E5M2) return v_load_as_f16(row, 8, UINT16_MAX);
  return (vf32)load_lanes(row, type);
}

QK_INLINE int unit_octets(form f) {
  return f.source == QK_FROM_EXPANDED ? 1 : qk_unit_quads(source_bits(f.source)) / 2;
}

// In one sheet.
QK_INLINE int unit_bytes(form f) {
  return QK_SHEET_LINE * (f.source == QK_FROM_EXPANDED ? 2 * PARTS(f.kind) : qk_unit_lines(source_bits(f.source)));
}

// From one vector of columns to the next.
QK_INLINE int vector_step(form f) {
  const qk_type type = source_float_type(f.source);
  return type == QK_NO_TYPE ? VBYTES : LANES * qk_size(type);
}

QK_INLINE bool sums_floats(form f) { return f.kind == FLOATS || f.kind == BF16; }

// Floats lose their zero points as they are unpacked. Integers are multiplied as they are, which takes fewer
// instructions, and their sums are corrected.
QK_INLINE bool subtracts_zero_points(form f) { return sums_floats(f) && f.source <= QK_FROM_8_BITS; }
QK_INLINE bool corrects_sums(form f) { return !sums_floats(f) && f.source != QK_FROM_EXPANDED; }

QK_INLINE bool looks_up_differences(form f) { return LOOKS_UP_NIBBLES && f.source == QK_FROM_4_BITS && sums_floats(f); }

#if VBYTES == 64
// A 4-bit code and its zero point differ by -15 to 15. The low five bits of that index a table.
QK_INLINE vi32 in_each_byte(vi32 zero_point) {
  return MM2(shuffle_epi8, zero_point, each_16_bytes(0, 0x04040404, 0x08080808, 0x0c0c0c0c));
}

QK_INLINE vi32 differences_as_bf16(void) {
  return (vi32)(vu16){0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120,
                      0x4130, 0x4140, 0x4150, 0x4160, 0x4170, 0xc180, 0xc170, 0xc160, 0xc150, 0xc140, 0xc130,
                      0xc120, 0xc110, 0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};
}

QK_INLINE vi32 look_up_words(vi32 table, vi32 index) { return MM2(permutexvar_epi16, index, table); }

// The upper word of each lane, as a float.
QK_INLINE vi32 look_up_upper_words(vi32 table, vi32 index) {
  return (vi32)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (native)index, (native)table);
}

// Byte `part` of each lane as a float or, `in_pairs`, that and the next but one as bfloat16.
QK_INLINE vi32 look_up_difference(vi32 differences, int part, bool in_pairs) {
  const vi32 index = (vi32)((vu16)differences >> 8 * (part % 2));
  if (in_pairs) return look_up_words(differences_as_bf16(), index);
  if (part >= 2) return look_up_upper_words(differences_as_bf16(), index);
  return (vi32)_mm512_permutex2var_ps(v_to_float(lane_numbers()), (native)index, v_to_float(lane_numbers() - 16));
}
#else
QK_INLINE vi32 in_each_byte(vi32 zero_point) { __builtin_unreachable(); }
QK_INLINE vi32 look_up_words(vi32 table, vi32 index) { __builtin_unreachable(); }
QK_INLINE vi32 look_up_upper_words(vi32 table, vi32 index) { __builtin_unreachable(); }
QK_INLINE vi32 look_up_difference(vi32 differences, int part, bool in_pairs) { __builtin_unreachable(); }
#endif

// What unpacking keeps in registers.
typedef struct {
  vi32 zero[MOST_VECTORS];
  vf32 earlier[4];  // for `v_byte_as_float`; a few are enough to hide its latency
  vi32 table[QK_CODEBOOK / LANES];
  vi32 word_table;  // of bfloat16
  vi32 flipped_bits;
} unpacker;

QK_INLINE void start_unpacker(form f, const qk_tile_constants *constants, unpacker *u) {
  QK_UNROLL for (int i = 0; i < 4; i++) u->earlier[i] = v_float(0x1p23f);
  u->flipped_bits = v_int(constants->flipped_bits);
  if (f.source != QK_FROM_CODEBOOK && f.source != QK_FROM_SHORT_CODEBOOK) return;
  QK_UNROLL for (int i = 0; i < QK_CODEBOOK / LANES; i++) u->table[i] = v_load(constants->codebook + i * LANES);
  // A word's index has five bits, of which the fifth belongs to another code.
  if (LOOKS_UP_NIBBLES) u->word_table = v_pack_bf16((vf32)u->table[0], (vf32)u->table[0]);
  if (!sums_floats(f)) u->table[0] = v_load_apart((const char *)constants->byte_codebook, 0);
}

QK_INLINE vi32 prepare_zero(form f, vi32 zero_point) {
#ifdef HAS_WORDS
  if (f.kind == WORDS) return pair_words(zero_point, zero_point);
#endif
  if (looks_up_differences(f)) return in_each_byte(zero_point);
  return (vi32)(v_to_float(zero_point) + 0x1p23f);
}

// `quad` counts within the unit.
QK_INLINE vi32 load_quad(form f, const char *unit, int quad, const unpacker *u) {
  const vi32 codes = decode_quad(source_bits(f.source), unit, QK_SHEET_LINE, quad);
  if (f.source == QK_FROM_CODEBOOK) return v_shuffle_bytes(u->table[0], codes);
#ifdef SIGNED_BYTES
  if (f.kind == BYTES && f.source == QK_FROM_8_BITS) return codes ^ u->flipped_bits;
#endif
  return codes;
}

QK_INLINE vi32 load_float_codes(form f, qk_type type, const char *unit, ptrdiff_t row_bytes, int quad, int part) {
  const char *row = unit + (quad * QK_QUAD + part) * row_bytes;
  if (f.kind == FLOATS) return (vi32)load_floats(row, type);
  return v_load_u16(row) | (vi32)((vu32)v_load_u16(row + 2 * row_bytes) << 16);
}

// The weights that lane `part` of a quad's activations multiplies, for vector `v` of the tile.
QK_INLINE vi32 load_weights(form f, const char *unit, int quad, int part, unpacker *u, int v) {
  if (f.source == QK_FROM_EXPANDED) return v_load(unit + (quad * PARTS(f.kind) + part) * QK_SHEET_LINE);
  const qk_type type = source_float_type(f.source);
  if (type != QK_NO_TYPE) return load_float_codes(f, type, unit, QK_SHEET * qk_size(type), quad, part);
  if (f.source == QK_FROM_CODEBOOK && sums_floats(f)) {
    const vi32 index = (vi32)((vu32)v_load(unit) >> (8 * part + 4 * quad));
    return f.kind == BF16 ? look_up_words(u->word_table, index) : v_look_up_lanes(u->table, index);
  }
  if (f.source == QK_FROM_SHORT_CODEBOOK) {  // each shift serves two parts
    const vi32 index = (vi32)((vu32)v_load(unit) >> (8 * (part % 2) + 4 * quad));
    return part < 2 ? v_look_up_lanes(u->table, index) : look_up_upper_words(u->word_table, index);
  }
  const vi32 codes = load_quad(f, unit, quad, u);
  if (f.kind == BYTES) return codes;
#ifdef HAS_WORDS
  if (f.kind == WORDS) return split_words(codes, part);
#endif
  if (looks_up_differences(f)) return look_up_difference((vi32)((vu8)codes - (vu8)u->zero[v]), part, f.kind == BF16);
  vf32 *earlier = &u->earlier[v % (f.rows == 1 ? 4 : 2)];
#ifdef HAS_BF16
  if (f.kind == BF16) return split_bf16(codes, part, u->zero[v], earlier);
#endif
  return (vi32)(v_byte_as_float(codes, part, earlier) - (vf32)u->zero[v]);
}
