// Moving boxes between strided and dense memory, by each method and for each size of element.
#include "qkernels/layout.h"

#include <string.h>

#include "families.h"
#include "harness/buffers.h"
#include "harness/check.h"
#include "harness/random.h"

enum { TRIALS = 40, MOST_LOOPS = 4, MOST_ELEMENTS = 6000, LARGEST_SIZE = 8 };
enum { MANY_ELEMENTS = 1 << 20 };  // in a job that is worth any preparation

// In the order of layout.inc.
typedef enum { BY_ELEMENT, BY_ROW, BY_SPLAT, BY_TRANSPOSING, BY_PICKING } method;
static const char *const METHOD_NAMES[] = {"by element", "by row", "by splat", "by transposing", "by picking"};

typedef struct {
  const qk_layout_kernels *kernels;
  method method;
  int size;
  bool is_result;
} subject;

// The bytes that a box reaches, from its first element.
static qk_range reach_of(const qk_box *box) {
  qk_range reach = {.low = 0, .high = box->size};
  for (int loop = 0; loop < box->ndim; loop++) {
    const ptrdiff_t distance = (box->extent[loop] - 1) * box->stride[loop];
    reach.low += QK_MIN(distance, 0);
    reach.high += QK_MAX(distance, 0);
  }
  return reach;
}

static void mark_gapless(qk_box *box) {
  box->low = reach_of(box).low;
  box->high = reach_of(box).high;
}

static ptrdiff_t elements_in(const ptrdiff_t *extent, int loops) {
  ptrdiff_t elements = 1;
  for (int loop = 0; loop < loops; loop++) elements *= extent[loop];
  return elements;
}

// The view that a method exists for, which must get that method.
static void make_typical_box(const subject *s, qk_box *box) {
  enum { SIDE = 64, FAR_APART = 40 };
  const struct {
    ptrdiff_t col, row;
  } strides[] = {
      [BY_ELEMENT] = {.col = FAR_APART, .row = FAR_APART * SIDE},
      [BY_ROW] = {.col = 1, .row = 2 * SIDE},
      [BY_SPLAT] = {.col = 0, .row = 1},
      [BY_TRANSPOSING] = {.col = SIDE, .row = 1},
      [BY_PICKING] = {.col = -1, .row = SIDE},
  };
  *box = (qk_box){
      .ndim = 2,
      .size = s->size,
      .is_result = s->is_result,
      .extent = {SIDE, SIDE},
      .stride = {strides[s->method].col * s->size, strides[s->method].row * s->size},
  };
  if (s->method == BY_PICKING) mark_gapless(box);
  s->kernels->prepare(box, MANY_ELEMENTS);
}

static void draw_extents(qk_box *box) {
  enum { FEW = 5, MANY = 100 };
  do {
    for (int loop = 0; loop < box->ndim; loop++) box->extent[loop] = random_between(1, one_in(2) ? FEW : MANY);
  } while (elements_in(box->extent, box->ndim) > MOST_ELEMENTS);
}

// A view of an array whose axes lie in any order, and may be stepped, cropped, reversed or broadcast.
static void draw_strides(qk_box *box) {
  int order[MOST_LOOPS] = {0};
  for (int loop = 1; loop < box->ndim; loop++) {
    const int place = one_in(2) ? loop : (int)random_between(0, loop);
    order[loop] = order[place];
    order[place] = loop;
  }
  bool has_gaps = false;
  ptrdiff_t stride = box->size;
  for (int i = 0; i < box->ndim; i++) {
    const int loop = order[i];
    if (!box->is_result && one_in(6)) continue;
    if (one_in(6)) {
      stride += random_between(1, 3 * box->size);
      has_gaps = true;
    }
    box->stride[loop] = one_in(5) ? -stride : stride;
    stride *= box->extent[loop];
  }
  if (!has_gaps) mark_gapless(box);
}

// `prepare` alone knows where each method pays, so boxes are drawn until it chooses the one that is wanted.
static void draw_box(const subject *s, qk_box *box) {
  enum { ATTEMPTS = 10000 };
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    *box = (qk_box){.size = s->size, .is_result = s->is_result};
    box->ndim = (int)random_between(2, MOST_LOOPS);
    box->swapped = s->size > 1 && one_in(4);
    box->far = one_in(4);
    draw_extents(box);
    draw_strides(box);
    s->kernels->prepare(box, one_in(2) ? MANY_ELEMENTS : 1);
    if (box->method == (int)s->method) return;
  }
}

// The reference: one byte at a time.
static void move_plainly(const qk_box *box, const ptrdiff_t *extent, char *dense, char *strided) {
  const ptrdiff_t elements = elements_in(extent, box->ndim);
  for (ptrdiff_t index = 0; index < elements; index++) {
    char *element = strided;
    ptrdiff_t rest = index;
    for (int loop = 0; loop < box->ndim; loop++) {
      element += rest % extent[loop] * box->stride[loop];
      rest /= extent[loop];
    }
    for (int byte = 0; byte < box->size; byte++) {
      char *near = dense + index * box->size + byte;
      char *far = element + (box->swapped ? box->size - 1 - byte : byte);
      if (box->is_result) {
        *far = *near;
      } else {
        *near = *far;
      }
    }
  }
}

typedef struct {
  const qk_layout_kernels *kernels;
  const qk_box *box;
  ptrdiff_t extent[QK_BOX_RANK];
  char *dense, *strided;
} move_call;

static void make_move_call(const void *arguments) {
  const move_call *call = arguments;
  call->kernels->move(call->box, call->extent, call->dense, call->strided, call->strided);
  call->kernels->fence();
}

static void expect_bytes(const char *side, const char *got, const char *want, ptrdiff_t bytes) {
  if (memcmp(got, want, bytes) == 0) return;
  ptrdiff_t first = 0;
  while (got[first] == want[first]) first++;
  fail("byte %td of %td on the %s side is wrong", first, bytes, side);
}

static void move_and_compare(const subject *s, const qk_box *box) {
  move_call call = {.kernels = s->kernels, .box = box};
  for (int loop = 0; loop < box->ndim; loop++) {
    const bool may_shrink = loop >= box->ndim - 2;
    call.extent[loop] = may_shrink && one_in(3) ? random_between(1, box->extent[loop]) : box->extent[loop];
    describe("%td of %td, %td bytes apart; ", call.extent[loop], box->extent[loop], box->stride[loop]);
  }
  describe(box->swapped ? "swapped" : "native");

  const qk_range reach = reach_of(box);
  const ptrdiff_t array_bytes = reach.high - reach.low;
  const ptrdiff_t elements = elements_in(call.extent, box->ndim);
  const ptrdiff_t dense_bytes = elements * box->size;
  char *array = guarded(array_bytes, 1);
  call.strided = array - reach.low;
  call.dense = guarded(dense_bytes + QK_BOX_SLACK, box->size);
  fill_with_bytes(array, array_bytes);
  fill_with_bytes(call.dense, dense_bytes);

  char *want_array = copy_of(array, array_bytes);
  char *want_dense = copy_of(call.dense, dense_bytes);
  move_plainly(box, call.extent, want_dense, want_array - reach.low);
  call_kernel(make_move_call, &call, elements);
  expect_bytes("strided", array, want_array, array_bytes);
  if (!box->is_result) expect_bytes("dense", call.dense, want_dense, dense_bytes);
}

static void trial(const void *argument) {
  const subject *s = argument;
  qk_box box;
  if (trial_number() == 0 || is_timing()) {
    make_typical_box(s, &box);
  } else {
    draw_box(s, &box);
  }
  if (box.method != (int)s->method) return fail("prepare chose to move %s", METHOD_NAMES[box.method]);
  move_and_compare(s, &box);
}

static void check_method(const qk_backend *backend, method method, bool is_result) {
  for (int size = 1; size <= LARGEST_SIZE; size *= 2) {
    const subject s = {.kernels = backend->layout, .method = method, .size = size, .is_result = is_result};
    check(trial, &s, TRIALS, "%s %s, size %d", is_result ? "outward" : "inward", METHOD_NAMES[method], size);
  }
}

void check_layout(const qk_backend *backend) {
  const bool shuffles_bytes = strcmp(backend->name, "scalar") != 0;
  for (method method = BY_ELEMENT; method <= BY_PICKING; method++) {
    if (method == BY_PICKING && !shuffles_bytes) continue;
    const bool only_reads = method == BY_SPLAT || method == BY_PICKING;
    check_method(backend, method, false);
    if (!only_reads) check_method(backend, method, true);
  }
}
