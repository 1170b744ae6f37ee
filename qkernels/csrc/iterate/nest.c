// Loop nests: building them from a job, and putting them in the best order.
#include <string.h>

#include "qkernels/job.h"

// One loop more for groups, and two loops of length 1 that spare the driver special cases.
enum { ADDED_LOOPS = 3 };

ptrdiff_t qk_nest_bytes(const qk_job *job) {
  return (job->ndim + ADDED_LOOPS) * (1 + job->count) * sizeof(ptrdiff_t) + job->count * sizeof(char *);
}

void qk_nest_place(qk_nest *nest, const qk_job *job, void *memory) {
  nest->count = job->count;
  nest->extent = memory;
  nest->strides = nest->extent + job->ndim + ADDED_LOOPS;
  nest->base = (char **)qk_nest_strides(nest, job->ndim + ADDED_LOOPS);
}

void qk_nest_fill(qk_nest *nest, const qk_job *job) {
  nest->ndim = job->ndim;
  for (int i = 0; i < job->count; i++) nest->base[i] = job->operands[i].data;
  for (int dim = 0; dim < job->ndim; dim++) {
    nest->extent[dim] = job->shape[job->ndim - 1 - dim];
    for (int i = 0; i < job->count; i++) qk_nest_strides(nest, dim)[i] = qk_stride(&job->operands[i], dim);
  }
}

void qk_nest_split_groups(qk_nest *nest, const qk_job *job, bool last_group) {
  if (!job->group_size) return;
  ptrdiff_t *within = qk_nest_strides(nest, job->group_back);
  ptrdiff_t *across = qk_nest_strides(nest, nest->ndim);
  const ptrdiff_t whole_groups = nest->extent[job->group_back] / job->group_size;
  nest->extent[job->group_back] = last_group ? qk_ragged_group(job) : job->group_size;
  nest->extent[nest->ndim++] = last_group ? 1 : whole_groups;
  for (int i = 0; i < job->count; i++) {
    const bool is_per_group = job->operands[i].grouped;
    across[i] = is_per_group ? within[i] : within[i] * job->group_size;
    if (is_per_group) within[i] = 0;
    if (last_group) nest->base[i] += whole_groups * across[i];
  }
}

static void exchange(ptrdiff_t *a, ptrdiff_t *b) {
  const ptrdiff_t kept = *a;
  *a = *b;
  *b = kept;
}

void qk_nest_swap(qk_nest *nest, int a, int b) {
  if (a == b) return;
  exchange(&nest->extent[a], &nest->extent[b]);
  for (int i = 0; i < nest->count; i++) exchange(&qk_nest_strides(nest, a)[i], &qk_nest_strides(nest, b)[i]);
}

static void turn(qk_nest *nest, int dim) {
  ptrdiff_t *strides = qk_nest_strides(nest, dim);
  for (int i = 0; i < nest->count; i++) {
    nest->base[i] += (nest->extent[dim] - 1) * strides[i];
    strides[i] = -strides[i];
  }
}

static bool continues(const qk_nest *nest, int inner, int outer) {
  for (int i = 0; i < nest->count; i++)
    if (qk_nest_strides(nest, outer)[i] != qk_nest_strides(nest, inner)[i] * nest->extent[inner]) return false;
  return true;
}

static ptrdiff_t pace(const qk_nest *nest, int dim, int leader) { return qk_abs(qk_nest_strides(nest, dim)[leader]); }

void qk_nest_simplify(qk_nest *nest, int leader, bool may_turn) {
  int sorted = 0;
  for (int dim = 0; dim < nest->ndim; dim++) {
    if (nest->extent[dim] == 1) continue;
    if (may_turn && qk_nest_strides(nest, dim)[leader] < 0) turn(nest, dim);
    qk_nest_swap(nest, sorted, dim);
    for (int at = sorted++; at > 0 && pace(nest, at, leader) < pace(nest, at - 1, leader); at--)
      qk_nest_swap(nest, at, at - 1);
  }
  nest->ndim = 0;
  for (int dim = 0; dim < sorted; dim++) {
    if (nest->ndim && continues(nest, nest->ndim - 1, dim))
      nest->extent[nest->ndim - 1] *= nest->extent[dim];
    else
      qk_nest_swap(nest, nest->ndim++, dim);
  }
  for (int dim = nest->ndim; dim < nest->ndim + 2; dim++) {
    nest->extent[dim] = 1;
    memset(qk_nest_strides(nest, dim), 0, nest->count * sizeof(ptrdiff_t));
  }
}
