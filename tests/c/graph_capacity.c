// A graph whose tables are full must say so, and write nothing past them.
#include <assert.h>
#include <stdio.h>

#include "qkernels/graph.h"

static void fill_slots(qk_graph *graph) {
  const qk_array array = {.type = QK_F32};
  qk_graph_init(graph);
  for (int slot = 1; slot < QK_MAX_OPERANDS; slot++) assert(qk_graph_slot(graph, &array) == slot);
  assert(!graph->is_full);
  assert(qk_graph_slot(graph, &array) < QK_MAX_OPERANDS);
  assert(graph->is_full && graph->job.count == QK_MAX_OPERANDS);
  qk_graph_release(graph);
}

static void fill_nodes(qk_graph *graph) {
  qk_graph_init(graph);
  qk_value value = qk_graph_integer(graph, 1);
  while (graph->count < QK_MOST_NODES) value = qk_graph_apply(graph, QK_STEP_abs, value, QK_NO_VALUE);
  assert(!graph->is_full);
  qk_graph_apply(graph, QK_STEP_abs, value, QK_NO_VALUE);
  assert(graph->is_full && graph->count == QK_MOST_NODES);
  qk_graph_release(graph);
}

int main(void) {
  qk_graph graph;
  fill_slots(&graph);
  fill_nodes(&graph);
  puts("a full graph says so");
}
