// The transforms of Winograd's F(4, 3), which makes a square of 4 x 4 results from 6 x 6 inputs with 36 products for
// each channel, in place of 144. In integers it is exact: the transformed inputs and weights fit int16, and the sums
// may wrap, because only their last 32 bits count. They come out as 576 times the results.

enum { SIDE = QK_WINOGRAD_INPUTS };

#define EACH_OF(i, count) QK_UNROLL for (int i = 0; i < (count); i++)

// No magnitude grows more than tenfold.
QK_INLINE void transform_input_line(const vi16 d[SIDE], vi16 to[SIDE]) {
  const vi16 even_far = d[4] - d[2] * 4;
  const vi16 odd_far = d[3] - d[1] * 4;
  const vi16 even_near = d[4] - d[2];
  const vi16 odd_near = d[3] - d[1];
  to[0] = (d[0] - d[2]) * 4 + even_near;
  to[1] = even_far + odd_far;
  to[2] = even_far - odd_far;
  to[3] = even_near + odd_near * 2;
  to[4] = even_near - odd_near * 2;
  to[5] = d[5] - d[3] - odd_near * 4;
}

QK_INLINE void transform_sum_line(const vu32 m[SIDE], vu32 to[QK_WINOGRAD_RESULTS]) {
  const vu32 near_sum = m[1] + m[2];
  const vu32 near_difference = m[1] - m[2];
  const vu32 far_sum = m[3] + m[4];
  const vu32 far_difference = (m[3] - m[4]) * 2;
  to[0] = m[0] + near_sum + far_sum;
  to[1] = near_difference + far_difference;
  to[2] = near_sum + far_sum * 4;
  to[3] = near_difference + (far_difference + m[5]) * 4;
}

static inline void transform_inputs(const qk_winograd_pass *given) {
  const qk_winograd_pass pass = *given;
  for (ptrdiff_t square = 0; square < pass.count; square++) {
    for (ptrdiff_t v = 0; v < pass.vectors; v++) {
      const char *from = pass.pixels + pass.positions[square] + v * VBYTES;
      char *to = pass.planes + square * pass.square_stride + v * VBYTES;
      vi16 line[SIDE], rows[SIDE][SIDE], column[SIDE];
      EACH_OF(y, SIDE) {
        EACH_OF(x, SIDE) line[x] = (vi16)v_load_once(from + x * pass.pixel_stride);
        transform_input_line(line, rows[y]);
        from += pass.row_stride;
        OPAQUE(from);
      }
      EACH_OF(x, SIDE) {
        EACH_OF(y, SIDE) line[y] = rows[y][x];
        transform_input_line(line, column);
        EACH_OF(y, SIDE) v_store(to + y * SIDE * pass.plane_stride, (vi32)column[y]);
        to += pass.plane_stride;
        OPAQUE(to);
      }
    }
  }
}

// 576 is 9 times 64, and 9 has an inverse modulo 2^32.
QK_INLINE vi32 divide_by_576(vu32 multiple) {
  enum { INVERSE_OF_9 = 0x38e38e39 };
  return (vi32)(multiple * INVERSE_OF_9) >> 6;
}

static inline void transform_sums(const qk_winograd_pass *given) {
  const qk_winograd_pass pass = *given;
  for (ptrdiff_t square = 0; square < pass.count; square++) {
    for (ptrdiff_t v = 0; v < pass.vectors; v++) {
      const char *from = pass.planes + square * pass.square_stride + v * VBYTES;
      char *to = pass.pixels + pass.positions[square] + v * VBYTES;
      vu32 line[SIDE], rows[SIDE][QK_WINOGRAD_RESULTS], column[QK_WINOGRAD_RESULTS];
      EACH_OF(y, SIDE) {
        EACH_OF(x, SIDE) line[x] = (vu32)v_load_once(from + x * pass.plane_stride);
        transform_sum_line(line, rows[y]);
        from += SIDE * pass.plane_stride;
        OPAQUE(from);
      }
      const vf32 factors = pass.factors ? (vf32)v_load(pass.factors + v * LANES) : v_float(1);
      const vi32 start = v_load(pass.starts + v * LANES);
      EACH_OF(x, QK_WINOGRAD_RESULTS) {
        EACH_OF(y, SIDE) line[y] = rows[y][x];
        transform_sum_line(line, column);
        EACH_OF(y, QK_WINOGRAD_RESULTS) {
          const vi32 sum = divide_by_576(column[y]) + start;
          v_store(to + y * pass.row_stride, pass.factors ? (vi32)(v_to_float(sum) * factors) : sum);
        }
        to += pass.pixel_stride;
        OPAQUE(to);
      }
    }
  }
}
