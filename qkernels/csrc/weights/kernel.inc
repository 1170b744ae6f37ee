// The including file has picked a vocabulary and defined KERNELS.
#include "qkernels/simd/elements.h"
#include "qkernels/weights.h"
#include "quads.inc"
#include "codes.inc"
#include "parameters.inc"
#include "columns.inc"

const qk_codec_kernels KERNELS = {
    .gather = gather,
    .widen = widen,
    .decode_parameters = decode_parameters,
    .write_codes = write_codes,
    .read_codes = read_codes,
    .read_weights = read_weights,
};
