// Unpacks a chunk of one sheet once, for many rows to share.

QK_INLINE vi32 zero_points_of(const qk_expansion *from, int group, int v) {
  if (!from->constants->has_zero_points) return v_int(from->constants->zero_bias);
  return parameter_at(from->parameters->zero_point[group], v);
}

// Widened codes, whose zero points change only between segments.
QK_INLINE void expand_bytes(kind kind, const qk_expansion *from, qk_expanded_sheet *to) {
  const form f = {kind, QK_FROM_8_BITS, 1, SHEET_VECTORS};
  const char *unit = from->codes;
  char *line = to->lines[0];
  unpacker u;
  for (int s = 0; s < from->chunk->count; s++) {
    const qk_segment cut = from->chunk->segments[s];
    EACH_VECTOR u.zero[v] = prepare_zero(f, zero_points_of(from, cut.group, v));
    for (int octet = 0; octet < cut.octets; octet++, unit += unit_bytes(f), line += 2 * PARTS(kind) * QK_SHEET_LINE) {
      EACH_VECTOR {
        vi32 w[QK_OCTET];  // all loads come first, lest they wait for a store that looks as if it overlapped
        u.earlier[v % 4] = v_float(0x1p23f);
        EACH_LANE w[lane] = load_weights(f, unit + v * VBYTES, lane / PARTS(kind), lane % PARTS(kind), &u, v);
        if (kind == WORDS) EACH_LANE w[lane] = (vi32)((vi16)w[lane] - (vi16)u.zero[v]);
        EACH_LANE v_store(line + lane * QK_SHEET_LINE + v * VBYTES, w[lane]);
      }
    }
  }
}

// The widened code at `k`.
QK_INLINE vi32 code_at(const qk_expansion *from, int k, int v) {
  return v_load(from->codes + k / QK_QUAD * QK_SHEET_LINE + v * VBYTES) >> 8 * (k % QK_QUAD) & 0xff;
}

// The weight at `k` before its scale, for codes of `type`. Past a narrow sheet's columns, it is 0.
QK_INLINE vf32 value_at(qk_type type, const qk_expansion *from, int k, int group, int v) {
  if (type != QK_U8) {
    if (v * LANES >= from->width) return v_float(0);
    return load_floats(from->codes + (k * from->width + v * LANES) * qk_size(type), type);
  }
  if (from->format->has_codebook) return (vf32)v_look_up_lanes(from->format->codebook, code_at(from, k, v));
  return v_to_float(code_at(from, k, v) - zero_points_of(from, group, v));
}

// Writes the lanes of a quad from its four values.
QK_INLINE void store_quad(kind kind, const vf32 values[QK_QUAD], char *line) {
  QK_UNROLL for (int part = 0; part < parts_of((form){kind}); part++) {
    vi32 lanes = (vi32)values[part];
#ifdef HAS_WORDS
    if (kind == WORDS) lanes = pair_words(v_round(values[part]), v_round(values[part + 2]));
#endif
#ifdef HAS_BF16
    if (kind == BF16) lanes = pair_bf16(values[part], values[part + 2]);
#endif
    v_store(line + part * QK_SHEET_LINE, lanes);
  }
}

// The general way, in which each k may have its own parameters.
QK_INLINE void expand_values(kind kind, qk_type type, const qk_expansion *from, qk_expanded_sheet *to) {
  const qk_stretch *stretch = &from->chunk->stretch;
  const qk_tile_constants *constants = from->constants;
  const bool applies_scales = kind == FLOATS && constants->dequantized && !constants->exact;
  ptrdiff_t group_end = (stretch->first_group + 1) * from->format->group_size - stretch->start;
  int group = 0;
  for (int k = 0; k < from->chunk->length; k += QK_QUAD) {
    int groups[QK_QUAD];
    QK_UNROLL for (int i = 0; i < QK_QUAD; i++) {
      if (k + i == group_end && group + 1 < stretch->groups) {
        group++;
        group_end += from->format->group_size;
      }
      groups[i] = group;
    }
    for (int v = 0; v < SHEET_VECTORS; v++) {
      vf32 values[QK_QUAD];
      QK_UNROLL for (int i = 0; i < QK_QUAD; i++) {
        values[i] = value_at(type, from, k + i, groups[i], v);
        if (applies_scales) values[i] *= (vf32)parameter_at(from->parameters->scale[groups[i]], v);
        if (applies_scales && constants->has_offsets)
          values[i] += (vf32)parameter_at(from->parameters->offset[groups[i]], v);
      }
      store_quad(kind, values, to->lines[k / QK_QUAD * PARTS(kind)] + v * VBYTES);
    }
  }
}

QK_INLINE void expand(kind kind, const qk_expansion *given, qk_expanded_sheet *restrict to) {
  const qk_expansion from = *given;
  const qk_format *format = from.format;
  const bool has_indices = format->has_codebook && kind != WORDS;  // for words, widening has looked them up
  if (kind == FLOATS && format->float_type == QK_F16) {
    expand_values(kind, QK_F16, &from, to);
  } else if (kind != WORDS && format->float_type == QK_BF16) {
    expand_values(kind, QK_BF16, &from, to);
  } else if (kind != WORDS && format->float_type == QK_E4M3) {
    expand_values(kind, QK_E4M3, &from, to);
  } else if (kind != WORDS && format->float_type == QK_E5M2) {
    expand_values(kind, QK_E5M2, &from, to);
  } else if (has_indices || from.constants->dequantized) {
    expand_values(kind, QK_U8, &from, to);
  } else {
    expand_bytes(kind, &from, to);
  }
}
