// The C core is linked into one extension module. The others reach its functions through this table, in which each
// has its own name without the prefix: `core.run` is `qk_run`.
#pragma once
#include "qkernels/binary.h"
#include "qkernels/matmul.h"

#define QK_CORE_FUNCTIONS(X) \
  X(run) X(prepare) X(prepared_bytes) X(run_prepared) X(free_prepared) \
  X(chain_init) X(chain_array) X(chain_integer) X(chain_real) X(chain_keep) X(chain_is_float) X(chain_load) \
  X(chain_load_to_cast) X(chain_apply) X(chain_rescale) X(chain_select) X(chain_store) X(chain_finish) \
  X(chain_only_converts) X(lay_out) X(move_field) X(run_matmul)

typedef struct {
#define X(name) __typeof__(qk_##name) *name;
  QK_CORE_FUNCTIONS(X)
#undef X
  const qk_step_info *steps;
} qk_core;

extern const qk_core qk_the_core;
