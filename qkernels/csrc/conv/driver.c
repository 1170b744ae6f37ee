// Runs a convolution's tasks, each in the workspace of its thread.
#include <stdlib.h>
#include <string.h>

#include "plan.h"

static void *take_lines(char **next, ptrdiff_t bytes) { return qk_take(next, qk_round_up(bytes, QK_LINE)); }

// The tiles read whole vectors of these tables.
static ptrdiff_t table_length(const qk_conv_plan *plan) {
  return plan->layout->columns + QK_WINDOW_VECTORS * plan->engine->lanes;
}

// Shares out a thread's memory, and returns its end.
static char *lay_out_workspace(qk_conv_task *task, qk_conv_plan *plan, char *next) {
  const ptrdiff_t load_bytes = plan->load ? qk_nest_bytes(plan->load) : 0;
  task->plan = plan;
  task->tabulated_image = take_lines(&next, sizeof(ptrdiff_t));
  task->starts = take_lines(&next, table_length(plan) * sizeof(int32_t));
  task->factors = take_lines(&next, table_length(plan) * sizeof(float));
  task->nest = take_lines(&next, QK_MAX(load_bytes, qk_nest_bytes(chain_of(plan->conv))));
  task->totals = take_lines(&next, plan->totals_bytes);
  task->long_totals = take_lines(&next, plan->has_long_sums ? 2 * plan->totals_bytes : 0);
  task->input_planes = take_lines(&next, QK_WINOGRAD_PLANES * plan->input_plane_bytes);
  task->sum_planes = take_lines(&next, QK_WINOGRAD_PLANES * plan->sum_plane_bytes);
  task->stage = take_lines(&next, plan->stage_bytes);
  return next;
}

// Each sum starts from its bias, less what the stage's zero point adds to it. Both may wrap, as the sum does.
static void tabulate(const qk_conv_task *task) {
  const qk_conv_plan *plan = task->plan;
  const qk_conv *conv = plan->conv;
  const qk_filters filters = conv->filters;
  const int32_t zero_point = staged_zero(task);
  const float x_scale = conv->x_scales[task->image];
  const ptrdiff_t bias_step = qk_stride(&conv->bias, 0);
  int32_t *restrict starts = task->starts;
  float *restrict factors = task->factors;
  if (bias_step == sizeof *starts) {
    memcpy(starts, conv->bias.data, filters.count * sizeof *starts);
  } else {
    for (ptrdiff_t i = 0; i < filters.count; i++)
      starts[i] = conv->bias.data ? qk_int32_at(conv->bias.data + i * bias_step) : 0;
  }
  for (ptrdiff_t i = 0; zero_point && i < filters.count; i++) starts[i] -= zero_point * (int32_t)filters.sums[i];
  for (ptrdiff_t i = 0; i < filters.count; i++) factors[i] = filters.scales ? x_scale * filters.scales[i] : x_scale;
  for (ptrdiff_t done = filters.count; done < table_length(plan); done *= 2) {  // for the pixels of a fold
    const ptrdiff_t bytes = QK_MIN(done, table_length(plan) - done) * TOTAL_BYTES;
    memcpy(starts + done, starts, bytes);
    memcpy(factors + done, factors, bytes);
  }
  *task->tabulated_image = task->image;
}

static void run_strip(const qk_conv_task *task, qk_conv_piece *piece, ptrdiff_t strip) {
  const qk_conv_plan *plan = task->plan;
  piece->first_block = strip * plan->strip_blocks;
  piece->blocks = QK_MIN(plan->strip_blocks, plan->blocks - piece->first_block);
  const qk_filter_block last = plan->block_list[piece->first_block + piece->blocks - 1];
  piece->first_column = plan->block_list[piece->first_block].first_column;
  piece->columns = QK_MIN(last.first_column + last.columns, plan->conv->filters.count) - piece->first_column;
  qk_multiply_piece(task, piece);
  if (!plan->stores_codes) qk_finish_piece(task, piece);
}

static qk_pixel_box find_box(const qk_conv_plan *plan, ptrdiff_t index) {
  qk_pixel_box box;
  EACH_AXIS {
    const ptrdiff_t results = plan->conv->axes[axis].results;
    const ptrdiff_t count = qk_ceil_div(results, plan->box.along[axis]);
    box.start.along[axis] = index % count * plan->box.along[axis];
    box.extent.along[axis] = QK_MIN(plan->box.along[axis], results - box.start.along[axis]);
    index /= count;
  }
  return box;
}

static void run_task(void *context, ptrdiff_t index, int worker) {
  qk_conv_plan *plan = context;
  const qk_pixel_box box = find_box(plan, index / plan->parts);
  const ptrdiff_t part = index % plan->parts;
  qk_conv_task task;
  lay_out_workspace(&task, plan, plan->workspaces + worker * plan->workspace_bytes);
  task.image = plan->conv->varies_by_image ? box.start.along[plan->conv->image_axis] : 0;
  if (*task.tabulated_image != task.image) tabulate(&task);
  const char *x = qk_stage_box(&task, &box);
  const ptrdiff_t first_strip = plan->strips * part / plan->parts;
  const ptrdiff_t end_strip = plan->strips * (part + 1) / plan->parts;
  const qk_array *result = &chain_of(plan->conv)->operands[0];
  const qk_pixels result_strides = pixel_strides(result);
  qk_pixels at = {0};
  do {
    qk_conv_piece piece = {.x = x};
    EACH_AXIS {
      piece.pixels.start.along[axis] = box.start.along[axis] + at.along[axis];
      piece.pixels.extent.along[axis] = QK_MIN(plan->chunk.along[axis], box.extent.along[axis] - at.along[axis]);
      piece.x += at.along[axis] * plan->stage[axis].result_bytes;
    }
    piece.result = result->data + offset_of(piece.pixels.start, result_strides);
    piece.positions = product_of(divided_up(piece.pixels.extent, plan->position));
    if (plan->layout->method == QK_WINOGRAD) qk_transform_chunk(&task, &piece);
    for (ptrdiff_t strip = first_strip; strip < end_strip; strip++) run_strip(&task, &piece, strip);
  } while (advance(&at, plan->chunk, box.extent));
}

// A chunk at the edge is shorter only along the axis where it was cut, so it uses the first part of this list.
static void list_positions(const qk_conv_plan *plan, qk_pixels strides, ptrdiff_t *to) {
  const qk_pixels counts = divided_up(plan->chunk, plan->position);
  ptrdiff_t listed = 1;
  to[0] = 0;
  EACH_AXIS {
    const ptrdiff_t stride = strides.along[axis] * plan->position.along[axis];
    for (ptrdiff_t step = 1; step < counts.along[axis]; step++)
      for (ptrdiff_t i = 0; i < listed; i++) to[step * listed + i] = to[i] + step * stride;
    listed *= counts.along[axis];
  }
}

static ptrdiff_t offset_count(const qk_filter_layout *layout) {
  return layout->steps * (layout->method == QK_DEPTHWISE ? layout->per_lane : 1);
}

static void list_offsets(const qk_conv_plan *plan) {
  const qk_filter_layout *layout = plan->layout;
  const bool is_depthwise = layout->method == QK_DEPTHWISE;
  const ptrdiff_t per_run = is_depthwise ? 1 : layout->run_steps;
  const ptrdiff_t step_bytes = layout->per_step * qk_size(plan->engine->type);
  const qk_pixels run = {{is_depthwise ? 1 : layout->taps_per_run, 1, 1, 1}};
  qk_pixels strides;
  EACH_AXIS strides.along[axis] = plan->stage[axis].tap_bytes;
  ptrdiff_t *to = plan->offsets;
  qk_pixels tap = {0};
  do {
    const ptrdiff_t start = offset_of(tap, strides);
    for (ptrdiff_t i = 0; i < per_run; i++) *to++ = start + i * step_bytes;
  } while (layout->method != QK_WINOGRAD && advance(&tap, run, tap_extents(plan->conv)));
  while (is_depthwise && to < plan->offsets + offset_count(layout)) *to++ = 0;  // these meet weights of 0
}

static ptrdiff_t square_row_bytes(const qk_conv_plan *plan) {
  return qk_round_up(plan->layout->run_steps * TOTAL_BYTES, vector_bytes(plan->engine));
}

static void write_lists(qk_conv_plan *plan) {
  const qk_filter_layout *layout = plan->layout;
  for (ptrdiff_t i = 0; i < plan->blocks; i++) plan->block_list[i] = qk_find_block(layout, i);
  for (ptrdiff_t lane = 0; layout->method == QK_NARROW_GROUPS && lane < layout->set_columns; lane++)
    plan->selection[lane] =
        (int32_t)(lane * layout->set_groups / layout->set_columns * layout->run_length / layout->per_lane);
  qk_pixels strides;
  EACH_AXIS strides.along[axis] = plan->stage[axis].result_bytes;
  list_positions(plan, strides, plan->positions);
  list_offsets(plan);
  if (plan->layout->method != QK_WINOGRAD) return;
  list_positions(plan, plan->totals_strides, plan->square_totals);
  for (ptrdiff_t i = 0; i < plan->chunk_positions; i++) plan->square_rows[i] = i * square_row_bytes(plan);
}

// An odd number of cache lines, so that the planes spread over the cache.
static ptrdiff_t plane_bytes(const qk_conv_plan *plan, ptrdiff_t row_bytes) {
  return (qk_ceil_div(plan->chunk_positions * row_bytes, QK_LINE) | 1) * QK_LINE;
}

int qk_run_conv(const qk_runtime *runtime, const qk_conv *conv, const qk_filter_layout *layout, const char *lines) {
  qk_conv_plan plan = {.conv = conv, .layout = layout, .lines = lines, .one_thread = *runtime};
  plan.one_thread.threads = 1;
  qk_make_conv_plan(&plan, runtime);
  qk_graph load;
  if (!plan.reads_x) {
    qk_build_load(&plan, &load);
    plan.load = &load.job;
  }
  if (layout->method == QK_WINOGRAD) {
    plan.input_plane_bytes = plane_bytes(&plan, square_row_bytes(&plan));
    plan.sum_plane_bytes = plane_bytes(&plan, layout->block_vectors * vector_bytes(plan.engine));
  }
  qk_conv_task unused;
  plan.workspace_bytes = lay_out_workspace(&unused, &plan, (char *)&unused) - (char *)&unused;
  const ptrdiff_t list_bytes =
      (3 * plan.chunk_positions + offset_count(layout)) * sizeof(ptrdiff_t) + plan.blocks * sizeof(qk_filter_block);
  char *memory = malloc(list_bytes + QK_LINE + plan.threads * plan.workspace_bytes);
  if (!memory) return 0;
  plan.block_list = (qk_filter_block *)memory;
  plan.positions = (ptrdiff_t *)(plan.block_list + plan.blocks);
  plan.square_rows = plan.positions + plan.chunk_positions;
  plan.square_totals = plan.square_rows + plan.chunk_positions;
  plan.offsets = plan.square_totals + plan.chunk_positions;
  plan.workspaces = qk_align(memory + list_bytes);
  write_lists(&plan);
  for (int worker = 0; worker < plan.threads; worker++) {
    lay_out_workspace(&unused, &plan, plan.workspaces + worker * plan.workspace_bytes);
    *unused.tabulated_image = -1;
  }
  const int threads = qk_parallel(run_task, &plan, plan.boxes * plan.parts, plan.threads, plan.nanoseconds);
  free(memory);
  return plan.out_of_memory ? 0 : threads;
}
