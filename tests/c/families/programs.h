// All that the checks know of a qk_program: how to hand one to each kernel that takes one.
#pragma once
#include "qkernels/binary.h"

// `streams` counts the result too.
static inline qk_program fused_program(qk_fused fused, int streams, int lane_bytes) {
  return (qk_program){.streams = streams, .lane_bytes = lane_bytes, .fused = fused};
}

static inline qk_program lookup_program(qk_lookup lookup, int streams) {
  return (qk_program){.streams = streams, .lookup = lookup};
}

static inline qk_program groups_program(qk_groups groups) { return (qk_program){.groups = groups}; }
