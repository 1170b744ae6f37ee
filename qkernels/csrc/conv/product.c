// Multiplies a chunk by a strip, block by block, into the totals.
#include <string.h>

#include "plan.h"

static const int32_t NO_STARTS[QK_WINDOW_VECTORS * MOST_LANES];

// The tiles of a block share out the fetching of the lines that follow theirs, unless those are cached or absent.
static void plan_prefetching(const qk_conv_plan *plan, qk_window_tile *tile, int vectors) {
  const char *next = tile->lines + tile->steps * line_bytes(plan->layout, vectors);
  const bool fetches = plan->has_many_weights && next < plan->lines + plan->layout->bytes;
  tile->next_lines = fetches ? next : tile->lines;
  tile->next_step =
      fetches ? qk_ceil_div(line_bytes(plan->layout, vectors), qk_ceil_div(tile->count, QK_WINDOW_ROWS)) : 0;
}

// The window starts on a whole vector where it can, because a load across two cache lines takes twice as long.
static void multiply_narrow_groups(const qk_conv_plan *plan, qk_window_tile *tile, qk_filter_block block) {
  const qk_filter_layout *layout = plan->layout;
  const int skipped = block.x_offset / TOTAL_BYTES & (plan->engine->lanes - 1);
  tile->first_lane = skipped + layout->set_groups * layout->run_steps <= plan->engine->lanes ? skipped : 0;
  tile->x -= tile->first_lane * TOTAL_BYTES;
  tile->selection = plan->selection;
  tile->steps_per_tap = (int)layout->run_steps;
  plan->engine->narrow(tile);
}

static void multiply_by_winograd(const qk_conv_task *task, const qk_window_tile *whole, qk_filter_block block) {
  const qk_conv_plan *plan = task->plan;
  const ptrdiff_t row_bytes = line_bytes(plan->layout, block.vectors);
  qk_window_tile tile = {
      .positions = plan->square_rows,
      .count = whole->count,
      .offsets = plan->offsets,
      .steps = plan->layout->run_steps,
      .starts = NO_STARTS,
      .totals_stride = row_bytes,
  };
  for (int plane = 0; plane < QK_WINOGRAD_PLANES; plane++) {
    tile.x = task->input_planes + plane * plan->input_plane_bytes;
    tile.lines = whole->lines + plane * tile.steps * row_bytes;
    tile.totals = task->sum_planes + plane * plan->sum_plane_bytes;
    plan_prefetching(plan, &tile, block.vectors);
    plan->engine->dense[block.vectors](&tile);
  }
  plan->engine->transform_sums(&(qk_winograd_pass){
      .pixels = whole->totals,
      .positions = plan->square_totals,
      .count = whole->count,
      .pixel_stride = plan->totals_strides.along[0],
      .row_stride = plan->totals_strides.along[1],
      .vectors = block.vectors,
      .planes = task->sum_planes,
      .square_stride = row_bytes,
      .plane_stride = plan->sum_plane_bytes,
      .starts = whole->starts,
      .factors = whole->factors,
  });
}

void qk_transform_chunk(const qk_conv_task *task, const qk_conv_piece *piece) {
  const qk_conv_plan *plan = task->plan;
  const ptrdiff_t vectors = qk_ceil_div(plan->layout->run_steps, plan->engine->lanes);
  plan->engine->transform_inputs(&(qk_winograd_pass){
      .pixels = (char *)piece->x,
      .positions = plan->positions,
      .count = piece->positions,
      .pixel_stride = plan->stage[0].pixel_bytes,
      .row_stride = plan->stage[1].pixel_bytes,
      .vectors = vectors,
      .planes = task->input_planes,
      .square_stride = vectors * vector_bytes(plan->engine),
      .plane_stride = plan->input_plane_bytes,
  });
}

static void multiply_block(const qk_conv_task *task, const qk_conv_piece *piece, ptrdiff_t index, ptrdiff_t first_step,
                           ptrdiff_t steps) {
  const qk_conv_plan *plan = task->plan;
  const qk_filter_layout *layout = plan->layout;
  const qk_filter_block block = plan->block_list[index];
  const bool applies_factors = gives_floats(plan->conv) && !plan->has_long_sums;
  qk_window_tile tile = {
      .x = piece->x + block.x_offset,
      .positions = plan->positions,
      .count = piece->positions,
      .offsets = plan->offsets + first_step * (layout->method == QK_DEPTHWISE ? layout->per_lane : 1),
      .steps = steps,
      .lines = plan->lines + block.lines_offset + first_step * line_bytes(layout, block.vectors),
      .ends_in_lone_tap = has_lone_tap(layout) && first_step + steps == layout->steps,
      .starts = plan->has_long_sums ? NO_STARTS : task->starts + block.first_column,
      .factors = applies_factors ? task->factors + block.first_column : NULL,
      .totals = task->totals + (block.first_column - piece->first_column) * TOTAL_BYTES,
      .totals_stride = plan->position_bytes,
  };
  if (plan->stores_codes) {
    tile.totals = piece->result + block.first_column;
    tile.totals_stride = layout->columns;
    tile.codes = &plan->codes;
    tile.columns = block.columns;
  }
  plan_prefetching(plan, &tile, block.vectors);
  switch (layout->method) {
    case QK_DENSE_WINDOWS: return plan->engine->dense[block.vectors](&tile);
    case QK_NARROW_GROUPS: return multiply_narrow_groups(plan, &tile, block);
    case QK_DEPTHWISE: return plan->engine->depthwise(&tile);
    case QK_FEW_FILTERS:
      return (layout->line_vectors == 1 ? plan->engine->one_filter : plan->engine->few_filters)(&tile);
    case QK_WINOGRAD: return multiply_by_winograd(task, &tile, block);
  }
}

static void multiply_steps(const qk_conv_task *task, const qk_conv_piece *piece, ptrdiff_t first_step,
                           ptrdiff_t steps) {
  const qk_conv_plan *plan = task->plan;
  const ptrdiff_t last = piece->first_block + piece->blocks - 1;
  const qk_filter_block last_block = plan->block_list[last];
  const ptrdiff_t written =
      (last_block.first_column - piece->first_column) * TOTAL_BYTES + last_block.vectors * vector_bytes(plan->engine);
  const bool spills_into_next_row = !plan->stores_codes && written > plan->position_bytes;
  if (spills_into_next_row) multiply_block(task, piece, last, first_step, steps);
  for (ptrdiff_t index = piece->first_block; index <= last - spills_into_next_row; index++)
    multiply_block(task, piece, index, first_step, steps);
}

// Long sums are taken in parts that cannot overflow, which are added up in 64 bits.
void qk_multiply_piece(const qk_conv_task *task, const qk_conv_piece *piece) {
  const qk_conv_plan *plan = task->plan;
  const ptrdiff_t steps = plan->layout->steps;
  if (!plan->has_long_sums) return multiply_steps(task, piece, 0, steps);
  const ptrdiff_t unit =
      plan->layout->method == QK_NARROW_GROUPS ? plan->layout->run_steps : 1;  // they take whole taps
  const ptrdiff_t short_steps = qk_short_k(code_type(plan->conv)) / plan->layout->per_step / unit * unit;
  const ptrdiff_t count = piece->positions * plan->position_bytes / TOTAL_BYTES;
  const int32_t *totals = (const int32_t *)task->totals;
  memset(task->long_totals, 0, count * sizeof(int64_t));
  for (ptrdiff_t step = 0; step < steps; step += short_steps) {
    multiply_steps(task, piece, step, QK_MIN(short_steps, steps - step));
    for (ptrdiff_t i = 0; i < count; i++) task->long_totals[i] += totals[i];
  }
  qk_finish_long_piece(task, piece);
}
