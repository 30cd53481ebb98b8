// The operations that every instruction set implements, and their arguments.
//
// Activations are dense float32 rows. Within one set, a row's result has the same bits whatever the
// other rows and the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace outlast {

// Weights in a set's private layout (kernels/weight_formats.h). `bits` is 12 or 8.
struct Matrix {
  uint8_t* data;
  int outputs, inputs, bits;
};

constexpr int kCacheBlockTokens = 16;
constexpr int kCacheDimMultiple = 32;

// One layer's float16 keys and values. For each KV head a block holds keys as [padded_dim][tokens],
// then values as [tokens][padded_dim].
struct LayerCache {
  uint16_t* data;
  size_t block_stride;  // in elements
  int kv_heads, head_dim, padded_dim;
};

// Sequence s owns rows [row_starts[s], row_starts[s + 1]), which are the last of its context.
struct Sequences {
  const int32_t* row_starts;
  const int32_t* context_lengths;
  const int32_t* block_tables;
  int table_stride;
};

struct TokenIds {
  const int32_t* ids;
  int count;
};

constexpr int32_t kNonFiniteLogits = -1, kNoTokenAllowed = -2;

struct SampleRow {
  double temperature, top_p, min_p, uniform;
  double repetition_penalty, frequency_penalty, presence_penalty;
  int top_k;
  TokenIds history;  // the prompt, then the output; empty without penalties
  int prompt_length;
  TokenIds allowed, banned, biased;  // an empty `allowed` allows all
  const float* biases;
  int32_t token;  // out: the draw or one of the two failures. In: if not negative, scored instead of drawn
  bool scores_adjusted;
  int top_count;  // logprobs wanted beside the token's; negative for none at all
  float logprob;
  int rank;
  int32_t* top_ids;  // unordered
  float* top_logprobs;
};

struct Kernels {
  size_t (*matrix_bytes)(int outputs, int inputs, int bits);
  // The matrix starts zeroed; `source` holds `rows` of its rows, from `first_row` on.
  void (*pack)(ThreadPool&, const Matrix&, int first_row, int rows, const float* source);
  void (*embed)(ThreadPool&, int rows, const Matrix&, const int32_t* token_ids, float* out);
  void (*linear)(ThreadPool&, int rows, const float* x, const Matrix&, const float* bias, float* out);
  // Adds `update`, if any, to `residual` in place, then normalizes it into `out`.
  void (*add_rms_norm)(ThreadPool&, int rows, int width, float* residual, const float* update, const float* weight,
                       float eps, float* out);
  void (*gated_silu)(ThreadPool&, int rows, int width, const float* gate_up, float* out);
  // Each row of `out` is `pairs` cosines, then as many sines.
  void (*rotary_angles)(ThreadPool&, int rows, int pairs, const int32_t* positions, const float* frequencies,
                        float* out);
  void (*rotate_and_store)(ThreadPool&, int rows, int heads, const float* qkv, const float* angles, const LayerCache&,
                           const int32_t* slots, float* queries);
  void (*attention)(ThreadPool&, int rows, int heads, const float* queries, const LayerCache&, const Sequences&,
                    float scale, float* out);
  void (*sample)(ThreadPool&, int rows, int vocab, const float* logits, SampleRow* requests);
};

}  // namespace outlast
