// Copies the inputs of a box into the stage, with an elementwise job, and pads them.
#include <string.h>

#include "plan.h"

enum { X_SLOT = 1, SCALE_SLOT = 2 };
enum { CHANNEL_LOOP, GROUP_LOOP, FIRST_PIXEL_LOOP, LOOPS = FIRST_PIXEL_LOOP + QK_PIXEL_AXES };

// The job has only types. Each piece of a box gives it loops and addresses.
void qk_build_load(const qk_conv_plan *plan, qk_graph *graph) {
  const qk_conv *conv = plan->conv;
  qk_type stage_type = plan->engine->type;
  qk_array x = {.type = conv->x.type, .swapped = conv->x.swapped};
  // Between int8 and uint8, subtracting the centre flips the top bit, which needs no wider lanes.
  const bool flips = plan->centre && qk_size(stage_type) == 1 && (x.type == QK_S8 || x.type == QK_U8);
  if (flips) x.type = stage_type = QK_U8;
  qk_graph_init(graph);
  graph->job.ndim = LOOPS;
  for (int loop = 0; loop < LOOPS; loop++) graph->job.shape[loop] = 1;
  graph->job.operands[0] = (qk_array){.type = stage_type};
  qk_value value = qk_graph_array(graph, &x);
  qk_value scale = QK_NO_VALUE;
  qk_value zero_point = QK_NO_VALUE;
  if (conv->lowers) {
    scale = qk_graph_array(graph, &(qk_array){.type = QK_F32});
    zero_point = qk_graph_integer(graph, -plan->centre);
  } else if (flips) {
    value = qk_graph_apply(graph, QK_STEP_xor, value, qk_graph_integer(graph, 0x80));
  } else if (plan->centre) {
    value = qk_graph_apply(graph, QK_STEP_sub, value, qk_graph_integer(graph, plan->centre));
  }
  qk_graph_store(graph, 0, qk_graph_convert(graph, value, stage_type, scale, zero_point));
  qk_graph_compile(graph, plan->one_thread.backend);
}

// A part of one axis of the stage. Its places from `first` up to `end` lie within the image, from `pixel` on.
typedef struct {
  ptrdiff_t start, first, end, stop;
  ptrdiff_t pixel, step;
} piece;

static ptrdiff_t piece_count(const qk_conv_plan *plan, int axis) {
  return plan->stage[axis].is_unfolded ? plan->conv->axes[axis].taps : 1;
}

// How many places, `step` pixels apart, come before the pixel at `distance`.
static ptrdiff_t places_before(ptrdiff_t distance, ptrdiff_t step, ptrdiff_t most) {
  if (distance <= 0) return 0;
  return QK_MIN(step == 1 ? distance : qk_ceil_div(distance, step), most);
}

static piece find_piece(const qk_conv_plan *plan, const qk_pixel_box *box, int axis, ptrdiff_t tap) {
  const qk_window_axis *window = &plan->conv->axes[axis];
  const bool is_unfolded = plan->stage[axis].is_unfolded;
  const ptrdiff_t length = is_unfolded ? plan->box.along[axis] : plan->stage[axis].length;
  const ptrdiff_t step = is_unfolded ? window->stride : 1;
  const ptrdiff_t origin = box->start.along[axis] * window->stride + tap * window->dilation - window->before;
  const ptrdiff_t skipped = places_before(-origin, step, length);
  return (piece){
      .start = tap * length,
      .first = tap * length + skipped,
      .end = tap * length + places_before(window->length - origin, step, length),
      .stop = (tap + 1) * length,
      .pixel = origin + skipped * step,
      .step = step,
  };
}

static void fill(char *to, ptrdiff_t bytes, qk_type type, int32_t value) {
  if (qk_size(type) == 1 || value == 0) {
    memset(to, value, bytes);
    return;
  }
  int16_t *words = (int16_t *)to;
  for (ptrdiff_t i = 0; i < bytes / 2; i++) words[i] = (int16_t)value;
}

static void pad_places(const qk_conv_task *task, int axis, ptrdiff_t first, ptrdiff_t end) {
  const qk_conv_plan *plan = task->plan;
  const qk_stage_axis *stage = &plan->stage[axis];
  if (first == end) return;
  ptrdiff_t repeats = 1;
  for (int outer = axis + 1; outer < QK_PIXEL_AXES; outer++) repeats *= plan->stage[outer].length;
  for (ptrdiff_t i = 0; i < repeats; i++) {
    char *to = task->stage + (i * stage->length + first) * stage->pixel_bytes;
    fill(to, (end - first) * stage->pixel_bytes, plan->engine->type, staged_zero(task));
  }
}

static void set_loop(qk_nest *nest, int loop, ptrdiff_t extent, ptrdiff_t stage_stride, ptrdiff_t x_stride) {
  ptrdiff_t *strides = qk_nest_strides(nest, loop);
  nest->extent[loop] = extent;
  strides[0] = stage_stride;
  strides[X_SLOT] = x_stride;
  if (nest->count > SCALE_SLOT) strides[SCALE_SLOT] = 0;
}

static void copy_pieces(const qk_conv_task *task, const qk_pixel_box *box, qk_pixels taps) {
  qk_conv_plan *plan = task->plan;
  const qk_conv *conv = plan->conv;
  const ptrdiff_t size = qk_size(plan->engine->type);
  const ptrdiff_t channel_stride = qk_stride(&conv->x, 0);
  qk_nest nest;
  qk_nest_place(&nest, plan->load, task->nest);
  nest.ndim = LOOPS;
  nest.base[0] = task->stage;
  nest.base[X_SLOT] = conv->x.data;
  if (conv->lowers) nest.base[SCALE_SLOT] = (char *)&conv->x_scales[task->image];
  if (plan->layout->method == QK_DEPTHWISE) {
    set_loop(&nest, CHANNEL_LOOP, plan->layout->group_pitch, size, 0);
  } else {
    set_loop(&nest, CHANNEL_LOOP, conv->filters.channels, size, channel_stride);
  }
  set_loop(&nest, GROUP_LOOP, conv->filters.groups, plan->layout->group_pitch * size,
           conv->filters.channels * channel_stride);
  EACH_AXIS {
    const piece part = find_piece(plan, box, axis, taps.along[axis]);
    const ptrdiff_t x_stride = qk_stride(&conv->x, 1 + axis);
    if (part.first == part.end) return;
    set_loop(&nest, FIRST_PIXEL_LOOP + axis, part.end - part.first, plan->stage[axis].pixel_bytes,
             part.step * x_stride);
    nest.base[0] += part.first * plan->stage[axis].pixel_bytes;
    nest.base[X_SLOT] += part.pixel * x_stride;
  }
  if (!qk_run_nest(&plan->one_thread, plan->load, &nest)) plan->out_of_memory = true;
}

const char *qk_stage_box(const qk_conv_task *task, const qk_pixel_box *box) {
  const qk_conv_plan *plan = task->plan;
  if (plan->reads_x) {
    const char *window = plan->conv->x.data;
    EACH_AXIS window += box->start.along[axis] * plan->stage[axis].result_bytes;
    return window;
  }
  qk_pixels pieces;
  EACH_AXIS {
    pieces.along[axis] = piece_count(plan, axis);
    for (ptrdiff_t tap = 0; tap < pieces.along[axis]; tap++) {
      const piece part = find_piece(plan, box, axis, tap);
      pad_places(task, axis, part.start, part.first);
      pad_places(task, axis, part.end, part.stop);
    }
  }
  qk_pixels taps = {0};
  do {
    copy_pieces(task, box, taps);
  } while (advance(&taps, ONE_PIXEL, pieces));
  return task->stage;
}
