// The C core is linked into one extension module. The others reach its functions through this table, in which each
// has its own name without the prefix: `core.run` is `qk_run`.
#pragma once
#include "qkernels/attention.h"
#include "qkernels/binary.h"
#include "qkernels/conv.h"
#include "qkernels/graph.h"
#include "qkernels/rows.h"

#define QK_CORE_FUNCTIONS(X) \
  X(run) X(prepare) X(prepared_bytes) X(run_prepared) X(free_prepared) \
  X(graph_init) X(graph_release) X(graph_slot) X(graph_node) X(graph_array) X(graph_integer) X(graph_real) \
  X(graph_apply) X(graph_select) X(graph_rescale) X(graph_dequantize) X(graph_prepare_cast) X(graph_convert) \
  X(graph_quantize) X(graph_narrow) X(graph_store) X(graph_compile) X(graph_only_converts) X(graph_only_copies) \
  X(lay_out) X(move_field) X(run_matmul) X(run_rows) X(run_attention) \
  X(lay_out_filters) X(write_lines) X(run_conv) X(borrow_team)

typedef struct {
#define X(name) __typeof__(qk_##name) *name;
  QK_CORE_FUNCTIONS(X)
#undef X
  const qk_step_info *steps;
} qk_core;

extern const qk_core qk_the_core;
