// Cuts a convolution into boxes, chunks and strips, and shapes its stage and its totals.
#include "plan.h"

#include <math.h>

enum {
  FEWEST_CHUNK_POSITIONS = 4 * QK_WINDOW_ROWS,
  MOST_SQUARES = 64,  // of a chunk; each has 36 rows of inputs and of sums
  FEWEST_SQUARES = 28,
};

static int32_t centre_of(qk_type codes, qk_type stage) {
  if (stage == QK_U8) return (int32_t)qk_type_range(codes).low;
  return stage != QK_F32 && codes == QK_U8 ? 128 : 0;
}

static ptrdiff_t folded_length(const qk_window_axis *window, ptrdiff_t results) {
  return (results - 1) * window->stride + (window->taps - 1) * window->dilation + 1;
}

static bool unfolds(const qk_conv_plan *plan, int axis, ptrdiff_t results) {
  const qk_window_axis *window = &plan->conv->axes[axis];
  const qk_filter_layout *layout = plan->layout;
  if (window->taps == 1) return true;
  if (axis == 0 && layout->method != QK_DEPTHWISE && layout->taps_per_run > 1) return false;
  if (axis == 0 && layout->fold > 1) return window->stride > 1 || window->dilation > 2 * results;
  return 2 * (double)results * (double)window->taps <= (double)folded_length(window, results);
}

static ptrdiff_t stage_length(const qk_conv_plan *plan, int axis, ptrdiff_t results) {
  const qk_window_axis *window = &plan->conv->axes[axis];
  return unfolds(plan, axis, results) ? results * window->taps : folded_length(window, results);
}

static ptrdiff_t staged_pixel_bytes(const qk_conv_plan *plan) {
  return plan->conv->filters.groups * plan->layout->group_pitch * qk_size(plan->engine->type);
}

typedef struct {
  ptrdiff_t positions;
  double stage_bytes;
} budget;

static double stage_bytes_for(const qk_conv_plan *plan, qk_pixels positions) {
  double bytes = (double)staged_pixel_bytes(plan);
  EACH_AXIS bytes *= (double)stage_length(plan, axis, positions.along[axis] * plan->position.along[axis]);
  return bytes;
}

static bool fits(const qk_conv_plan *plan, qk_pixels positions, budget most) {
  return product_of(positions) <= most.positions && stage_bytes_for(plan, positions) <= most.stage_bytes;
}

// A stage should stay cached. But neighbouring boxes stage their overlap twice, so tall windows need more room.
static double stage_budget(const qk_conv_plan *plan, const qk_tuning *tuning, qk_pixels positions) {
  const qk_pixels one_row = {{positions.along[0], 1, 1, 1}};
  const qk_pixels one_plane = {{positions.along[0], positions.along[1], 1, 1}};
  const double wanted = 3 * stage_bytes_for(plan, plan->conv->axes[2].taps > 1 ? one_plane : one_row);
  return QK_MAX(tuning->l2_bytes / 4, QK_MIN(wanted, tuning->lowered_bytes / 2));
}

// The largest part of `whole` that fits, in pixels: all of the first axes, an even share of the next, and one position
// along the rest.
static qk_pixels cut(const qk_conv_plan *plan, qk_pixels whole, budget most) {
  const qk_pixels all = divided_up(whole, plan->position);
  qk_pixels part = all;
  for (int axis = QK_PIXEL_AXES - 1; axis >= 0; axis--) {
    if (all.along[axis] == 1) continue;
    if (fits(plan, part, most)) break;
    part.along[axis] = 1;
    if (!fits(plan, part, most)) continue;
    ptrdiff_t fitting = 1;
    for (ptrdiff_t too_many = all.along[axis]; too_many - fitting > 1;) {
      part.along[axis] = (fitting + too_many) / 2;
      *(fits(plan, part, most) ? &fitting : &too_many) = part.along[axis];
    }
    part.along[axis] = qk_ceil_div(all.along[axis], qk_ceil_div(all.along[axis], fitting));
    break;
  }
  EACH_AXIS part.along[axis] *= plan->position.along[axis];
  return part;
}

// Whether the tiles could read x as if it were the stage, without going past a pixel's last channel.
static bool can_read_x(const qk_conv_plan *plan) {
  const qk_conv *conv = plan->conv;
  const qk_array *x = &conv->x;
  EACH_AXIS {
    const qk_window_axis *window = &conv->axes[axis];
    if (window->before || folded_length(window, window->results) > window->length) return false;
  }
  const bool is_staged_form = x->type == plan->engine->type && !x->swapped && qk_stride(x, 0) == qk_size(x->type);
  const bool reads_only_runs = plan->layout->method == QK_DENSE_WINDOWS || plan->layout->method == QK_FEW_FILTERS;
  return is_staged_form && reads_only_runs && conv->filters.channels % plan->layout->per_step == 0;
}

static void shape_stage(qk_conv_plan *plan) {
  ptrdiff_t bytes = staged_pixel_bytes(plan);
  EACH_AXIS {
    const qk_window_axis *window = &plan->conv->axes[axis];
    const ptrdiff_t results = plan->box.along[axis];
    qk_stage_axis *stage = &plan->stage[axis];
    stage->is_unfolded = !plan->reads_x && unfolds(plan, axis, results);
    stage->length = stage_length(plan, axis, results);
    stage->pixel_bytes = plan->reads_x ? qk_stride(&plan->conv->x, 1 + axis) : bytes;
    stage->result_bytes = stage->pixel_bytes * (stage->is_unfolded ? 1 : window->stride);
    stage->tap_bytes = stage->pixel_bytes * (stage->is_unfolded ? results : window->dilation);
    bytes *= stage->length;
  }
  const ptrdiff_t overread = QK_WINDOW_VECTORS * vector_bytes(plan->engine);
  plan->stage_bytes = plan->reads_x ? 0 : bytes + overread;
}

// Few weights stay cached, so a chunk takes all the columns, and its totals fit the first-level cache. Many are read
// once for as many positions as possible.
static void cut_pixels(qk_conv_plan *plan, const qk_tuning *tuning) {
  const qk_conv *conv = plan->conv;
  const bool is_winograd = plan->layout->method == QK_WINOGRAD;
  qk_pixels whole = result_extents(conv);
  const ptrdiff_t positions = product_of(divided_up(whole, plan->position));
  if (conv->varies_by_image) whole.along[conv->image_axis] = 1;
  budget box = {qk_ceil_div(positions, qk_tasks_for(tuning, plan->threads, plan->nanoseconds)),
                stage_budget(plan, tuning, divided_up(whole, plan->position))};
  budget chunk = {tuning->l1_bytes / 2 / (plan->layout->columns * TOTAL_BYTES), INFINITY};
  chunk.positions = is_winograd ? FEWEST_SQUARES : QK_MAX(chunk.positions, FEWEST_CHUNK_POSITIONS);
  if (plan->stores_codes) chunk.positions = tuning->block_rows;
  if (plan->has_many_weights) {
    chunk.positions = is_winograd ? MOST_SQUARES : tuning->block_rows;
    box = (budget){chunk.positions, tuning->lowered_bytes / 4};
  }
  if (is_winograd) {
    const ptrdiff_t square_bytes = QK_WINOGRAD_PLANES * (staged_pixel_bytes(plan) + vector_bytes(plan->engine));
    chunk.positions = QK_MIN(chunk.positions, tuning->lowered_bytes / 2 / square_bytes);
    box.positions = QK_MAX(box.positions, QK_MIN(chunk.positions, qk_ceil_div(positions, plan->threads)));
  }
  if (plan->reads_x) box.stage_bytes = INFINITY;
  plan->box = cut(plan, whole, box);
  plan->chunk = cut(plan, plan->box, chunk);
  plan->chunk_positions = product_of(divided_up(plan->chunk, plan->position));
  plan->boxes = product_of(divided_up(result_extents(conv), plan->box));
}

static void cut_columns(qk_conv_plan *plan, const qk_tuning *tuning) {
  const qk_filter_layout *layout = plan->layout;
  const ptrdiff_t block_columns = layout->block_vectors * plan->engine->lanes;
  const ptrdiff_t most_columns =
      QK_MIN(tuning->strip_columns, tuning->l2_bytes / 4 / TOTAL_BYTES / product_of(plan->chunk));
  const ptrdiff_t wanted_parts = plan->boxes < 4 * plan->threads && plan->boxes % plan->threads ? plan->threads : 1;
  plan->blocks = layout->sets * layout->set_blocks;
  const ptrdiff_t strips = qk_ceil_div(plan->blocks, QK_MAX(1, most_columns / block_columns));
  // The columns of a fold belong to several pixels, so the chain needs them all.
  plan->strip_blocks = layout->fold > 1 ? plan->blocks : qk_ceil_div(plan->blocks, qk_round_up(strips, wanted_parts));
  plan->strips = qk_ceil_div(plan->blocks, plan->strip_blocks);
  plan->parts = QK_MIN(wanted_parts, plan->strips);
}

// A tile writes whole vectors. Rows of totals can still be dense if only their last block writes too much, because that
// block goes first.
static void shape_totals(qk_conv_plan *plan) {
  const qk_filter_layout *layout = plan->layout;
  const ptrdiff_t strip_bytes = plan->strip_blocks * layout->block_vectors * vector_bytes(plan->engine);
  const bool has_whole_vectors = layout->set_columns % plan->engine->lanes == 0;
  const bool can_be_dense = has_whole_vectors || (layout->sets == 1 && layout->method != QK_WINOGRAD);
  plan->position_bytes = plan->strips == 1 && can_be_dense ? layout->columns * TOTAL_BYTES : strip_bytes;
  ptrdiff_t bytes = plan->position_bytes / layout->fold;
  EACH_AXIS {
    plan->totals_strides.along[axis] = bytes;
    bytes *= plan->chunk.along[axis];
  }
  plan->totals_bytes = plan->stores_codes ? 0 : bytes + QK_WINDOW_VECTORS * vector_bytes(plan->engine);
}

// Whether the chain reads nothing but the totals, and writes a dense result of their shape.
static bool has_plain_chain(const qk_conv *conv) {
  const qk_job *chain = chain_of(conv);
  const qk_array *result = &chain->operands[0];
  return chain->count == 2 && !chain->scratch_bytes && !result->swapped && qk_is_c_contiguous(chain, result);
}

// The tiles round and divide without the guards that values beyond these limits would need.
static bool can_store_codes(qk_conv_plan *plan) {
  const qk_conv *conv = plan->conv;
  const bool has_whole_positions =
      plan->layout->method != QK_WINOGRAD && conv->axes[0].results % plan->layout->fold == 0;
  const bool has_short_integers = plan->engine->type != QK_F32 && !plan->has_long_sums;
  if (!plan->has_plain_chain || !has_whole_positions || !has_short_integers) return false;
  if (!qk_graph_only_quantizes(conv->graph, QK_PRODUCT_SLOT, &plan->codes)) return false;
  float x_scale = 0;
  for (ptrdiff_t image = 0; image < (conv->varies_by_image ? conv->axes[conv->image_axis].length : 1); image++)
    x_scale = QK_MAX(x_scale, fabsf(conv->x_scales[image]));
  const double largest_code =
      (double)(largest_sum(conv) + 1) * x_scale * conv->filters.largest_scale / plan->codes.scale;
  return largest_code < 0x1p30 && plan->codes.scale > 0x1p-40f && plan->codes.scale < 0x1p40f;
}

void qk_make_conv_plan(qk_conv_plan *plan, const qk_runtime *runtime) {
  enum { STEPS_OF_OVERHEAD = 8 };
  const qk_conv *conv = plan->conv;
  const qk_filter_layout *layout = plan->layout;
  plan->engine = layout->engine;
  plan->centre = centre_of(code_type(conv), plan->engine->type);
  plan->has_long_sums = qk_has_long_sums(conv);
  plan->has_many_weights = layout->bytes > runtime->tuning->l2_bytes / 3 && layout->method != QK_DEPTHWISE;
  plan->has_plain_chain = has_plain_chain(conv);
  plan->stores_codes = can_store_codes(plan);
  plan->reads_x = can_read_x(plan);
  plan->position = (qk_pixels){{layout->fold, 1, 1, 1}};
  if (layout->method == QK_WINOGRAD) plan->position = (qk_pixels){{QK_WINOGRAD_RESULTS, QK_WINOGRAD_RESULTS, 1, 1}};

  const double lanes = (double)product_of(divided_up(result_extents(conv), plan->position)) *
                       (double)(layout->sets * layout->set_vectors * plan->engine->lanes);
  plan->nanoseconds = lanes * (double)(layout->steps * layout->line_vectors + STEPS_OF_OVERHEAD) * layout->per_lane /
                      plan->engine->products_per_nanosecond;
  plan->threads = qk_threads_for(runtime, plan->nanoseconds);
  cut_pixels(plan, runtime->tuning);
  cut_columns(plan, runtime->tuning);
  shape_stage(plan);
  shape_totals(plan);
}
