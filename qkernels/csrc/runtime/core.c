#include "qkernels/core.h"

#define X(name) .name = qk_##name,
const qk_core qk_the_core = {QK_CORE_FUNCTIONS(X).steps = qk_steps};
#undef X
