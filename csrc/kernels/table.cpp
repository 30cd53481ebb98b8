// Compiled once for each instruction set, with OUTLAST_TABLE naming the result.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"
#include "sampling.h"

namespace outlast {

extern const Kernels OUTLAST_TABLE{
    .matrix_bytes = matrix_bytes,
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .add_rms_norm = add_rms_norm,
    .gated_silu = gated_silu,
    .rotary_angles = rotary_angles,
    .rotate_and_store = rotate_and_store,
    .attention = attention,
    .sample = sample,
};

}  // namespace outlast
