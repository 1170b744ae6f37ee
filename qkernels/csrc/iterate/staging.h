// The buffers through which staged operands reach a kernel.
#pragma once
#include "plan.h"
#include "qkernels/layout.h"

typedef struct {
  qk_box box;  // its last loop is the rows, and the one before holds the periods
  int operand;
  ptrdiff_t steps_per_period;  // of that loop
  ptrdiff_t offset;            // of the buffer, in a thread's scratch memory
  ptrdiff_t pattern_bytes;     // if the buffer only repeats so many bytes from the operand's base; else 0
} qk_staged_operand;

typedef struct {
  const qk_plan *plan;
  const qk_layout_kernels *layout;
  qk_staged_operand *operands;
  char *scratch;
  ptrdiff_t scratch_stride;  // from one thread's to the next
  char *memory;              // to free; NULL if nothing is staged
  ptrdiff_t memory_bytes;
} qk_staging;

// A part of a row of tiles.
typedef struct {
  char *origin[QK_MAX_OPERANDS];  // of the run, in the first row
  ptrdiff_t rows;
  ptrdiff_t head;  // the elements before the first tile that starts on a cache line
  ptrdiff_t begin, end;
  int worker;
} qk_tile_place;

// `runs` is how often the job is expected to run. Returns false if there is no memory.
bool qk_prepare_staging(qk_staging *staging, const qk_plan *plan, const qk_layout_kernels *layout, ptrdiff_t runs);

// The arrays may have changed since a worker last filled its buffers.
void qk_check_buffers(const qk_staging *staging, int worker);

// Fills the buffers of the inputs, and points the streams of all staged operands at their buffers.
void qk_stage_inputs(const qk_staging *staging, const qk_tile_place *tile, qk_stream *streams);

// Empties the buffers of the results.
void qk_unstage_results(const qk_staging *staging, const qk_tile_place *tile);
