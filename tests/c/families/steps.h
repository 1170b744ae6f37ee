// The steps on one element, in plain C, as docs/numerics.md defines them. Only those of fused loops are here so far.
#pragma once
#include "qkernels/program.h"

// The running value of a chain.
typedef struct {
  uint32_t bits;
  bool is_float;
  bool is_unspecified;    // a step was given what the compiler would have ruled out
  bool any_sign_of_zero;  // after min, max or relu
  double exact, error;    // after a float function: its true value, and how far from that it may be
} lane;

lane integer_lane(double value);  // saturated
lane float_lane(float value);
double value_of(lane value);

// For a step that they do not know, these fail the trial.
lane integer_step(qk_step step, lane value, lane operand);
lane float_step(qk_step step, lane value, lane operand);
