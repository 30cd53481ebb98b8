// The recurrent layers, which keep a state instead of a KV cache: a short convolution, and the gated delta rule.
//
// Both go token by token in float32, so chunked prefill and decode give the same bits.
#pragma once

#include "rowwise.h"

namespace outlast {
namespace {

constexpr int kLeastChannels = 64, kMostChannels = 512;  // in one task of a convolution
constexpr int kStripVectors = kStateStrip / kLanes;

OUTLAST_INLINE int count_sequences(const States& states, int rows) {
  int count = 0;
  while (states.row_starts[count] < rows) count++;
  return count;
}

OUTLAST_INLINE float* state_in(const States& states, int slot) {
  return slot < 0 ? nullptr : states.data + slot * states.slot_stride;
}

// A state is the rows of the input that the next row's taps span. A task keeps its channels of those rows in a ring.
void convolve(ThreadPool& pool, int rows, const Convolution& rule, StridedRows x, const States& states, float* out) {
  const int channels = rule.channels, span = (rule.taps - 1) * rule.dilation + 1,
            sequences = count_sequences(states, rows);
  const int width = min(round_up(ceil_div(sequences * channels, 2 * pool.threads()), kLeastChannels), kMostChannels);
  const int parts = ceil_div(channels, width);
  pool.reserve_thread_scratch(span * width * sizeof(float));
  parallel_for(pool, sequences * parts, [&](int task, int thread) {
    const int first = states.row_starts[task / parts], end = states.row_starts[task / parts + 1];
    const int begin = task % parts * width, count = min(channels - begin, width);
    float* const ring = static_cast<float*>(pool.thread_scratch(thread));
    const float* source = state_in(states, states.sources[first]);
    const auto input = [=](int row, int tap) { return ring + (row + tap) % span * width; };
    for (int tap = 0; tap < span - 1; tap++)
      for (int at = 0; at < count; at += kLanes)
        store(input(first, tap) + at, source ? load_first(source + tap * channels + begin + at, count - at) : Floats{});

    for (int row = first; row < end; row++) {
      const auto read = [&, offset = size_t(row) * x.stride + begin](const float* all, int at) {
        prefetch(all + offset + at, 2 * x.stride * sizeof(float));  // rows lie far apart
        return load_first(all + offset + at, count - at);
      };
      Floats sums[kMostChannels / kLanes];
      float* newest = input(row, span - 1);
      for (int at = 0; at < count; at += kLanes) {
        store(newest + at, rule.before ? read(x.first, at) * read(rule.before, at) : read(x.first, at));
        sums[at / kLanes] = rule.bias ? load_first(rule.bias + begin + at, count - at) : Floats{};
      }
      for (int tap = 0; tap < rule.taps; tap++) {
        const float *values = input(row, tap * rule.dilation), *factors = rule.weights + size_t(tap) * channels + begin;
        for (int at = 0; at < count; at += kLanes)
          sums[at / kLanes] = fma(load(values + at), load_first(factors + at, count - at), sums[at / kLanes]);
      }
      for (int at = 0; at < count; at += kLanes) {
        const Floats sum = sums[at / kLanes];
        store_first(out + size_t(row) * channels + begin + at, rule.after ? sum * read(rule.after, at) : silu(sum),
                    count - at);
      }
      if (float* saved = state_in(states, states.saves[row]))
        for (int tap = 1; tap < span; tap++)
          std::memcpy(saved + size_t(tap - 1) * channels + begin, input(row, tap), count * sizeof(float));
    }
  });
}

// One token's inputs to all the columns of a head. The two scales L2-normalize the query and the key.
struct DeltaToken {
  const float *query, *key;
  float query_scale, key_scale, overlap, decay, beta;
};

OUTLAST_INLINE float dot(const float* a, const float* b, int count) {
  Floats sums{};
  for (int at = 0; at < count; at += kLanes)
    sums = fma(load_first(a + at, count - at), load_first(b + at, count - at), sums);
  return sum_lanes(sums);
}

// Applies one token to a strip of the state's columns. One pass over the old state serves both the query and the key.
template <bool Cold>
OUTLAST_INLINE void advance(const DeltaToken& token, int key_dim, const float* from, float* to, const float* values,
                            int count, float* out) {
  Floats at_key[kStripVectors] = {}, at_query[kStripVectors] = {}, change[kStripVectors];
  for (int dim = 0; dim < key_dim; dim++) {
    const Floats key = splat(token.key[dim]), query = splat(token.query[dim]);
    OUTLAST_UNROLL
    for (int v = 0; v < kStripVectors; v++) {
      if (Cold && v * kVectorBytes % kCacheLine == 0) prefetch(from + dim * kStateStrip + v * kLanes, 2048);
      const Floats state = load(from + dim * kStateStrip + v * kLanes);
      at_key[v] = fma(state, key, at_key[v]), at_query[v] = fma(state, query, at_query[v]);
    }
  }
  OUTLAST_UNROLL
  for (int v = 0; v < kStripVectors; v++) {
    const int at = v * kLanes;
    const Floats error = load_first(values + at, count - at) - at_key[v] * (token.decay * token.key_scale);
    change[v] = error * (token.beta * token.key_scale);
    store_first(out + at, (at_query[v] * token.decay + change[v] * token.overlap) * token.query_scale, count - at);
  }
  const Floats decay = splat(token.decay);
  for (int dim = 0; dim < key_dim; dim++) {
    const Floats key = splat(token.key[dim]);
    OUTLAST_UNROLL
    for (int v = 0; v < kStripVectors; v++) {
      const int at = dim * kStateStrip + v * kLanes;
      if (Cold && v * kVectorBytes % kCacheLine == 0) prefetch_l2(from + at, key_dim * kStateStrip * sizeof(float));
      store(to + at, fma(key, change[v], load(from + at) * decay));
    }
  }
}

// A state is laid out as [value head][strip][key dimension][column]. A strip stays in the L1 cache for all the rows.
void delta_rule(ThreadPool& pool, int rows, const DeltaRule& rule, const float* qkv, const float* gates,
                const States& states, float* out) {
  const int heads = rule.value_heads, key_dim = rule.key_dim, value_dim = rule.value_dim;
  const size_t keys_at = rule.key_heads * key_dim, width = 2 * keys_at + heads * value_dim;
  const size_t strip_floats = key_dim * kStateStrip, strips = ceil_div(value_dim, kStateStrip);
  pool.reserve_thread_scratch(strip_floats * sizeof(float) + rows * sizeof(DeltaToken));
  parallel_for(pool, count_sequences(states, rows) * heads, [&](int task, int thread) {
    const size_t first = states.row_starts[task / heads], end = states.row_starts[task / heads + 1];
    const int head = task % heads;
    float* unsaved = static_cast<float*>(pool.thread_scratch(thread));
    DeltaToken* tokens = reinterpret_cast<DeltaToken*>(unsaved + strip_floats);
    for (size_t row = first; row < end; row++) {
      const float *query = qkv + row * width + head / (heads / rule.key_heads) * key_dim, *key = query + keys_at;
      const float dt = gates[(2 * row + 1) * heads + head] + rule.dt_bias[head];
      const float softplus = dt > 20 ? dt : __builtin_log1pf(__builtin_expf(dt));
      tokens[row] = {query,
                     key,
                     1 / __builtin_sqrtf((dot(query, query, key_dim) + 1e-6f) * float(key_dim)),
                     1 / __builtin_sqrtf(dot(key, key, key_dim) + 1e-6f),
                     dot(query, key, key_dim),
                     exp(splat(-__builtin_expf(rule.a_log[head]) * softplus))[0],
                     1 / (1 + __builtin_expf(-gates[2 * row * heads + head]))};
    }
    for (size_t strip = 0; strip < strips; strip++) {
      const auto place = [&](int slot) {
        return slot < 0 ? unsaved : state_in(states, slot) + (head * strips + strip) * strip_floats;
      };
      if (states.sources[first] < 0) std::memset(unsaved, 0, strip_floats * sizeof(float));
      const int column = head * value_dim + int(strip) * kStateStrip, count = (head + 1) * value_dim - column;
      for (size_t row = first; row < end; row++) {
        const float* values = qkv + row * width + 2 * keys_at + column;
        float *to = place(states.saves[row]), *result = out + row * heads * value_dim + column;
        if (row == first) {
          advance<true>(tokens[row], key_dim, place(states.sources[first]), to, values, count, result);
          continue;
        }
        for (int at = 0; at < 4 * key_dim; at += kCacheLine)  // rows lie far apart
          prefetch(tokens[row].query, 4 * width + at), prefetch(tokens[row].key, 4 * width + at);
        prefetch(values, 4 * width), prefetch(values, 4 * width + kCacheLine);
        advance<false>(tokens[row], key_dim, place(states.saves[row - 1]), to, values, count, result);
      }
    }
  });
}

}  // namespace
}  // namespace outlast
