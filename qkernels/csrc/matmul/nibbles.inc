// 4-bit codes and their zero points differ by -15 to 15. With AVX-512, the low five bits of that index a table.
// Where all columns have one zero point, the table holds the differences, and the codes index it as they are.
#define LOOKS_UP_NIBBLES 1

QK_INLINE vi32 in_each_byte(vi32 zero_point) {
  return MM2(shuffle_epi8, zero_point, each_16_bytes(0, 0x04040404, 0x08080808, 0x0c0c0c0c));
}

QK_INLINE vi32 differences_as_bf16(void) {
  return (vi32)(vu16){0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120,
                      0x4130, 0x4140, 0x4150, 0x4160, 0x4170, 0xc180, 0xc170, 0xc160, 0xc150, 0xc140, 0xc130,
                      0xc120, 0xc110, 0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};
}

// A bfloat16 for each word or, as a float, for the upper one of each lane.
QK_INLINE vi32 look_up_words(vi32 index, vi32 table, bool in_pairs) {
  if (in_pairs) return MM2(permutexvar_epi16, index, table);
  return (vi32)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (native)index, (native)table);
}

// Byte `part` of each lane as a float or, `in_pairs`, that and the next but one as bfloat16.
QK_INLINE vi32 look_up(vi32 differences, int part, bool in_pairs) {
  const vi32 index = (vi32)((vu16)differences >> 8 * (part % 2));
  if (in_pairs || part >= 2) return look_up_words(index, differences_as_bf16(), in_pairs);
  return (vi32)_mm512_permutex2var_ps(v_to_float(lane_numbers()), (native)index, v_to_float(lane_numbers() - 16));
}

typedef struct {
  vi32 floats, halves;
} code_tables;

QK_INLINE code_tables tabulate_codes(int zero_point) {
  const vu16 codes = (vu16)(lane_numbers() * 0x20002 + 0x10000) & 15;
  return (code_tables){(vi32)v_to_float(lane_numbers() - zero_point),
                       look_up_words((vi32)(codes - (uint16_t)zero_point), differences_as_bf16(), true)};
}

// As `look_up`, from quad `half` of an octet.
QK_INLINE vi32 look_up_code(const code_tables *tables, vi32 octet, int half, int part, bool in_pairs) {
  const vi32 index = (vi32)((vu16)octet >> (4 * half + 8 * (part % 2)));
  if (in_pairs || part >= 2) return look_up_words(index, tables->halves, in_pairs);
  return MM2(permutexvar_epi32, index, tables->floats);
}
