// Chooses the order of the loops, and how many of them make the run.
#include "plan.h"
#include "qkernels/layout.h"

enum {
  FEWEST_ROWS = 8,           // for which it matters how a kernel gets its rows
  FEWEST_PERIODS = 64,       // that pay for unrolling a pattern
  SHORTEST_TRANSPOSED = 16,  // loop that transposes in whole blocks
};

// Each loop that joins a run at least doubles it, and a box has two loops more than those.
_Static_assert(QK_SHORTEST_RUN <= 1 << (QK_BOX_RANK - 2), "a box has room for the loops of any run");

static bool spans_all_loops(const qk_plan *plan, int operand) {
  for (int loop = 0; loop < plan->nest->ndim; loop++)
    if (qk_abs(loop_stride(plan, loop, operand)) < element_size(plan, operand)) return false;
  return true;
}

// An input that is dense along `loop`, if more bytes are dense along that than along the innermost loop; else 0.
static int leader_along(const qk_plan *plan, int loop) {
  int leader = 0;
  int bytes_gained = 0;
  for (int i = 0; i < plan->nest->count; i++) {
    const int size = element_size(plan, i);
    const bool varies_along_both = loop_stride(plan, 0, i) && loop_stride(plan, loop, i);
    if (!varies_along_both) continue;
    if (loop_stride(plan, 0, i) == size) bytes_gained -= size;
    if (loop_stride(plan, loop, i) != size) continue;
    bytes_gained += size;
    if (spans_all_loops(plan, i)) leader = i;
  }
  return bytes_gained > 0 ? leader : 0;
}

// The operand whose order the loops should follow, given a nest in the result's order. Usually that is the result. But
// if more bytes lie in the order of an input, it is cheaper to transpose the result.
static int choose_leader(const qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  const bool result_is_dense = loop_stride(plan, 0, 0) == element_size(plan, 0);
  if (plan->job->reduces || !result_is_dense || nest->extent[0] < SHORTEST_TRANSPOSED) return 0;
  for (int loop = 1; loop < nest->ndim; loop++) {
    const int leader = nest->extent[loop] >= SHORTEST_TRANSPOSED ? leader_along(plan, loop) : 0;
    if (leader) return leader;
  }
  return 0;
}

void qk_order_loops(qk_plan *plan) {
  qk_nest *nest = plan->nest;
  qk_nest_simplify(nest, 0, !plan->job->reduces);
  const int leader = choose_leader(plan);
  if (leader) qk_nest_simplify(nest, leader, false);
  const bool is_one_element = nest->ndim == 0;
  for (int i = 0; is_one_element && i < nest->count; i++)
    if (i == 0 || is_result(plan, i)) nest->strides[i] = element_size(plan, i);
}

static bool suits_groups_kernel(const qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  const ptrdiff_t cols = nest->extent[0];
  if (!plan->job->groups_kernel || nest->extent[1] < FEWEST_ROWS) return false;
  if (cols % QK_GROUP_MULTIPLE || cols > QK_LONGEST_GROUP) return false;
  if (access_over(plan, 1, 0) != QK_DENSE || access_over(plan, 1, 1) != QK_DENSE) return false;
  for (int i = 2; i < nest->count; i++) {
    const ptrdiff_t apart = loop_stride(plan, 1, i);
    const bool rows_are_adjacent = apart == 0 || apart == element_size(plan, i);
    if (access_over(plan, 0, i) != QK_SPLAT || !rows_are_adjacent) return false;
  }
  return true;
}

// What a fused loop loses on each short row: starting it, narrowing lone vectors, and computing some elements twice.
static float row_overhead(const qk_plan *plan, ptrdiff_t cols) {
  const qk_job *job = plan->job;
  const ptrdiff_t lanes = job->fused_lanes;
  const ptrdiff_t lone_vectors = job->packs ? qk_ceil_div(cols % (4 * lanes), lanes) : 0;
  const ptrdiff_t repeated_elements = -cols & (lanes - 1);
  return plan->tuning->row_nanoseconds + plan->tuning->packing_nanoseconds * (float)lone_vectors +
         job->nanoseconds * (float)repeated_elements;
}

// Whether the kernel takes short rows in less time than staging them into longer runs would.
static bool takes_rows_as_they_are(const qk_plan *plan) {
  const qk_job *job = plan->job;
  const ptrdiff_t cols = plan->nest->extent[0];
  if (cols >= QK_SHORTEST_RUN || plan->nest->extent[1] < FEWEST_ROWS || crowds_cache(plan)) return false;
  int staged_bytes = 0;  // per element, if the rows were joined
  for (int i = 0; i < plan->nest->count; i++) {
    if (access_over(plan, 0, i) == QK_STAGED) return false;
    if (access_over(plan, 1, i) == QK_STAGED && loop_stride(plan, 1, i)) staged_bytes += element_size(plan, i);
  }
  const bool fills_a_fused_vector = job->fused_lanes && cols >= job->fused_lanes;
  if (!fills_a_fused_vector) return staged_bytes && job->shortest_row && cols >= job->shortest_row;
  if (plan->in_place) return false;
  return plan->tuning->staging_nanoseconds * (float)(staged_bytes * cols) > row_overhead(plan, cols);
}

// Whether joining the second loop to a long first one would stage nothing but small patterns.
static bool second_loop_only_repeats(const qk_plan *plan) {
  const qk_nest *nest = plan->nest;
  if (nest->extent[0] > QK_LONGEST_PATTERN || nest->extent[1] < FEWEST_PERIODS) return false;
  ptrdiff_t pattern_bytes = 0;
  for (int i = 0; i < nest->count; i++) {
    if (access_over(plan, 1, i) != QK_STAGED) continue;
    if (loop_stride(plan, 1, i)) return false;
    pattern_bytes += element_size(plan, i) * nest->extent[0];
  }
  return pattern_bytes <= QK_LONGEST_PATTERN * (ptrdiff_t)sizeof(float);
}

static void join_next_loop(qk_plan *plan) {
  plan->run_loop++;
  plan->period = plan->run_length;
  plan->run_length *= plan->nest->extent[plan->run_loop];
}

static void join_loops(qk_plan *plan) {
  // Accumulators cannot be staged, so reductions deal with short rows themselves.
  const bool has_accumulators = plan->job->reduces && plan->nest->count > 1;
  if (has_accumulators || takes_rows_as_they_are(plan)) return;
  while (plan->run_loop + 1 < plan->nest->ndim && plan->run_length < QK_SHORTEST_RUN) join_next_loop(plan);
  if (plan->run_loop == 0 && second_loop_only_repeats(plan)) join_next_loop(plan);
}

void qk_choose_run(qk_plan *plan) {
  plan->run_loop = 0;
  plan->period = 1;
  plan->run_length = plan->nest->extent[0];
  if (suits_groups_kernel(plan)) {
    plan->kernel = plan->job->groups_kernel;
  } else {
    plan->kernel = plan->job->kernel;
    join_loops(plan);
  }

  int patterns = 0;
  plan->staged_count = 0;
  for (int i = 0; i < plan->nest->count; i++) {
    plan->access[i] = (uint8_t)access_over(plan, plan->run_loop, i);
    if (plan->access[i] != QK_STAGED) continue;
    plan->staged_count++;
    if (i > 0 && !is_result(plan, i) && !period_stride(plan, i)) patterns++;
  }
  plan->only_patterns = patterns > 0 && patterns == plan->staged_count;
}
