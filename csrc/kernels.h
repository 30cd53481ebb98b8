// The operations that every instruction set implements, and their arguments.
//
// Activations are dense float32 rows. The kernels are batch-invariant: within one instruction set, a row's result has
// the same bits whatever the other rows and the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace outlast {

// What a group's scale can be. `Quantized` in backends/weights.py explains each kind.
enum class ScaleKind { kFloat, kShort, kHalf, kExponent, kInteger, kFp8 };

struct WeightFormat {
  int bits;       // 12 or 8 for floats, which are quantized as they are packed; 2 to 8 for a checkpoint's integers
  int group = 0;  // the inputs that share one of the checkpoint's scales. 0 for floats
  ScaleKind scale = ScaleKind::kFloat;
  bool has_minimums = false, has_table = false;
  int8_t table[16] = {};  // the levels of 4 bits. A table for 8 bits is always E4M3's
};

// Weights in an instruction set's private layout (kernels/weight_layout.h).
struct Matrix {
  uint8_t* data;
  int outputs, inputs;
  WeightFormat format;
  const int32_t* order = nullptr;       // the inputs in the order in which they are packed
  const float* input_scales = nullptr;  // per-input factors. Not allowed with an order, or in an embedding
};

constexpr int kRoundedGroup = 64, kSuperBlock = 256;

// Rows of a quantized checkpoint, as `IntegerRows` in backends/weights.py. What a format lacks is null.
struct IntegerRows {
  const uint8_t* values;
  ptrdiff_t row_stride, input_stride;
  const uint8_t* zeros;
  const float* scales;
  const float *minimums = nullptr, *scale_factors = nullptr, *minimum_factors = nullptr;
};

// A matmul's destination: some columns of wider rows.
struct Columns {
  float* first;
  size_t row_stride;
  const float* start;   // what the result is added to, or null: a bias, or the columns themselves
  size_t start_stride;  // 0 for a bias
};

enum class Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kSigmoid, kRelu2 };

// gpt-oss's SwiGLU: inputs alternate between gate and value, and both are clamped.
struct ClampedGate {
  float steepness, limit;
};

// What turns a row into half as many values: activation(its first half) * its second half.
struct Gate {
  Activation activation;
  ClampedGate clamped;  // replaces the activation, unless its limit is 0
};

constexpr int kGatedMultiple = 32;  // a matmul can apply a gate if each half is a multiple of this

// out = x * matrix^T, for the rows of `x` that `sources` lists, or for its first `rows` if `sources` is null.
struct Matmul {
  const Matrix* matrix;
  int rows;
  const float* x;
  const int32_t* sources;
  Columns out;
  const Gate* gate = nullptr;
  const Activation* activation = nullptr;  // of each output, in place of a gate
};

struct StridedRows {
  const float* first;
  int stride;
};

struct Norm {
  const float *weight, *bias;  // the bias may be null
  float eps;
  bool centered;   // LayerNorm; otherwise RMSNorm
  int groups = 1;  // for add_norm: the weights cover this many rows, and then repeat
};

// RoPE. For each pair of dimensions: its frequency, and which of a row's kAxes positions rotates it.
constexpr int kAxes = 3;
struct Rotary {
  const float* frequencies;
  const int32_t* axes;
  int pairs;
  float amplitude;
  float query_growth;  // if not 0, a query's factor is 1 + query_growth * log(1 + position / query_period)
  int query_period;
};

// The norms and RoPE applied to each head before attention. Any of the pointers may be null.
struct HeadTransform {
  const Norm *query_norm, *key_norm, *value_norm;
  const float* angles;
  int pairs;
  bool scales_queries = false;  // each row of `angles` ends with the factor
};

// What latent attention does to a token before it is cached.
struct LatentTransform {
  Norm norm;
  const float* angles;
  bool is_interleaved;  // RoPE pairs each even dimension with the next
};

// Sparse attention. A row of `groups` has the `top_k` chosen groups of tokens in order, then the incomplete one. It is
// unused while the row's context has no more complete groups than that.
struct Selection {
  const int32_t* groups;  // null: attention is dense
  int top_k, group_tokens;
};

struct AttentionParams {
  float scale;
  float soft_cap;                         // 0 for none
  int window;                             // the tokens that a query sees, its own included. 0 for all
  const int32_t* visible_ends = nullptr;  // for each row, one past the last position that it sees. Null: causal
  const float* sinks = nullptr;           // for each head, the score of one more token, whose value is 0
  Selection selection = {};               // only with causal attention, no window and a cache that is not latent
};

// As `Ops.encoder_attention`. A row of its input is the query heads, then the key heads, then the value heads.
struct EncoderAttention {
  int heads, kv_heads, head_dim;
  float scale;
  int reach;  // how far a query sees to each side. 0 for all
  // By head, then by the query's position less the key's, which may be negative. A vector may be read past the longest.
  const float* biases = nullptr;
  int bias_stride = 0;
};

constexpr int kCacheBlockTokens = 16;
constexpr int kCacheDimMultiple = 32, kMaxHeadDim = 512;

// One layer's keys and values, as kernels/kv_cache.h lays them out.
struct LayerCache {
  int32_t* data;
  size_t block_stride;  // in elements
  int kv_heads, head_dim, padded_dim, cell_bytes;
  int rotated_dim = 0;  // if not 0, the cache is latent (kernels/latent_cache.h), and a query has this many more values
};

// Sequence s owns rows [row_starts[s], row_starts[s + 1]), which are the last of its context.
struct Sequences {
  const int32_t* row_starts;
  const int32_t* context_lengths;
  const int32_t* block_tables;
  int table_stride;
};

// One recurrent layer's states. A sequence starts from its first row's slot in `sources`. The state after a row goes to
// its slot in `saves`. A negative slot reads as zeros, and saves nothing. Only a last row may overwrite the source.
struct States {
  float* data;
  size_t slot_stride;
  const int32_t *row_starts, *sources, *saves;
};

constexpr int kStateStrip = 32;  // a head's state is padded to a multiple of this many columns

// A causal depthwise convolution. With gates it is after * convolution(before * x), and without, SiLU follows it.
struct Convolution {
  int channels, taps;
  const float *weights, *bias;                      // [tap][channel]. The bias may be null
  const float *before = nullptr, *after = nullptr;  // with the stride of x
  int dilation = 1;                                 // the rows from one tap to the next
};

// What makes a Selection, as `Ops.sparse_attention` describes it. kernels/indexer.h lays out the pooled keys.
struct Indexer {
  int heads, dim, pairs, top_k, group_tokens;
  Norm query_norm, key_norm;
  const float* angles;
  int32_t* pooled_keys;
  size_t block_stride;  // in elements
};

// As `NgramHash` in backends/protocol.py, with a multiplier for each of the `tokens` and a size for each head.
struct NgramHash {
  int tokens, heads, boundary_id;
  const int64_t *multipliers, *sizes;
};

// Mamba-2, as `Ops.selective_scan` describes it. A row of `steps` has each head's dt, before its bias and softplus.
struct SelectiveScan {
  int groups, heads, state_dim, head_dim;
  const float *a_log, *dt_bias, *skips;
  float least_step, largest_step;
  StridedRows gates, steps;
};

struct DeltaRule {
  int key_heads, value_heads, key_dim, value_dim;
  const float *a_log, *dt_bias;
};

struct TokenIds {
  const int32_t* ids;
  int count;
};

constexpr int32_t kNonFiniteLogits = -1, kNoTokenAllowed = -2;

struct SamplingRow {
  double temperature, top_p, min_p, uniform;
  double repetition_penalty, frequency_penalty, presence_penalty;
  int top_k;
  TokenIds history;  // the prompt, then the output; empty without penalties
  int prompt_length;
  TokenIds allowed, banned, biased;  // an empty `allowed` allows all
  const float* biases;
  const uint8_t* mask;  // a bit for each token that is allowed; null allows all
  int32_t token;        // out: the sampled token or a failure. In: if not negative, scored instead of sampling
  bool scores_adjusted;
  int top_count;  // logprobs wanted beside the token's; negative for none at all
  float logprob;
  int rank;
  int32_t* top_ids;  // unordered
  float* top_logprobs;
};

struct Kernels {
  size_t (*matrix_bytes)(const Matrix&);
  // `source` holds `rows` of the matrix's rows, from `first_row` on. The matrix starts zeroed, except for its order.
  void (*pack)(ThreadPool&, const Matrix&, int first_row, int rows, const float* source);
  void (*pack_integers)(ThreadPool&, const Matrix&, int first_row, int rows, const IntegerRows& source);
  // Writes dense IntegerRows, in groups of kRoundedGroup.
  void (*round_rows)(ThreadPool&, int rows, int inputs, int bits, const float* source, uint8_t* values, uint8_t* zeros,
                     float* scales);
  void (*embed)(ThreadPool&, int rows, const Matrix&, const int32_t* token_ids, float scale, float* out);
  void (*matmuls)(ThreadPool&, int count, const Matmul*);
  void (*add)(ThreadPool&, int rows, int width, float* residual, const float* update);
  // Adds `update`, if any, to `residual` in place, then normalizes it into `out`.
  void (*add_norm)(ThreadPool&, int rows, int width, float* residual, const float* update, const Norm&, float* out);
  // activation(x), times `values` if given. An `x` with a stride of 1 is broadcast along each row.
  void (*activate)(ThreadPool&, int rows, int width, Activation, StridedRows x, StridedRows values, float* out);
  void (*gate_clamped)(ThreadPool&, int rows, int width, const float* x, ClampedGate, float* out);
  // Each output row is a sum of `top_k` rows of `parts`, weighted by its row of `routes` (experts.h).
  void (*moe_sum)(ThreadPool&, int rows, int width, int top_k, const float* parts, const int32_t* places,
                  const float* routes, float* out);
  void (*scale)(ThreadPool&, int rows, int width, float* x, float factor);
  void (*soft_cap)(ThreadPool&, int rows, int width, float* x, float cap);
  // Each row of `out` is `pairs` cosines, then as many sines, then the queries' factor if there is one.
  void (*rotary_angles)(ThreadPool&, int rows, const int32_t* positions, const Rotary&, float* out);
  void (*rotate_and_store)(ThreadPool&, int rows, int heads, const float* qkv, const HeadTransform&, const LayerCache&,
                           const int32_t* slots, float* queries);
  // Caches each row's latent vector and rotated key. `queries` are the dimensions to rotate, head by head, and they go
  // to the end of each head of `absorbed`.
  void (*store_latents)(ThreadPool&, int rows, int heads, StridedRows queries, const float* latents,
                        const LatentTransform&, const LayerCache&, const int32_t* slots, float* absorbed);
  void (*attention)(ThreadPool&, int rows, int heads, const float* queries, const LayerCache&, const Sequences&,
                    const AttentionParams&, float* out);
  // Normalizes and rotates the queries and keys in place.
  void (*encoder_attention)(ThreadPool&, int rows, const EncoderAttention&, const HeadTransform&,
                            const int32_t* row_starts, float* qkv, float* out);
  void (*convolve)(ThreadPool&, int rows, const Convolution&, StridedRows x, const States&, float* out);
  // A row of `gates` is b for each head (beta's logit), then a (dt before its bias and softplus).
  void (*delta_rule)(ThreadPool&, int rows, const DeltaRule&, const float* qkv, const float* gates, const States&,
                     float* out);
  void (*selective_scan)(ThreadPool&, int rows, const SelectiveScan&, const float* xbc, const States&, float* out);
  // Caches the pooled keys that the rows complete, and writes a Selection's groups. A row of `projected` has each
  // head's query, then the key.
  void (*select_groups)(ThreadPool&, int rows, const Indexer&, const float* projected, const int32_t* slots,
                        const States&, const Sequences&, int32_t* groups);
  // Writes each head's row of the embedding table.
  void (*hash_ngrams)(ThreadPool&, int rows, const NgramHash&, const int32_t* token_ids, const States&, int32_t* out);
  // These three are those of `Ops`, for `count` streams of `width` values.
  void (*mix_streams)(ThreadPool&, int rows, int count, int width, const float* logits, const float* streams,
                      float* out);
  void (*add_to_streams)(ThreadPool&, int rows, int count, int width, float* streams, const float* logits,
                         const float* update);
  void (*gate_by_match)(ThreadPool&, int rows, int count, int width, const float* queries, const float* keys,
                        const float* values, float* out);
  void (*sample)(ThreadPool&, int rows, int vocab, const float* logits, SamplingRow* requests);

  void linear(ThreadPool& pool, int rows, const float* x, const Matrix& matrix, const Columns& out) const {
    const Matmul matmul{&matrix, rows, x, nullptr, out};
    matmuls(pool, 1, &matmul);
  }
};

}  // namespace outlast
