// Passes the totals of a chunk and a strip through the chain.
#include "plan.h"

// Gives the totals what the tiles would have, had the sums fitted int32.
void qk_finish_long_piece(const qk_conv_task *task, const qk_conv_piece *piece) {
  const qk_conv_plan *plan = task->plan;
  const qk_conv *conv = plan->conv;
  const qk_pixels bias_strides = pixel_strides(&conv->bias);
  const ptrdiff_t bias_step = qk_stride(&conv->bias, 0);
  const int64_t zero_point = staged_zero(task);
  qk_pixels at = {0};
  do {
    const ptrdiff_t first = offset_of(at, plan->totals_strides) / TOTAL_BYTES;
    const ptrdiff_t bias_offset = offset_of(piece->pixels.start, bias_strides) + offset_of(at, bias_strides);
    qk_constant *totals = (qk_constant *)task->totals + first;
    for (ptrdiff_t i = 0; i < piece->columns; i++) {
      const ptrdiff_t filter = piece->first_column + i;
      int64_t sum = task->long_totals[first + i] - zero_point * conv->filters.sums[filter];
      if (conv->bias.data) sum += qk_int32_at(conv->bias.data + bias_offset + filter * bias_step);
      if (gives_floats(conv)) {
        totals[i].real = (float)sum * task->factors[filter];
      } else {
        totals[i].integer = conv->wraps ? (int32_t)sum : qk_saturate(sum);
      }
    }
  } while (advance(&at, ONE_PIXEL, piece->pixels.extent));
}

// Squares cover parts of several rows, and any position that reaches past the image leaves a gap in the totals.
static bool are_pixels_even(qk_pixels extent, qk_pixels strides, ptrdiff_t pixel_bytes) {
  ptrdiff_t last = 0;
  EACH_AXIS last += (extent.along[axis] - 1) * strides.along[axis];
  return last == (product_of(extent) - 1) * pixel_bytes;
}

static bool can_run_plain_chain(const qk_conv_plan *plan, qk_pixels extent) {
  const qk_array *result = &chain_of(plan->conv)->operands[0];
  return plan->has_plain_chain && are_pixels_even(extent, plan->totals_strides, plan->totals_strides.along[0]) &&
         are_pixels_even(extent, pixel_strides(result), plan->conv->filters.count * qk_size(result->type));
}

// Light layers have such small chunks that planning each would take a fifth of the time.
static void run_plain_chain(const qk_conv_task *task, const qk_conv_piece *piece) {
  const qk_conv_plan *plan = task->plan;
  const qk_job *chain = chain_of(plan->conv);
  const qk_array *result = &chain->operands[0];
  const ptrdiff_t size = qk_size(result->type);
  const ptrdiff_t pixels = product_of(piece->pixels.extent);
  qk_stream streams[QK_MAX_STREAMS];
  streams[0] = (qk_stream){
      .data = piece->result + piece->first_column * size,
      .step = size,
      .row_stride = plan->conv->filters.count * size,
  };
  streams[QK_PRODUCT_SLOT] =
      (qk_stream){.data = task->totals, .step = TOTAL_BYTES, .row_stride = plan->totals_strides.along[0]};
  const bool is_one_run = plan->strips == 1 && plan->totals_strides.along[0] == piece->columns * TOTAL_BYTES;
  chain->kernel(chain->context, streams, is_one_run ? 1 : pixels,
                is_one_run ? pixels * piece->columns : piece->columns);
}

// A loop along which the product has one element stays whole, because a post-op may have enlarged it.
static void narrow_loop(qk_nest *nest, int loop, ptrdiff_t length, ptrdiff_t start, ptrdiff_t extent,
                        ptrdiff_t stride) {
  if (length == 1) return;
  ptrdiff_t *strides = qk_nest_strides(nest, loop);
  for (int i = 0; i < nest->count; i++)
    if (i != QK_PRODUCT_SLOT) nest->base[i] += start * strides[i];
  nest->extent[loop] = extent;
  strides[QK_PRODUCT_SLOT] = stride;
}

void qk_finish_piece(const qk_conv_task *task, const qk_conv_piece *piece) {
  qk_conv_plan *plan = task->plan;
  const qk_conv *conv = plan->conv;
  if (can_run_plain_chain(plan, piece->pixels.extent)) return run_plain_chain(task, piece);
  qk_nest nest;
  qk_nest_place(&nest, chain_of(conv), task->nest);
  qk_nest_fill(&nest, chain_of(conv));
  nest.base[QK_PRODUCT_SLOT] = task->totals;
  narrow_loop(&nest, 0, conv->filters.count, piece->first_column, piece->columns, TOTAL_BYTES);
  EACH_AXIS {
    narrow_loop(&nest, 1 + axis, conv->axes[axis].results, piece->pixels.start.along[axis],
                piece->pixels.extent.along[axis], plan->totals_strides.along[axis]);
  }
  if (!qk_run_nest(&plan->one_thread, chain_of(conv), &nest)) plan->out_of_memory = true;
}
