// Makes a plan, stage by stage, and shares its tiles among the threads.
#include "plan.h"

static bool is_in_place(const qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  for (int i = 1; i < nest->count; i++)
    if (nest->base[i] == nest->base[0]) return true;
  for (int i = 0; i < plan->job->more_results; i++) {
    const int result = plan->job->second_result + i;
    for (int input = 1; input < nest->count; input++)
      if (input != result && nest->base[input] == nest->base[result]) return true;
  }
  return false;
}

static void measure(qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  plan->in_place = is_in_place(plan);
  plan->elements = 1;
  for (int loop = 0; loop < nest->ndim; loop++) plan->elements *= nest->extent[loop];
  plan->bytes_moved = 0;
  for (int i = 0; i < nest->count; i++) plan->bytes_moved += operand_bytes(plan, i);
}

static double estimate_nanoseconds(const qk_plan *plan) {
  float per_element = plan->job->nanoseconds;
  // A reduction's caller has made accumulators for the threads that its own estimate asks for.
  for (int i = 0; i < plan->nest->count && !plan->job->reduces; i++) {
    const bool is_pattern = !is_result(plan, i) && !period_stride(plan, i);
    if (plan->access[i] == QK_STAGED && !is_pattern)
      per_element += plan->tuning->staging_nanoseconds * (float)element_size(plan, i);
  }
  return (double)plan->elements * per_element;
}

void qk_make_plan(qk_plan *plan, const qk_runtime *runtime, const qk_job *job, qk_nest *nest) {
  plan->job = job;
  plan->tuning = runtime->tuning;
  plan->nest = nest;
  qk_order_loops(plan);
  measure(plan);
  qk_choose_run(plan);
  plan->nanoseconds = estimate_nanoseconds(plan);
  plan->threads = qk_threads_for(runtime, plan->nanoseconds);
  qk_choose_caching(plan);
  qk_cut_into_tiles(plan);
  plan->tasks = QK_MIN(plan->tiles, qk_tasks_for(plan->tuning, plan->threads, plan->nanoseconds));
}

#define X(name) #name,
const char *const qk_path_names[QK_PATH_COUNT] = {QK_PATHS(X)};
#undef X

uint32_t qk_paths_of(const qk_plan *plan) {
  const bool taken[QK_PATH_COUNT] = {
      [QK_PATH_staged] = plan->staged_count,
      [QK_PATH_patterns] = plan->only_patterns,
      [QK_PATH_transposed] = plan->transposes,
      [QK_PATH_staged_result] = plan->access[0] == QK_STAGED,
      [QK_PATH_groups] = plan->kernel != plan->job->kernel,
      [QK_PATH_rows_as_they_are] = !plan->run_loop && !plan->staged_count && plan->nest->ndim > 1,
      [QK_PATH_planes] = plan->planes > 1,
      [QK_PATH_streamed] = plan->streams_result,
      [QK_PATH_prefetched] = plan->prefetches_runs,
      [QK_PATH_threaded] = plan->tasks > 1,
  };
  uint32_t paths = 0;
  for (int path = 0; path < QK_PATH_COUNT; path++) paths |= (uint32_t)taken[path] << path;
  return paths;
}
