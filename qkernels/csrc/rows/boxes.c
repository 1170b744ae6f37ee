#include "boxes.h"

enum { LANE_BYTES = 4 };

void qk_collect_axes(qk_axis_set *set, const qk_job *load, uint64_t mask, const qk_array *order) {
  ptrdiff_t paces[QK_MAX_RANK];
  set->count = 0;
  set->elements = 1;
  for (int axis = load->ndim - 1; axis >= 0; axis--) {
    if (!(mask >> axis & 1) || load->shape[axis] == 1) continue;
    const ptrdiff_t stride = order ? qk_abs(qk_stride(order, load->ndim - 1 - axis)) : 0;
    const ptrdiff_t pace = stride ? stride : PTRDIFF_MAX;
    int place = set->count++;
    for (; place > 0 && paces[place - 1] > pace; place--) {
      paces[place] = paces[place - 1];
      set->axes[place] = set->axes[place - 1];
    }
    paces[place] = pace;
    set->axes[place] = (uint8_t)axis;
    set->elements *= load->shape[axis];
  }
  for (int i = 0; i < set->count; i++) set->lengths[i] = load->shape[set->axes[i]];
}

void qk_cut_axes(qk_axis_set *set, ptrdiff_t most_elements) {
  set->cut_axis = set->count;
  set->largest = set->elements;
  set->boxes = set->elements > 0;
  if (set->elements <= most_elements) return;
  ptrdiff_t whole = 1;
  for (set->cut_axis = 0; whole * set->lengths[set->cut_axis] <= most_elements; set->cut_axis++)
    whole *= set->lengths[set->cut_axis];
  const ptrdiff_t length = set->lengths[set->cut_axis];
  set->cut = most_elements / whole;
  set->largest = whole * set->cut;
  set->boxes = qk_ceil_div(length, set->cut) * (set->elements / whole / length);
}

void qk_find_part(qk_part *part, const qk_axis_set *set, ptrdiff_t box) {
  part->set = set;
  part->elements = 1;
  for (int i = 0; i < set->count; i++) {
    const ptrdiff_t step = i < set->cut_axis ? set->lengths[i] : i == set->cut_axis ? set->cut : 1;
    part->starts[i] = 0;
    if (box && i >= set->cut_axis) {
      const ptrdiff_t steps = qk_ceil_div(set->lengths[i], step);
      part->starts[i] = box % steps * step;
      box /= steps;
    }
    part->extents[i] = QK_MIN(step, set->lengths[i] - part->starts[i]);
    part->elements *= part->extents[i];
  }
}

static ptrdiff_t stride_along(const qk_axis_set *set, int place, const qk_array *array, const qk_axis_map *map) {
  return qk_stride(array, map->backs[set->axes[place]]);
}

ptrdiff_t qk_offset_of_part(const qk_part *part, const qk_array *array, const qk_axis_map *map) {
  ptrdiff_t offset = 0;
  for (int i = 0; i < part->set->count; i++) offset += part->starts[i] * stride_along(part->set, i, array, map);
  return offset;
}

bool qk_is_dense(const qk_axis_set *set, const qk_array *array, const qk_axis_map *map) {
  ptrdiff_t dense_stride = LANE_BYTES;
  for (int i = 0; i < set->count && i <= set->cut_axis; i++) {
    if (stride_along(set, i, array, map) != dense_stride) return false;
    dense_stride *= set->lengths[i];
  }
  return !array->swapped;
}

void qk_list_rows(const qk_part *part, const qk_array *array, const qk_axis_map *map, char *origin, char **rows) {
  rows[0] = origin + qk_offset_of_part(part, array, map);
  ptrdiff_t listed = 1;
  for (int i = 0; i < part->set->count; i++) {
    const ptrdiff_t stride = stride_along(part->set, i, array, map);
    for (ptrdiff_t row = 0; row < listed; row++) {
      char *address = rows[row];
      for (ptrdiff_t step = 1; step < part->extents[i]; step++) rows[step * listed + row] = address += stride;
    }
    listed *= part->extents[i];
  }
}

static void narrow_to_part(qk_nest *nest, const qk_part *part, const qk_axis_map *map, int slot,
                           ptrdiff_t buffer_stride) {
  for (int i = 0; i < part->set->count; i++) {
    const int loop = map->backs[part->set->axes[i]];
    ptrdiff_t *strides = qk_nest_strides(nest, loop);
    for (int operand = 0; operand < nest->count; operand++) nest->base[operand] += part->starts[i] * strides[operand];
    nest->extent[loop] = part->extents[i];
    strides[slot] = buffer_stride;
    buffer_stride *= part->extents[i];
  }
}

bool qk_run_on_tile(const qk_runtime *runtime, const qk_job *job, const qk_axis_map *map, int slot,
                    qk_buffered_tile tile, void *nest_memory) {
  qk_nest nest;
  qk_nest_place(&nest, job, nest_memory);
  qk_nest_fill(&nest, job);
  narrow_to_part(&nest, tile.columns, map, slot, LANE_BYTES);
  if (tile.rows) narrow_to_part(&nest, tile.rows, map, slot, tile.row_bytes);
  nest.base[slot] = tile.buffer;
  return qk_run_nest(runtime, job, &nest);
}
