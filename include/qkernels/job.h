// The elementwise driver: it turns arrays of any layout into flat runs for a kernel.
#pragma once
#include "qkernels/runtime.h"

// A kernel may use the streams past the operands for itself.
enum { QK_MAX_OPERANDS = 112, QK_MAX_STREAMS = QK_MAX_OPERANDS + 8 };

// An operand as a kernel sees it: rows of native, adjacent elements, or one element per row.
typedef struct {
  char *data;
  ptrdiff_t step;  // bytes from one element to the next
  ptrdiff_t row_stride;
  ptrdiff_t plane_stride;
  int32_t ahead;  // unless 0, it pays to prefetch this many bytes ahead
  int16_t relay;  // unless 0, and this much further into the second-level cache
  bool splat;     // one element stands for the row; `step` is 0
  // These are set for the first result alone.
  bool prefetches;      // some operand has an `ahead`
  bool in_place;        // some result is an input too, so no element may be computed twice
  bool is_streamed;     // it may be stored around the caches
  int32_t more_planes;  // only for a job with a `planes_input`
} qk_stream;

QK_INLINE char *qk_row_of(const qk_stream *stream, ptrdiff_t row) { return stream->data + row * stream->row_stride; }

// `ahead` is a stream's place plus its `ahead`.
QK_INLINE void qk_prefetch_stream(const char *ahead, ptrdiff_t bytes, int32_t relay) {
  for (ptrdiff_t line = 0; relay && line < bytes; line += QK_LINE) __builtin_prefetch(ahead + relay + line, 0, 2);
  qk_prefetch_all(ahead, bytes);
}

QK_INLINE bool qk_can_stream(const char *address) { return (uintptr_t)address % QK_STREAMED_PIECE == 0; }
QK_INLINE bool qk_streams_row(const qk_stream *result, const char *row) {
  return result->is_streamed && qk_can_stream(row);
}
QK_INLINE bool qk_streams_all_rows(const qk_stream *result) {
  return qk_streams_row(result, result->data) && result->row_stride % QK_STREAMED_PIECE == 0;
}

// What a kernel needs beside its operands. Each family of kernels has its member.
typedef union {
  const struct qk_program *program;
  const struct qk_qmul_program *qmul;
  struct qk_scan *scan;
  const qk_type *element_type;
  const char *bytes;  // for the driver, which only copies them
} qk_context;

// A kernel touches only the elements that it is given, at any alignment, and may change `streams`.
typedef void qk_kernel(qk_context context, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols);

QK_INLINE void qk_next_row(qk_stream *streams, int count) {
  for (int i = 0; i < count; i++) streams[i].data += streams[i].row_stride;
}

enum { QK_GROUP_MULTIPLE = 16, QK_LONGEST_GROUP = 512 };

typedef struct {
  qk_kernel *kernel;
  qk_context context;
  int context_bytes;
  float nanoseconds;  // per element, roughly

  // Usually operand 0 is the result. In a reduction it is the input, and the others are accumulators, whose
  // streams may have any step, and of which each thread has its own copy, `copy_stride` bytes after the previous
  // thread's.
  bool reduces;
  ptrdiff_t copy_stride;
  bool new_result;  // just allocated
  // So many further results have the slots from `second_result` on. They have the job's whole shape.
  int more_results, second_result;
  // Unless 0, the stream after the operands points to so much memory, which is the thread's own.
  ptrdiff_t scratch_bytes;

  // Optional, and faster for rows of a multiple of QK_GROUP_MULTIPLE elements, up to QK_LONGEST_GROUP, where operands
  // 0 and 1 are dense throughout, and the others have one element per row, adjacent, or one in all.
  qk_kernel *groups_kernel;
  // Unless 0, the kernel is a fused loop with this many elements in a vector. Unless in place, it aligns long rows
  // by itself and ends a row cheaply.
  int fused_lanes;
  bool packs;  // that loop stores several vectors as one, so it gains little from taking fewer
  // Unless 0, rows of this many elements that fill no such vector are still faster as they are than staged.
  int shortest_row;
  // Unless 0: the kernel can take several planes of rows at once, in which only this operand and the result differ.
  int planes_input;

  int group_back;        // the group axis, in places before the last
  ptrdiff_t group_size;  // 0 without groups
  int ndim;
  int count;
  ptrdiff_t shape[QK_MAX_RANK];
  qk_array operands[QK_MAX_OPERANDS];
} qk_job;

QK_INLINE void qk_job_init(qk_job *job) {
  job->reduces = false;
  job->copy_stride = 0;
  job->new_result = false;
  job->more_results = 0;
  job->second_result = 0;
  job->scratch_bytes = 0;
  job->groups_kernel = NULL;
  job->fused_lanes = 0;
  job->shortest_row = 0;
  job->planes_input = 0;
  job->group_size = 0;
  job->ndim = 0;
  job->count = 0;
}

QK_INLINE bool qk_is_result(const qk_job *job, int slot) {
  return slot == 0 ? !job->reduces : slot >= job->second_result && slot < job->second_result + job->more_results;
}

QK_INLINE ptrdiff_t qk_job_size(const qk_job *job) {
  ptrdiff_t size = 1;
  for (int axis = 0; axis < job->ndim; axis++) size *= job->shape[axis];
  return size;
}

QK_INLINE bool qk_is_c_contiguous(const qk_job *job, const qk_array *operand) {
  ptrdiff_t dense_stride = qk_size(operand->type);
  for (int back = 0; back < job->ndim; back++) {
    const ptrdiff_t extent = job->shape[job->ndim - 1 - back];
    if (extent != 1 && qk_stride(operand, back) != dense_stride) return false;
    dense_stride *= extent;
  }
  return true;
}

// The elements of the last group, if that is short; else 0.
QK_INLINE ptrdiff_t qk_ragged_group(const qk_job *job) {
  return job->group_size ? job->shape[job->ndim - 1 - job->group_back] % job->group_size : 0;
}

// The ways through the driver, by which a test knows that it has reached what it names.
#define QK_PATHS(X) \
  X(unplanned) X(staged) X(patterns) X(transposed) X(staged_result) X(groups) X(rows_as_they_are) X(planes) \
  X(streamed) X(prefetched) X(threaded)

#define X(name) QK_PATH_##name,
enum { QK_PATHS(X) QK_PATH_COUNT };
#undef X
extern const char *const qk_path_names[QK_PATH_COUNT];

// Returns the number of threads, or 0 if memory ran out.
int qk_run(const qk_runtime *runtime, const qk_job *job);

// A job that is planned once, for any arrays that are laid out alike, whose data coincides in the same way, and whose
// result is as aligned to its type. One thread at a time may run it.
typedef struct qk_prepared qk_prepared;
qk_prepared *qk_prepare(const qk_runtime *runtime, const qk_job *job);  // may decline, with NULL
ptrdiff_t qk_prepared_bytes(const qk_prepared *prepared);
int qk_run_prepared(qk_prepared *prepared, char *const *data);  // as qk_run, with each operand's data
void qk_free_prepared(qk_prepared *prepared);

// A job's loops, innermost first. Callers may narrow them to run a part of the job.
typedef struct {
  int ndim, count;
  ptrdiff_t *extent;
  ptrdiff_t *strides;  // [ndim][count]
  char **base;
} qk_nest;

QK_INLINE ptrdiff_t *qk_nest_strides(const qk_nest *nest, int dim) { return nest->strides + dim * nest->count; }

// A nest's memory has room for the job's loops and those that planning adds.
ptrdiff_t qk_nest_bytes(const qk_job *job);
void qk_nest_place(qk_nest *nest, const qk_job *job, void *memory);
void qk_nest_fill(qk_nest *nest, const qk_job *job);
// Makes the group axis two loops: over the whole groups or over the short last one, and within a group.
void qk_nest_split_groups(qk_nest *nest, const qk_job *job, bool last_group);
// Drops, turns, sorts and merges loops, so that operand `leader` is walked forward in the longest runs.
void qk_nest_simplify(qk_nest *nest, int leader, bool may_turn);
void qk_nest_swap(qk_nest *nest, int a, int b);
// As qk_run. It rearranges the nest.
int qk_run_nest(const qk_runtime *runtime, const qk_job *job, qk_nest *nest);
