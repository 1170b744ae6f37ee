// Makes a check of each line of ops.h. The including file has picked a vocabulary and defined CHECK_VOCABULARY.
#include <math.h>

#include "harness/buffers.h"
#include "harness/check.h"
#include "harness/numbers.h"
#include "harness/random.h"
#include "qkernels/simd/elements.h"

#include "claims.inc"
#include "lanes.inc"
#include "across.inc"
#include "memory.inc"

enum { TRIALS = 1000 };

// What an op and its claim see of each type of lane. Sums and products of these integers do not overflow.
typedef vf32 F32_vector;
typedef vi32 S32_vector, S16_vector, U16_vector, S8_vector, U8_vector;
typedef float F32_lane;
typedef int64_t S32_lane, S16_lane, U16_lane, S8_lane, U8_lane;

// The list is read twice: for functions that are named after their lines, and then for the calls.
#define JOINED(name, line) name##_##line
#define AT_LINE(name, line) JOINED(name, line)
#define RUN AT_LINE(run, __LINE__)
#define CLAIM AT_LINE(claim, __LINE__)

#define NAME_INPUTS(type) \
  __attribute__((unused)) const type a = (type)inputs[0]; \
  __attribute__((unused)) const type b = (type)inputs[1]; \
  __attribute__((unused)) const type c = (type)inputs[2]
#define LANEWISE(from_type, to_type, op, condition) \
  static vi32 RUN(const vi32 inputs[INPUTS]) { \
    NAME_INPUTS(from_type##_vector); \
    return (vi32)(op); \
  } \
  static bool CLAIM(const double inputs[INPUTS], double got) { \
    NAME_INPUTS(from_type##_lane); \
    return condition; \
  }
#define LOAD(type_name, op) static vi32 RUN(const void *from) { return (vi32)(op); }
#define PACK(from_type, to_type, op) static vi32 RUN(const vi32 *v) { return op; }
#define OTHER(op, trial)
#include "ops.h"
#undef LANEWISE
#undef LOAD
#undef PACK
#undef OTHER

void CHECK_VOCABULARY(void) {
#define LANEWISE(from_type, to_type, op, condition) \
  check(lanewise_trial, &(lanewise_op){.from = QK_##from_type, .to = QK_##to_type, .run = RUN, .claim = CLAIM}, \
        TRIALS, "%s", #op);
#define LOAD(type_name, op) check(widening_trial, &(load_op){.type = QK_##type_name, .run = RUN}, TRIALS, "%s", #op);
#define PACK(from_type, to_type, op) \
  check(pack_trial, &(pack_op){.from = QK_##from_type, .to = QK_##to_type, .run = RUN}, TRIALS, "%s", #op);
#define OTHER(op, trial) check(trial, NULL, TRIALS, "%s", #op);
#include "ops.h"
}
