// 4-bit codes and their zero points differ by -15 to 15. With AVX-512, the low five bits of that index a table.
#define LOOKS_UP_NIBBLES 1

QK_INLINE vi32 in_each_byte(vi32 zero_point) {
  return MM2(shuffle_epi8, zero_point, each_16_bytes(0, 0x04040404, 0x08080808, 0x0c0c0c0c));
}

// Byte `part` of each lane as a float or, `in_pairs`, that and the next but one as bfloat16.
QK_INLINE vi32 look_up(vi32 differences, int part, bool in_pairs) {
  const vu16 halves = {0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120,
                       0x4130, 0x4140, 0x4150, 0x4160, 0x4170, 0xc180, 0xc170, 0xc160, 0xc150, 0xc140, 0xc130,
                       0xc120, 0xc110, 0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};
  const native index = (native)((vu16)differences >> 8 * (part % 2));
  if (in_pairs) return MM2(permutexvar_epi16, index, halves);
  if (part >= 2) return (vi32)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, index, (native)halves);
  return (vi32)_mm512_permutex2var_ps(v_to_float(lane_numbers()), index, v_to_float(lane_numbers() - 16));
}
