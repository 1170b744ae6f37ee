// Cuts the axes of x into boxes, and runs a job over one of them.
//
// The axes make two sets: the kept ones, and the reduced ones. Each set is cut into boxes on its own, and a tile is a
// box of each. In a buffer, a tile is rows of adjacent lanes: one set counts the rows, and the other the columns.
#pragma once
#include "qkernels/rows.h"

// Its axes are longer than 1, and the innermost comes first. A box has all of the first few, and a part of the next.
typedef struct {
  int count;
  uint8_t axes[QK_MAX_RANK];
  ptrdiff_t lengths[QK_MAX_RANK];
  ptrdiff_t elements;
  int cut_axis;       // its place among the axes
  ptrdiff_t cut;      // how much of it a box has
  ptrdiff_t largest;  // the elements of a box
  ptrdiff_t boxes;
} qk_axis_set;

typedef struct {
  const qk_axis_set *set;
  ptrdiff_t starts[QK_MAX_RANK], extents[QK_MAX_RANK];
  ptrdiff_t elements;
} qk_part;

// Sorts the axes that `mask` has by their strides in `order`, which may be NULL for C order.
void qk_collect_axes(qk_axis_set *set, const qk_job *load, uint64_t mask, const qk_array *order);
void qk_cut_axes(qk_axis_set *set, ptrdiff_t most_elements);
void qk_find_part(qk_part *part, const qk_axis_set *set, ptrdiff_t box);

// For each axis of x, its place before the last axis of some arrays.
typedef struct {
  int8_t backs[QK_MAX_RANK];
} qk_axis_map;

ptrdiff_t qk_offset_of_part(const qk_part *part, const qk_array *array, const qk_axis_map *map);
// Whether each box of the set is adjacent 32-bit lanes in the array.
bool qk_is_dense(const qk_axis_set *set, const qk_array *array, const qk_axis_map *map);
// The address of each element of the part, given that of the array's element with no index along those axes.
void qk_list_rows(const qk_part *part, const qk_array *array, const qk_axis_map *map, char *origin, char **rows);

// Runs a job over the tile, with `buffer` in place of one slot. `rows` may be NULL. Returns false if memory ran out.
typedef struct {
  const qk_part *rows, *columns;
  char *buffer;
  ptrdiff_t row_bytes;
} qk_buffered_tile;

bool qk_run_on_tile(const qk_runtime *runtime, const qk_job *job, const qk_axis_map *map, int slot,
                    qk_buffered_tile tile, void *nest_memory);
