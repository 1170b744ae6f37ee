// Picks the fastest kernel for a graph. All give the same results.
#include "nodes.h"
#include "qkernels/binary.h"

enum {
  HEAVY_COST = 25,            // of a float function, in light steps
  FEWEST_ESTIMATED = 1024,    // elements, for which threads or tables could pay
  SHORTEST_LOOKUP_ROW = 128,  // staged parameters would rule out tables
};

// In light steps.
static int cost_of(const qk_graph *graph) {
  int cost = 1;
  for (qk_value value = 1; value < graph->count; value++) {
    const int step = graph->nodes[value].opcode - QK_OP_FLOAT;
    const bool is_heavy = step >= 0 && step < QK_STEP_COUNT && qk_steps[step].is_heavy;
    if (!leaf_of(graph, value)) cost += is_heavy ? HEAVY_COST : 1;
  }
  return cost;
}

static float nanoseconds_per_element(const qk_graph *graph, int cost) {
  int bytes = 0;
  for (int slot = 0; slot < graph->job.count; slot++) bytes += qk_size(graph->job.operands[slot].type);
  return 0.004f * (float)bytes + 0.001f * (float)(cost * graph->program->lane_bytes);
}

static ptrdiff_t distinct_elements(const qk_array *array) {
  ptrdiff_t count = 1;
  for (int axis = 0; axis < array->ndim; axis++) count *= array->strides[axis] ? array->shape[axis] : 1;
  return count;
}

// Whether the graph maps one array of bytes to another, with other operands so small that tables may pay.
static bool tabulate(qk_graph *graph, const qk_backend *backend, int cost) {
  qk_job *job = &graph->job;
  const int saved = cost - backend->lookup->cost;
  if (saved < 2 || qk_size(job->operands[0].type) != 1 || job->more_results || job->scratch_bytes) return false;
  qk_lookup lookup = {.direct = job->kernel, .shortest = 256 * cost / saved + 128};
  const ptrdiff_t most_tables = qk_job_size(job) / lookup.shortest;
  for (int slot = 1; slot < job->count; slot++) {
    if (distinct_elements(&job->operands[slot]) <= most_tables) continue;
    if (lookup.input || qk_size(job->operands[slot].type) != 1) return false;
    lookup.input = slot;
  }
  if (!lookup.input) return false;
  graph->program->lookup = lookup;
  job->kernel = backend->lookup->run;
  job->fused_lanes = 0;
  job->shortest_row = SHORTEST_LOOKUP_ROW;
  job->planes_input = lookup.input;
  job->nanoseconds = nanoseconds_per_element(graph, QK_MIN(cost, 2 * backend->lookup->cost));
  return true;
}

static void describe_kernel(qk_graph *graph, const qk_binary_kernels *kernels) {
  qk_job *job = &graph->job;
  const qk_program *program = graph->program;
  const bool is_fused = program->fused.loop;
  job->kernel = is_fused ? kernels->fused : kernels->chain;
  job->fused_lanes = is_fused ? kernels->vector_bytes / program->lane_bytes : 0;
  job->packs = qk_size(job->operands[0].type) < program->lane_bytes;
  job->shortest_row = program->lane_bytes < 4 && kernels->masks_loads ? job->fused_lanes * 2 / 3 : 0;
  job->context.program = program;
  job->context_bytes = program->code_offset + program->length * (int)sizeof(qk_instruction);
  job->scratch_bytes = qk_interpreter_bytes(program) > QK_MOST_STACK_BYTES ? qk_interpreter_bytes(program) : 0;
  job->nanoseconds = 0;
}

const char *qk_graph_compile(qk_graph *graph, const qk_backend *backend) {
  chain steps;
  const bool is_chain = qk_find_chain(graph, &steps);
  const bool is_narrow = is_chain && qk_narrow_chain(graph, &steps);
  qk_start_program(graph);
  if (is_narrow) graph->program->lane_bytes = steps.lane_bytes;
  const bool is_fused = is_chain && qk_fuse_chain(graph, steps, backend);
  if (!is_fused) is_narrow ? qk_emit_narrow_chain(graph, &steps) : qk_emit_graph(graph);
  describe_kernel(graph, backend->binary);
  if (qk_job_size(&graph->job) >= FEWEST_ESTIMATED) {
    const int cost = cost_of(graph);
    graph->job.nanoseconds = nanoseconds_per_element(graph, cost);
    if (!is_narrow && tabulate(graph, backend, cost)) return "lookup";
  }
  if (is_narrow) return is_fused ? "fused_narrow" : "chain_narrow";
  return is_fused ? "fused" : "chain";
}

void qk_graph_only_converts(qk_graph *graph, const qk_backend *backend, qk_value scale, qk_value zero_point,
                            qk_code_rule rule) {
  enum { TENSOR = 1 };  // the first node
  if (!qk_array_of(graph, TENSOR) || !qk_array_of(graph, scale)) return;
  const qk_type from = graph->job.operands[1].type;
  const qk_type to = graph->job.operands[0].type;
  const qk_type code = qk_size(to) == 1 ? to : from;
  const qk_type real = qk_size(to) == 1 ? from : to;
  if (qk_size(code) != 1 || code == QK_BOOL || real > QK_BF16) return;
  graph->program->groups = (qk_groups){
      .source = 1,
      .scale = graph->nodes[scale].slot,
      .zero_point = (uint8_t)qk_slot_of_leaf(graph, zero_point),
      .from = from,
      .to = to,
      .scale_type = qk_type_of(graph, scale),
      .zero_point_type = qk_type_of(graph, zero_point),
      .rule = rule,
  };
  graph->job.groups_kernel = backend->binary->groups;
}
