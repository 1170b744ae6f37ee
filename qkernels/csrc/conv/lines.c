// Writes the weights in the order in which the tiles read them: by block, then by step, then by column.
#include <string.h>

#include "plan.h"

qk_filter_block qk_find_block(const qk_filter_layout *layout, ptrdiff_t index) {
  const qk_conv_engine *engine = layout->engine;
  const ptrdiff_t set = layout->sets == 1 ? 0 : index / layout->set_blocks;
  const ptrdiff_t first_vector = (index - set * layout->set_blocks) * layout->block_vectors;
  const ptrdiff_t set_end = QK_MIN((set + 1) * layout->set_columns, layout->columns);
  qk_filter_block block = {
      .first_column = set * layout->set_columns + first_vector * engine->lanes,
      .vectors = (int)QK_MIN(layout->block_vectors, layout->set_vectors - first_vector),
      .lines_offset = (set * layout->set_vectors + first_vector) * layout->steps * line_bytes(layout, 1),
  };
  block.columns = QK_MIN(block.vectors * engine->lanes, set_end - block.first_column);
  const ptrdiff_t first_input =
      layout->method == QK_DEPTHWISE ? block.first_column : set * layout->set_groups * layout->group_pitch;
  block.x_offset = first_input * qk_size(engine->type);
  return block;
}

// Depthwise, the inputs are interleaved within each 16 bytes, which leaves their channels in another order.
static ptrdiff_t lane_of_column(const qk_filter_layout *layout, ptrdiff_t column) {
  enum { PIECE_LANES = 4 };
  if (layout->method != QK_DEPTHWISE) return column;
  const ptrdiff_t lanes = layout->engine->lanes;
  const ptrdiff_t loaded = column % (layout->per_lane * lanes);  // its place in the vector of inputs
  const ptrdiff_t vector = loaded / PIECE_LANES % layout->per_lane;
  const ptrdiff_t piece = loaded / PIECE_LANES / layout->per_lane;
  return column - loaded + vector * lanes + piece * PIECE_LANES + loaded % PIECE_LANES;
}

static int32_t weight_at(const qk_filters *filters, ptrdiff_t filter, ptrdiff_t index) {
  const int32_t code = filters->is_signed ? (int8_t)filters->codes[index] : (uint8_t)filters->codes[index];
  return code - filters->zero_points[filter];
}

// Winograd's G, times 24, except that the last row is a quarter of that. The transform of the sums makes up for it.
static int32_t transformed_weight(const qk_filters *filters, ptrdiff_t filter, ptrdiff_t plane, ptrdiff_t channel) {
  static const int32_t G[QK_WINOGRAD_INPUTS][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                                   {1, 2, 4}, {1, -2, 4},   {0, 0, 6}};
  int32_t sum = 0;
  for (int tap = 0; tap < 9; tap++) {
    const int32_t factor = G[plane / QK_WINOGRAD_INPUTS][tap / 3] * G[plane % QK_WINOGRAD_INPUTS][tap % 3];
    sum += factor * weight_at(filters, filter, (filter * 9 + tap) * filters->channels + channel);
  }
  return sum;
}

static void write_weight(qk_type type, char *to, ptrdiff_t place, int32_t weight) {
  if (type == QK_F32) {
    ((float *)to)[place] = (float)weight;
  } else if (type == QK_S16) {
    ((int16_t *)to)[place] = (int16_t)weight;
  } else {
    to[place] = (char)weight;
  }
}

// Where in its first lane a filter's channels start.
static ptrdiff_t first_place(const qk_filter_layout *layout, ptrdiff_t column) {
  if (layout->method != QK_NARROW_GROUPS) return 0;
  return column * layout->set_groups / layout->set_columns * layout->run_length % layout->per_lane;
}

static void write_column(const qk_filters *filters, const qk_filter_layout *layout, qk_filter_block block,
                         ptrdiff_t column, char *lines) {
  const ptrdiff_t filter = (block.first_column + column) % filters->count;
  const ptrdiff_t lane = lane_of_column(layout, column);
  const ptrdiff_t stride = line_bytes(layout, block.vectors);
  const ptrdiff_t start = first_place(layout, column);
  char *first_step = lines + block.lines_offset + lane * layout->per_step * qk_size(layout->engine->type);
  for (ptrdiff_t run = 0; run < layout->runs; run++) {
    const ptrdiff_t run_start = (filter * layout->runs + run) * layout->run_length;
    char *step = first_step + run * layout->run_steps * stride;
    for (ptrdiff_t k = 0, place = start; k < layout->run_length; k++, place++) {
      if (place == layout->per_step) {
        step += stride;
        place = 0;
      }
      const int32_t weight = layout->method == QK_WINOGRAD ? transformed_weight(filters, filter, run, k)
                                                           : weight_at(filters, filter, run_start + k);
      const bool is_lone_tap = has_lone_tap(layout) && k == layout->run_length - 1;
      write_weight(layout->engine->type, step, is_lone_tap ? lane / layout->engine->lanes : place, weight);
    }
  }
}

void qk_write_lines(const qk_filters *filters, const qk_filter_layout *layout, char *lines) {
  for (ptrdiff_t index = 0; index < layout->sets * layout->set_blocks; index++) {
    const qk_filter_block block = qk_find_block(layout, index);
    for (ptrdiff_t column = 0; column < block.columns; column++) write_column(filters, layout, block, column, lines);
  }
}
