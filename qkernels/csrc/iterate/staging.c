#include "staging.h"

#include <stdlib.h>
#include <string.h>

// What a buffer holds, so that an operand that repeats is copied once. A thread's scratch memory starts with these.
typedef struct {
  const char *source;
  const char *buffer;
  ptrdiff_t periods;
  ptrdiff_t rows;
} contents;

// A loop that is still pending, and whose step stays within the bytes that the others fill; else -1.
static int next_gapless_loop(const qk_plan *plan, int operand, const bool *is_pending, ptrdiff_t filled) {
  for (int loop = 0; loop < plan->nest->ndim; loop++)
    if (is_pending[loop] && qk_abs(loop_stride(plan, loop, operand)) <= filled) return loop;
  return -1;
}

// If the operand's elements fill a range of memory, any part of that range may be read.
static void find_gapless_range(qk_box *box, const qk_plan *plan, int operand) {
  bool is_pending[QK_MAX_RANK + 1];  // a group axis makes two loops
  int pending = 0;
  for (int loop = 0; loop < plan->nest->ndim; loop++) {
    is_pending[loop] = loop_stride(plan, loop, operand) != 0;
    pending += is_pending[loop];
  }
  ptrdiff_t filled = box->size;
  box->low = 0;
  for (; pending; pending--) {
    const int loop = next_gapless_loop(plan, operand, is_pending, filled);
    if (loop < 0) break;
    const ptrdiff_t reach = (plan->nest->extent[loop] - 1) * loop_stride(plan, loop, operand);
    box->low += QK_MIN(reach, 0);
    filled += qk_abs(reach);
    is_pending[loop] = false;
  }
  box->high = pending ? box->low : box->low + filled;
}

// The loops of a tile, of which those that continue each other are merged.
static void describe_loops(qk_staged_operand *staged, const qk_plan *plan) {
  qk_box *box = &staged->box;
  int last = -1;
  for (int loop = 0; loop <= plan->run_loop; loop++) {
    const ptrdiff_t extent = loop < plan->run_loop ? plan->nest->extent[loop] : plan->periods_per_tile;
    const ptrdiff_t stride = loop_stride(plan, loop, staged->operand);
    if (last >= 0 && stride == box->stride[last] * box->extent[last]) {
      box->extent[last] *= extent;
    } else {
      last++;
      box->stride[last] = stride;
      box->extent[last] = extent;
    }
  }
  staged->steps_per_period = box->extent[last] / plan->periods_per_tile;
  box->stride[last + 1] = row_stride(plan, staged->operand);
  box->extent[last + 1] = box->stride[last + 1] ? plan->tile_rows : 1;
  box->ndim = last + 2;
}

static void prepare_operand(qk_staged_operand *staged, const qk_staging *staging, ptrdiff_t runs) {
  const qk_plan *plan = staging->plan;
  const int operand = staged->operand;
  qk_box *box = &staged->box;
  box->size = element_size(plan, operand);
  box->swapped = plan->job->operands[operand].swapped;
  box->is_result = is_result(plan, operand);
  box->far = crowds_cache(plan);
  find_gapless_range(box, plan, operand);
  describe_loops(staged, plan);

  const bool repeats = !period_stride(plan, operand) && !row_stride(plan, operand);
  const bool period_is_dense = box->ndim == 3 && box->stride[0] == box->size && box->extent[0] == plan->period;
  const bool is_plain_copy = repeats && period_is_dense && !box->swapped && operand > 0 && !box->is_result;
  staged->pattern_bytes = is_plain_copy ? plan->period * box->size : 0;
  const ptrdiff_t elements_moved = repeats ? plan->elements / plan->col_tiles / plan->row_tiles : plan->elements;
  staging->layout->prepare(box, runs * elements_moved);
}

static ptrdiff_t buffer_bytes(const qk_plan *plan, int operand) {
  const ptrdiff_t rows = row_stride(plan, operand) ? plan->tile_rows : 1;
  const ptrdiff_t bytes = rows * plan->periods_per_tile * plan->period * element_size(plan, operand);
  const ptrdiff_t room_to_align = QK_LINE;
  return qk_round_up(bytes + QK_BOX_SLACK, QK_LINE) + room_to_align;
}

static char *scratch_of(const qk_staging *staging, int worker) {
  return staging->scratch + worker * staging->scratch_stride;
}

bool qk_prepare_staging(qk_staging *staging, const qk_plan *plan, const qk_layout_kernels *layout, ptrdiff_t runs) {
  *staging = (qk_staging){.plan = plan, .layout = layout};
  if (!plan->staged_count) return true;
  const ptrdiff_t contents_bytes = qk_round_up(plan->staged_count * sizeof(contents), QK_LINE);
  staging->scratch_stride = contents_bytes;
  for (int i = 0; i < plan->nest->count; i++)
    if (plan->access[i] == QK_STAGED) staging->scratch_stride += buffer_bytes(plan, i);
  const ptrdiff_t operands_bytes = plan->staged_count * sizeof(qk_staged_operand);
  staging->memory_bytes = QK_LINE + operands_bytes + plan->threads * staging->scratch_stride;
  staging->memory = malloc(staging->memory_bytes);
  if (!staging->memory) return false;
  staging->operands = (qk_staged_operand *)qk_align(staging->memory);
  staging->scratch = (char *)staging->operands + operands_bytes;
  for (int worker = 0; worker < plan->threads; worker++) memset(scratch_of(staging, worker), 0, contents_bytes);

  qk_staged_operand *staged = staging->operands;
  ptrdiff_t offset = contents_bytes;
  for (int i = 0; i < plan->nest->count; i++) {
    if (plan->access[i] != QK_STAGED) continue;
    staged->operand = i;
    staged->offset = offset;
    prepare_operand(staged, staging, runs);
    offset += buffer_bytes(plan, i);
    staged++;
  }
  return true;
}

void qk_check_buffers(const qk_staging *staging, int worker) {
  for (int k = 0; k < staging->plan->staged_count; k++) {
    const qk_staged_operand *staged = &staging->operands[k];
    contents *held = (contents *)scratch_of(staging, worker) + k;
    const char *base = staging->plan->nest->base[staged->operand];
    const bool is_current = held->source && staged->pattern_bytes && !memcmp(held->buffer, base, staged->pattern_bytes);
    held->source = is_current ? base : NULL;
  }
}

// What a buffer must hold for a tile: the whole periods that the tile touches.
static contents needed_for(const qk_staging *staging, const qk_staged_operand *staged, const qk_tile_place *tile) {
  const qk_plan *plan = staging->plan;
  const ptrdiff_t first_period = tile->begin / plan->period;
  contents needed = {
      .source = tile->origin[staged->operand] + first_period * period_stride(plan, staged->operand),
      .buffer = scratch_of(staging, tile->worker) + staged->offset,
      .periods = qk_ceil_div(tile->end, plan->period) - first_period,
      .rows = row_stride(plan, staged->operand) ? tile->rows : 1,
  };
  // A pattern is entered after the head, so we put that point on a cache line too.
  if (plan->only_patterns && tile->head)
    needed.buffer += -(tile->head % plan->period * staged->box.size) & (QK_LINE - 1);
  return needed;
}

static void move(const qk_staging *staging, const qk_staged_operand *staged, const contents *part) {
  const qk_box *box = &staged->box;
  ptrdiff_t extent[QK_BOX_RANK];
  memcpy(extent, box->extent, sizeof extent);
  extent[box->ndim - 2] = part->periods * staged->steps_per_period;
  extent[box->ndim - 1] = part->rows;
  const char *base = staging->plan->nest->base[staged->operand];
  staging->layout->move(box, extent, (char *)part->buffer, (char *)part->source, base);
}

static bool covers(const contents *held, const contents *needed) {
  const bool is_same_place = held->source == needed->source && held->buffer == needed->buffer;
  return is_same_place && held->periods >= needed->periods && held->rows >= needed->rows;
}

void qk_stage_inputs(const qk_staging *staging, const qk_tile_place *tile, qk_stream *streams) {
  const qk_plan *plan = staging->plan;
  for (int k = 0; k < plan->staged_count; k++) {
    const qk_staged_operand *staged = &staging->operands[k];
    const int size = staged->box.size;
    const contents needed = needed_for(staging, staged, tile);
    contents *held = (contents *)scratch_of(staging, tile->worker) + k;
    if (staged->box.is_result) {
      *held = needed;
    } else if (!covers(held, &needed)) {
      *held = needed;
      const bool is_pattern = !period_stride(plan, staged->operand);
      if (is_pattern) held->periods = plan->periods_per_tile;  // so that it serves the later tiles too
      move(staging, staged, held);
    }
    qk_stream *stream = &streams[staged->operand];
    stream->data = (char *)held->buffer + tile->begin % plan->period * size;
    stream->row_stride = row_stride(plan, staged->operand) ? held->periods * plan->period * size : 0;
  }
}

void qk_unstage_results(const qk_staging *staging, const qk_tile_place *tile) {
  const contents *held = (const contents *)scratch_of(staging, tile->worker);
  for (int k = 0; k < staging->plan->staged_count; k++)
    if (staging->operands[k].box.is_result) move(staging, &staging->operands[k], &held[k]);
}
