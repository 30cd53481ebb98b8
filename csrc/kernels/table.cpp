// Compiled once for each instruction set, with OUTLAST_TABLE naming the result.
#include "attention.h"
#include "encoder_attention.h"
#include "indexer.h"
#include "linear.h"
#include "packing.h"
#include "recurrence.h"
#include "rounding.h"
#include "rowwise.h"
#include "sampling.h"
#include "selective_scan.h"
#include "streams.h"

namespace outlast {

extern const Kernels OUTLAST_TABLE{
    .matrix_bytes = matrix_bytes,
    .pack = pack,
    .pack_integers = pack_integers,
    .round_rows = round_rows,
    .embed = embed,
    .matmuls = matmuls,
    .add = add,
    .add_norm = add_norm,
    .activate = activate,
    .gate_clamped = gate_clamped,
    .moe_sum = moe_sum,
    .scale = scale,
    .soft_cap = soft_cap,
    .rotary_angles = rotary_angles,
    .rotate_and_store = rotate_and_store,
    .store_latents = store_latents,
    .attention = attention,
    .encoder_attention = encoder_attention,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .selective_scan = selective_scan,
    .select_groups = select_groups,
    .hash_ngrams = hash_ngrams,
    .mix_streams = mix_streams,
    .add_to_streams = add_to_streams,
    .gate_by_match = gate_by_match,
    .sample = sample,
};

}  // namespace outlast
