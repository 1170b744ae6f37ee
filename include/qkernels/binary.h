// The kernels that run a chain's program.
#pragma once
#include "qkernels/program.h"

typedef struct qk_binary_kernels {
  qk_kernel *chain;   // runs any program
  qk_kernel *fused;   // runs one that has a loop of its own
  qk_kernel *groups;  // runs one that only converts, as a job's `groups_kernel`
  int vector_bytes;
  bool masks_loads;
} qk_binary_kernels;

typedef struct qk_lookup_kernels {
  qk_kernel *run;
  int cost;  // in light instructions of a chain
} qk_lookup_kernels;

typedef struct {
  qk_fused_loop *loop;
  uint64_t key;
  const char *name;
} qk_named_loop;

typedef struct qk_fused_loops {
  qk_fused_loop *(*find)(uint64_t key);  // NULL if there is none
  const qk_named_loop *all;              // ended by a row without a name
} qk_fused_loops;
