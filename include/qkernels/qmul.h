// ele_qmul and ele_qadd for 8-bit results with one zero point per tensor.
#pragma once
#include "qkernels/job.h"

// The multipliers are float32. Addition has two, which are both splats or both not.
enum { QK_QMUL_RESULT, QK_QMUL_LHS, QK_QMUL_RHS, QK_QMUL_MULTIPLIER, QK_QMUL_RHS_MULTIPLIER };

// Up to this, no value leaves int32 before it is rounded.
#define QK_QMUL_LARGEST_MULTIPLIER 16384.0f

// Indexed as the first three streams.
typedef struct qk_qmul_program {
  bool is_signed[3];
  int zero_point[3];
} qk_qmul_program;

typedef struct qk_qmul_kernels {
  qk_kernel *multiply, *add;
} qk_qmul_kernels;
