// The kernels that run a chain's program. The including file has picked a vocabulary and defined BLOCK and KERNELS.
#include "qkernels/binary.h"
#include "qkernels/simd/elements.h"
#include "steps.inc"
#include "functions.inc"
#include "blocks.inc"
#include "interpreter.inc"
#include "fused_rows.inc"
#include "groups.inc"

const qk_binary_kernels KERNELS = {
    .chain = run_chain, .fused = run_fused, .groups = run_groups, .vector_bytes = VBYTES, .masks_loads = MASKS_LOADS};
