// What is settled once per convolution, and what a task has to work with.
//
// The result's pixels are cut into boxes, and a box into chunks. A task stages the inputs of one box. It then
// multiplies each chunk by each strip of columns, and passes those totals through the chain while they are still
// cached. A position is the pixels that a tile takes as one row: one pixel, a depthwise fold, or a Winograd square.
#pragma once
#include <stdatomic.h>

#include "qkernels/conv.h"

enum { TOTAL_BYTES = 4, MOST_LANES = 16 };

#define EACH_AXIS for (int axis = 0; axis < QK_PIXEL_AXES; axis++)

typedef struct {
  ptrdiff_t along[QK_PIXEL_AXES];
} qk_pixels;

typedef struct {
  qk_pixels start, extent;
} qk_pixel_box;

// The columns that one call of a tile kernel takes.
typedef struct {
  ptrdiff_t first_column, columns;
  int vectors;
  ptrdiff_t x_offset, lines_offset;
} qk_filter_block;

// One axis of the stage. Usually it is a piece of the padded image. Where the windows skip most of that, it is
// "unfolded": each tap has a piece of its own, with just the pixels that it reads.
typedef struct {
  bool is_unfolded;
  ptrdiff_t length;
  ptrdiff_t pixel_bytes, result_bytes, tap_bytes;  // from one to the next
} qk_stage_axis;

typedef struct {
  const qk_conv *conv;
  const qk_filter_layout *layout;
  const qk_conv_engine *engine;
  const char *lines;
  qk_runtime one_thread;
  int32_t centre;      // the stage holds x less this
  bool has_long_sums;  // they could leave int32, or the bias varies from pixel to pixel
  bool has_many_weights;
  bool reads_x;  // there is no stage
  bool has_plain_chain;
  bool stores_codes;  // the tiles do the chain's work, and there are no totals
  qk_byte_store codes;

  qk_pixels position, box, chunk;
  ptrdiff_t chunk_positions;
  qk_stage_axis stage[QK_PIXEL_AXES];
  ptrdiff_t stage_bytes;
  ptrdiff_t blocks, strip_blocks, strips;
  ptrdiff_t position_bytes;  // in the totals
  qk_pixels totals_strides;
  ptrdiff_t totals_bytes;
  ptrdiff_t boxes, parts;  // a task takes one box, and a part of the strips
  double nanoseconds;
  int threads;

  // The rest is set by the driver.
  const qk_job *load;
  ptrdiff_t *positions, *offsets;
  qk_filter_block *block_list;
  int32_t selection[MOST_LANES];           // for narrow groups
  ptrdiff_t *square_rows, *square_totals;  // for Winograd: from a plane, and from the totals, to each square
  ptrdiff_t input_plane_bytes, sum_plane_bytes;
  char *workspaces;
  ptrdiff_t workspace_bytes;
  atomic_bool out_of_memory;
} qk_conv_plan;

typedef struct {
  qk_conv_plan *plan;
  ptrdiff_t image;  // whose parameters apply
  // The thread's memory.
  ptrdiff_t *tabulated_image;
  int32_t *starts;
  float *factors;
  char *stage, *totals;
  int64_t *long_totals;
  char *input_planes, *sum_planes;
  void *nest;
} qk_conv_task;

// A chunk by a strip.
typedef struct {
  qk_pixel_box pixels;
  ptrdiff_t positions;
  const char *x;  // the window of its first pixel
  char *result;   // that pixel
  ptrdiff_t first_block, blocks;
  ptrdiff_t first_column, columns;
} qk_conv_piece;

qk_filter_block qk_find_block(const qk_filter_layout *layout, ptrdiff_t index);
void qk_make_conv_plan(qk_conv_plan *plan, const qk_runtime *runtime);

void qk_build_load(const qk_conv_plan *plan, qk_graph *graph);
// Returns the window of the box's first pixel.
const char *qk_stage_box(const qk_conv_task *task, const qk_pixel_box *box);

void qk_transform_chunk(const qk_conv_task *task, const qk_conv_piece *piece);
void qk_multiply_piece(const qk_conv_task *task, const qk_conv_piece *piece);
void qk_finish_long_piece(const qk_conv_task *task, const qk_conv_piece *piece);
void qk_finish_piece(const qk_conv_task *task, const qk_conv_piece *piece);

QK_INLINE ptrdiff_t product_of(qk_pixels extents) {
  ptrdiff_t product = 1;
  EACH_AXIS product *= extents.along[axis];
  return product;
}

QK_INLINE qk_pixels divided_up(qk_pixels extents, qk_pixels unit) {
  EACH_AXIS extents.along[axis] = qk_ceil_div(extents.along[axis], unit.along[axis]);
  return extents;
}

// Counts through a box, with the first axis fastest. Returns false once it is back at the start.
QK_INLINE bool advance(qk_pixels *at, qk_pixels step, qk_pixels end) {
  EACH_AXIS {
    at->along[axis] += step.along[axis];
    if (at->along[axis] < end.along[axis]) return true;
    at->along[axis] = 0;
  }
  return false;
}

static const qk_pixels ONE_PIXEL = {{1, 1, 1, 1}};

QK_INLINE ptrdiff_t offset_of(qk_pixels at, qk_pixels strides) {
  ptrdiff_t offset = 0;
  EACH_AXIS offset += at.along[axis] * strides.along[axis];
  return offset;
}

// Of an array whose last axis is the channels.
QK_INLINE qk_pixels pixel_strides(const qk_array *array) {
  qk_pixels strides;
  EACH_AXIS strides.along[axis] = qk_stride(array, 1 + axis);
  return strides;
}

QK_INLINE qk_pixels result_extents(const qk_conv *conv) {
  qk_pixels extents;
  EACH_AXIS extents.along[axis] = conv->axes[axis].results;
  return extents;
}

QK_INLINE qk_pixels tap_extents(const qk_conv *conv) {
  qk_pixels extents;
  EACH_AXIS extents.along[axis] = conv->axes[axis].taps;
  return extents;
}

QK_INLINE ptrdiff_t vector_bytes(const qk_conv_engine *engine) { return engine->lanes * TOTAL_BYTES; }
QK_INLINE ptrdiff_t line_bytes(const qk_filter_layout *layout, int vectors) {
  return vectors * layout->line_vectors * vector_bytes(layout->engine);
}
QK_INLINE const qk_job *chain_of(const qk_conv *conv) { return &conv->graph->job; }
QK_INLINE bool gives_floats(const qk_conv *conv) { return chain_of(conv)->operands[QK_PRODUCT_SLOT].type == QK_F32; }
QK_INLINE qk_type code_type(const qk_conv *conv) { return conv->lowers ? QK_S8 : conv->x.type; }

// Whether the last step of a depthwise filter has just one of its four taps.
QK_INLINE bool has_lone_tap(const qk_filter_layout *layout) {
  return layout->method == QK_DEPTHWISE && layout->per_lane == 4 && layout->run_length % 4 == 1;
}

// The zero point of the stage, which is also its padding.
QK_INLINE int32_t staged_zero(const qk_conv_task *task) {
  return task->plan->conv->x_zero_points[task->image] - task->plan->centre;
}

// No sum of a filter, with its bias, is further from 0.
QK_INLINE int64_t largest_sum(const qk_conv *conv) {
  const qk_range codes = qk_type_range(code_type(conv));
  const int64_t zero_point = conv->varies_by_image ? codes.low : conv->x_zero_points[0];
  return QK_MAX(codes.high - zero_point, zero_point - codes.low) * conv->filters.largest_norm + conv->largest_bias;
}

bool qk_has_long_sums(const qk_conv *conv);
