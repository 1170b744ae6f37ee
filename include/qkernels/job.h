// The elementwise driver: it turns arrays of any layout into flat runs for a kernel.
#pragma once
#include "qkernels/runtime.h"

// A kernel may use the streams past the operands for itself.
enum { QK_MAX_OPERANDS = 112, QK_MAX_STREAMS = QK_MAX_OPERANDS + 8 };

// An operand as a kernel sees it: rows of native, adjacent elements, or one element per row.
typedef struct {
  char *data;
  ptrdiff_t step;  // bytes from one element to the next
  ptrdiff_t row_stride, plane_stride;
  int32_t ahead;  // unless 0, it pays to prefetch this many bytes ahead
  int16_t relay;  // unless 0, and this much further into the second-level cache
  bool splat;     // one element stands for the row; `step` is 0
  bool far;       // the job has operands to prefetch
  // Of the result:
  bool in_place;           // it is an input too, so no element may be computed twice
  uint8_t streamed_every;  // one row in this many is stored around the caches, or none for 0
  int32_t more_planes;     // only for a job with a `planes_input`
} qk_stream;

// `ahead` is a stream's place plus its `ahead`.
QK_INLINE void qk_prefetch_stream(const char *ahead, ptrdiff_t bytes, int32_t relay) {
  for (ptrdiff_t line = 0; relay && line < bytes; line += QK_LINE) __builtin_prefetch(ahead + relay + line, 0, 2);
  qk_prefetch_all(ahead, bytes);
}

QK_INLINE bool qk_can_stream(const char *address) { return (uintptr_t)address % QK_STREAMED_PIECE == 0; }
QK_INLINE bool qk_streams_row(const qk_stream *result, const char *row) {
  return result->streamed_every == 1 && qk_can_stream(row);
}

// A kernel touches only the elements that it is given, at any alignment, and may change `streams`.
typedef void qk_kernel(const void *program, qk_stream *streams, ptrdiff_t rows, ptrdiff_t cols);

QK_INLINE void qk_next_row(qk_stream *streams, int count) {
  for (int i = 0; i < count; i++) streams[i].data += streams[i].row_stride;
}

typedef struct {
  qk_kernel *kernel;
  // Optional, and faster for rows of a multiple of 16 elements, up to 512, where operands 0 and 1 are dense
  // throughout, and the others have one element per row, adjacent, or one in all.
  qk_kernel *short_rows;
  const void *program;
  int program_bytes;  // for qk_prepare, which copies it
  float nanoseconds;  // per element, roughly
  // Usually operand 0 is the result. In a reduction it is the input, and the others are accumulators, whose
  // streams may have any step, and of which each thread has its own copy, `copy_stride` bytes after the previous
  // thread's.
  bool reduces;
  bool new_result;  // just allocated
  // Unless 0, the kernel is a fused loop with this many elements in a vector. Unless in place, it aligns long rows
  // by itself and ends a row cheaply. It can stream some rows only.
  int fused_lanes;
  bool packs;  // that loop stores several vectors as one, so it gains little from taking fewer
  // Unless 0, rows of this many elements that fill no such vector are still faster as they are than staged.
  int shortest_row;
  // Unless 0: the kernel can take several planes of rows at once, in which only this operand and the result differ.
  int planes_input;
  ptrdiff_t copy_stride;
  int group_back;        // the group axis, in places before the last
  ptrdiff_t group_size;  // 0 without groups
  int ndim, count;
  ptrdiff_t shape[QK_MAX_RANK];
  qk_array operands[QK_MAX_OPERANDS];
} qk_job;

QK_INLINE void qk_job_init(qk_job *job) {
  job->reduces = job->new_result = false;
  job->short_rows = NULL;
  job->copy_stride = job->group_size = 0;
  job->ndim = job->count = job->planes_input = job->fused_lanes = job->shortest_row = 0;
}

QK_INLINE ptrdiff_t qk_job_size(const qk_job *job) {
  ptrdiff_t size = 1;
  for (int axis = 0; axis < job->ndim; axis++) size *= job->shape[axis];
  return size;
}

// The ways through the driver, by which a test knows that it has reached what it names.
#define QK_PATHS(X) \
  X(unplanned) X(staged) X(patterns) X(transposed) X(staged_result) X(groups) X(rows_as_they_are) X(planes) \
  X(streamed) X(partly_streamed) X(prefetched) X(either_end)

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
// Drops, turns, sorts and merges loops, so that operand `leader` is walked forward in the longest runs.
void qk_nest_simplify(qk_nest *nest, int leader, bool may_turn);
void qk_nest_swap(qk_nest *nest, int a, int b);
// As qk_run. It rearranges the nest.
int qk_run_nest(const qk_runtime *runtime, const qk_job *job, qk_nest *nest);
