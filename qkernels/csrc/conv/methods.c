// Chooses the engine and the method of a convolution, which decide how its weights are laid out.
#include "plan.h"

enum { LARGEST_FOLD = 64 };

bool qk_has_long_sums(const qk_conv *conv) {
  if (qk_is_float(code_type(conv))) return false;
  EACH_AXIS if (qk_stride(&conv->bias, 1 + axis)) return true;
  return largest_sum(conv) > INT32_MAX;
}

static const qk_conv_engine *direct_engine(const qk_backend *backend, const qk_conv *conv) {
  if (qk_is_float(code_type(conv))) return backend->conv_floats;
  const bool has_bytes = backend->conv_bytes && qk_size(code_type(conv)) == 1 && conv->filters.fit_int8;
  return has_bytes ? backend->conv_bytes : backend->conv_words;
}

// The transforms give 64 times the sum, in int32, of inputs that are within 128 of zero.
static bool is_winograd_exact(const qk_conv *conv) {
  enum { NORM_LIMIT = (1 << 25) / 128 };
  const qk_filters *filters = &conv->filters;
  for (int axis = 0; axis < 2; axis++) {
    const qk_window_axis *window = &conv->axes[axis];
    if (window->taps != 3 || window->stride != 1 || window->dilation != 1) return false;
  }
  const bool has_bytes = qk_size(code_type(conv)) == 1 && !qk_is_float(code_type(conv)) && filters->fit_int8;
  return has_bytes && conv->axes[2].taps == 1 && filters->groups == 1 && filters->largest_norm < NORM_LIMIT &&
         !qk_has_long_sums(conv);
}

// It takes a quarter of the products, but in words, and its weights are eight times as large.
static bool does_winograd_pay(const qk_runtime *runtime, const qk_conv *conv, const qk_conv_engine *direct) {
  const double transform_nanoseconds = 20;  // of one vector of one square
  const double least_gain = 1.15;
  const qk_conv_engine *words = runtime->backend->conv_words;
  const qk_pixels square = {{QK_WINOGRAD_RESULTS, QK_WINOGRAD_RESULTS, 1, 1}};
  const double squares = (double)product_of(divided_up(result_extents(conv), square));
  const double input_vectors = (double)qk_ceil_div(conv->filters.channels, 2 * words->lanes);
  const double result_vectors = (double)qk_ceil_div(conv->filters.count, words->lanes);
  const double pairs = (double)conv->filters.channels * result_vectors * words->lanes;
  const double multiplying = squares * QK_WINOGRAD_PLANES * pairs / words->products_per_nanosecond;
  const double reading = QK_WINOGRAD_PLANES * pairs * sizeof(int16_t) / runtime->tuning->weight_bytes_per_nanosecond;
  const double transforming = squares * (input_vectors + result_vectors) * transform_nanoseconds;
  const double directly = (double)product_of(result_extents(conv)) * 9 * pairs / direct->products_per_nanosecond;
  return least_gain * (QK_MAX(multiplying, 2 * reading) + transforming) < directly;
}

// The most lanes that a group's channels touch, wherever in a lane they start.
static ptrdiff_t group_lanes(const qk_filters *filters, const qk_conv_engine *engine) {
  const ptrdiff_t bytes = filters->channels * qk_size(engine->type);
  const ptrdiff_t latest_start = bytes % 2 ? 3 : bytes % TOTAL_BYTES;
  return qk_ceil_div(latest_start + bytes, TOTAL_BYTES);
}

static qk_conv_method direct_method(const qk_filters *filters, const qk_conv_engine *engine) {
  const ptrdiff_t group_filters = filters->count / filters->groups;
  const ptrdiff_t lanes = group_lanes(filters, engine);
  const bool fill_a_quarter = 4 * group_filters <= engine->lanes;
  if (filters->channels == 1 && (filters->groups > 1 || fill_a_quarter)) return QK_DEPTHWISE;
  if (filters->groups > 1 && 2 * group_filters <= engine->lanes && 2 * lanes <= engine->lanes) return QK_NARROW_GROUPS;
  // A run is padded with weights of 0, which would not stop a neighbour's NaN.
  const bool can_pad = engine->type != QK_F32 || filters->channels % engine->lanes == 0;
  return fill_a_quarter && 2 * lanes >= engine->lanes && can_pad ? QK_FEW_FILTERS : QK_DENSE_WINDOWS;
}

// The fold that wastes the fewest lanes. With a stride, it needs an unfolded stage, and so must gain more.
static ptrdiff_t choose_fold(const qk_conv *conv, const qk_conv_engine *engine) {
  const ptrdiff_t block = QK_WINDOW_VECTORS * engine->lanes;
  const qk_window_axis *width = &conv->axes[0];
  ptrdiff_t best = 1;
  double cost_to_beat = (double)width->results * (double)qk_round_up(conv->filters.count, block);
  cost_to_beat *= width->stride == 1 ? 0.95 : 0.6;
  for (ptrdiff_t fold = 2; fold <= LARGEST_FOLD; fold *= 2) {
    const double cost = (double)qk_ceil_div(width->results, fold) * qk_round_up(fold * conv->filters.count, block);
    if (cost >= cost_to_beat) continue;
    best = fold;
    cost_to_beat = 0.95 * cost;
  }
  return best;
}

static void lay_out_runs(qk_filter_layout *layout, const qk_conv *conv) {
  const qk_filters *filters = &conv->filters;
  const ptrdiff_t taps = product_of(tap_extents(conv));
  layout->per_lane = TOTAL_BYTES / qk_size(layout->engine->type);
  layout->per_step = layout->per_lane * (layout->method == QK_FEW_FILTERS ? layout->engine->lanes : 1);
  layout->line_vectors = layout->method == QK_FEW_FILTERS && filters->count > filters->groups ? QK_WINDOW_VECTORS : 1;
  // A first layer's three channels would waste a part of each step, so a row of its taps makes one run.
  const bool has_adjacent_taps = filters->groups == 1 && conv->axes[0].dilation == 1 && layout->method != QK_WINOGRAD;
  const bool joins_taps = has_adjacent_taps && filters->channels % layout->per_step;
  layout->taps_per_run = layout->method == QK_DEPTHWISE ? taps : joins_taps ? conv->axes[0].taps : 1;
  layout->runs = layout->method == QK_WINOGRAD ? QK_WINOGRAD_PLANES : taps / layout->taps_per_run;
  layout->run_length = layout->taps_per_run * filters->channels;
  layout->run_steps = qk_ceil_div(layout->run_length, layout->per_step);
  if (layout->method == QK_NARROW_GROUPS) layout->run_steps = group_lanes(filters, layout->engine);
  layout->steps = layout->runs * layout->run_steps;
}

static void lay_out_columns(qk_filter_layout *layout, const qk_filters *filters) {
  const qk_conv_engine *engine = layout->engine;
  const ptrdiff_t group_filters = filters->count / filters->groups;
  layout->set_groups = 1;
  layout->group_pitch = filters->channels;
  if (layout->method == QK_NARROW_GROUPS) {
    layout->set_groups = engine->lanes / QK_MAX(group_filters, layout->run_steps);
  } else if (layout->method == QK_DEPTHWISE) {
    layout->set_groups = filters->groups;
    layout->group_pitch = group_filters;  // each filter gets a copy of its channel
  }
  layout->columns = layout->fold * filters->count;
  layout->sets = qk_ceil_div(filters->groups, layout->set_groups);
  layout->set_columns = layout->fold * layout->set_groups * group_filters;
  layout->set_vectors = qk_ceil_div(layout->set_columns, engine->lanes);
  if (layout->method == QK_DEPTHWISE) layout->set_vectors = qk_round_up(layout->set_vectors, QK_WINDOW_VECTORS);
  const int most_vectors = layout->method == QK_DEPTHWISE ? QK_WINDOW_VECTORS : engine->most_vectors;
  layout->set_blocks = qk_ceil_div(layout->set_vectors, most_vectors);
  layout->block_vectors = qk_ceil_div(layout->set_vectors, layout->set_blocks);
}

qk_filter_layout qk_lay_out_filters(const qk_runtime *runtime, const qk_conv *conv) {
  qk_filter_layout layout = {.engine = direct_engine(runtime->backend, conv), .fold = 1};
  layout.method = direct_method(&conv->filters, layout.engine);
  if (layout.method == QK_DENSE_WINDOWS && is_winograd_exact(conv) && does_winograd_pay(runtime, conv, layout.engine)) {
    layout.engine = runtime->backend->conv_words;
    layout.method = QK_WINOGRAD;
  }
  if (layout.method == QK_DEPTHWISE) layout.fold = choose_fold(conv, layout.engine);
  lay_out_runs(&layout, conv);
  lay_out_columns(&layout, &conv->filters);
  layout.bytes = layout.sets * layout.set_vectors * layout.steps * line_bytes(&layout, 1);
  return layout;
}
