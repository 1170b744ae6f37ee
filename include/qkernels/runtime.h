// CPU features, the table of back ends, and the thread pool.
#pragma once
#include "qkernels/tuning.h"

#define QK_FEATURES(X) \
  X(avx2) X(fma) X(f16c) X(avx_vnni) X(avx512f) X(avx512bw) X(avx512dq) X(avx512vl) X(avx512_vnni) X(avx512_bf16) \
  X(avx512vbmi) X(neon) X(dotprod) X(i8mm)

#define X(name) QK_FEATURE_##name,
enum { QK_FEATURES(X) QK_FEATURE_COUNT };
#undef X
#define QK_HAS(name) (1u << QK_FEATURE_##name)

// What the CPU and the OS report, before any interpretation. The other architecture's fields are 0.
typedef struct {
  uint32_t leaf1_eax, leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax, xcr0;
  uint32_t darwin_release;  // on Intel Macs, 100 times the kernel's major version plus its minor one
  uint32_t darwin_avx512;
  uint64_t hwcap, hwcap2;
  ptrdiff_t l1_bytes, l2_bytes, l3_bytes;  // of the data caches; 0 where unknown
} qk_cpu_report;

qk_cpu_report qk_read_cpu(void);
uint32_t qk_cpu_features(const qk_cpu_report *report);
qk_tuning qk_tune(const qk_cpu_report *report);
extern const char *const qk_feature_names[QK_FEATURE_COUNT];

typedef struct {
  const char *name;
  uint32_t features;  // all that its files' compiler flags enable
  const struct qk_binary_kernels *binary;
  const struct qk_layout_kernels *layout;
  const struct qk_qmul_kernels *qmul;
  const struct qk_reduce_kernels *reduce;
  const struct qk_lookup_kernels *lookup;
  const struct qk_codec_kernels *codec;
  const struct qk_row_kernels *rows;
  const struct qk_attention_kernels *attention;
  // Matmul engines. `bytes` and `bf16` are NULL where the CPU has no such product.
  const struct qk_engine *floats, *words, *bytes, *bf16;
  const struct qk_conv_engine *conv_floats, *conv_words, *conv_bytes;  // likewise
  // The first of these that has a loop for a program counts. Either may be NULL.
  const struct qk_fused_loops *loops[2];
} qk_backend;

// Those that were built, best first, ended by a row without a name. Of rows with one name, the first that can run
// counts.
extern const qk_backend qk_backends[];

enum { QK_MAX_THREADS = 256 };

// `worker` is below the thread count, and no two tasks run with the same one at once.
typedef void qk_task(void *context, ptrdiff_t index, int worker);

// Runs every task on up to `threads` threads, the caller's among them, and returns how many were on offer.
// `nanoseconds` estimates the work on one thread.
int qk_parallel(qk_task *task, void *context, ptrdiff_t tasks, int threads, double nanoseconds);

// Runs `work` on up to so many threads of another library, and waits for them. This is OpenMP's GOMP_parallel.
typedef void qk_team(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
// Until it is called with NULL, this thread's tasks go to that team. Two pools would spin on each other's cores.
void qk_borrow_team(qk_team *team);

// A call's own copy of the settings, so that another thread may change them meanwhile.
typedef struct {
  const qk_backend *backend;
  const qk_tuning *tuning;
  int threads;
  uint32_t *paths;  // unless NULL, a job sets a bit here for each of QK_PATHS that it takes
} qk_runtime;

QK_INLINE int qk_threads_for(const qk_runtime *runtime, double nanoseconds) {
  const double worthwhile = nanoseconds / runtime->tuning->thread_nanoseconds;
  if (worthwhile >= runtime->threads) return runtime->threads;
  return QK_MAX(1, (int)worthwhile);
}

// More than one per thread, where there is time for it, so that a slow thread does not hold up the rest.
QK_INLINE ptrdiff_t qk_tasks_for(const qk_tuning *tuning, int threads, double nanoseconds) {
  enum { MOST_TASKS_PER_THREAD = 16 };
  if (threads == 1) return 1;
  const double per_thread = 1 + nanoseconds / threads / tuning->task_nanoseconds;
  return threads * (ptrdiff_t)QK_MIN(MOST_TASKS_PER_THREAD, per_thread);
}
