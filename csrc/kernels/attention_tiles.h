// Attention's arithmetic, for one tile of queries on one segment of the context.
//
// Lanes hold tokens for the scores, and dimensions for the values, so no dot product needs a sum across lanes.
// Scores are in units of log 2.
#pragma once

#include "kv_cache.h"

namespace outlast {
namespace {

constexpr int kSegmentTokens = 256;
constexpr int kQueryTile = 6;
// Four accumulators per query if they fit the registers: fewer loads per multiply, and fewer stalls.
template <int Queries>
constexpr int kTileVectors = 4 * Queries + 6 <= kRegisters ? 4 : 2;

static_assert(kCacheDimMultiple % (2 * kLanes) == 0 && kCacheBlockTokens % kLanes == 0);

// A softmax over part of the context, followed in memory by its weighted sum of values.
struct alignas(kVectorBytes) Partial {
  float largest, total;

  Floats* values() { return reinterpret_cast<Floats*>(this + 1); }

  void reset(int dim) {
    largest = -kInfinity;
    total = 0;
    for (int i = 0; i < dim / kLanes; i++) values()[i] = Floats{};
  }

  OUTLAST_INLINE void merge(Partial& next, int dim) {
    const float top = max(largest, next.largest);
    const Floats factors = exp2(Floats{largest - top, next.largest - top});
    const Floats mine = splat(factors[0]), theirs = splat(factors[1]);
    for (int i = 0; i < dim / kLanes; i++) values()[i] = fma(next.values()[i], theirs, values()[i] * mine);
    total = total * mine[0] + next.total * theirs[0];
    largest = top;
  }
};

struct Partials {
  Partial* first;
  int dim;

  static size_t bytes(size_t count, int dim) { return count * (sizeof(Partial) + dim * sizeof(float)); }
  Partial& operator[](size_t index) const { return first[index * (1 + dim / kLanes)]; }
  Partials from(size_t index) const { return {&(*this)[index], dim}; }
};

struct Range {
  int begin, end;

  bool empty() const { return end <= begin; }
};

// The cached tokens of one KV head in one segment. `tokens_ahead` counts up to the end of the context.
struct Segment {
  const LayerCache& cache;
  const int32_t* blocks;
  int kv_head, tokens_ahead;

  OUTLAST_INLINE CachedHalf keys(unsigned token) const {
    return cached_half(cache, blocks[token / kCacheBlockTokens], 2 * kv_head);
  }
  OUTLAST_INLINE CachedHalf values(unsigned token) const {
    return cached_half(cache, blocks[token / kCacheBlockTokens], 2 * kv_head + 1);
  }
};

// sums[q][v] += factors[q][k] * units[v][k] for each k below `depth`. `meanwhile(k)` is for prefetching.
template <int QueryStride, int DepthStride, int Queries, int Vectors, class Meanwhile>
OUTLAST_INLINE void accumulate(Ints (&sums)[Queries][Vectors], const int32_t* factors,
                               const int32_t* const (&units)[Vectors], size_t stride, int depth, Meanwhile meanwhile) {
  _Pragma("GCC unroll 1") for (size_t k = 0; k < size_t(depth); k++, factors += DepthStride) {
    meanwhile(k);
    Ints loaded[Vectors];
    OUTLAST_UNROLL
    for (int v = 0; v < Vectors; v++) loaded[v] = load<Ints>(units[v] + k * stride);
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      const Ints factor = splat(load<int32_t>(factors + query * QueryStride));
      OUTLAST_UNROLL
      for (int v = 0; v < Vectors; v++) dot_words(sums[query][v], loaded[v], factor);
    }
  }
}

// Slots outside `seen` may hold anything, and their blocks may be gone.
class AttentionTile {
 public:
  // `queries` are laid out as [pair of dimensions][query]. If `Cold`, the keys and values are not in the CPU's cache.
  template <int Queries, bool Cold>
  OUTLAST_NOINLINE void score(const Segment& segment, Range seen, const int32_t* queries, const float* query_scales) {
    constexpr int kVectors = kTileVectors<Queries>, kStripe = kVectors * kLanes;
    const int first = seen.begin / kLanes * kLanes, last = (seen.end - 1) / kLanes * kLanes;
    const int pairs = ceil_div(segment.cache.head_dim, 2),
              token_bytes = 8 * half_units(segment.cache) / kCacheBlockTokens;
    for (int start = first / kStripe * kStripe; start < seen.end; start += kStripe) {
      const int32_t* units[kVectors];
      const char* ahead[kVectors];  // blocks lie far apart, where the processor's own prefetcher does not follow
      const float* key_scales[kVectors];
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const unsigned token = min(max(start + v * kLanes, first), last), within = token % kCacheBlockTokens;
        units[v] = segment.keys(token).units + within, key_scales[v] = segment.keys(token).scales + within;
        const int later = start + kStripe + v * kLanes < segment.tokens_ahead ? start + kStripe + v * kLanes : token;
        ahead[v] = reinterpret_cast<const char*>(segment.keys(later).units) + later % kCacheBlockTokens * token_bytes;
        if (Cold)
          for (int at = 2 * pairs * kVectorBytes; at < kLanes * token_bytes; at += kCacheLine) prefetch(ahead[v], at);
      }
      Ints sums[Queries][kVectors] = {};
      accumulate<1, kQueryTile>(sums, queries, units, kCacheBlockTokens, pairs, [&](size_t pair) OUTLAST_INLINED {
        if constexpr (Cold) {
          OUTLAST_UNROLL
          for (int v = 0; v < kVectors; v++)
            for (int at = 0; at < 2 * kVectorBytes; at += kCacheLine) prefetch(ahead[v], 2 * pair * kVectorBytes + at);
        }
      });
      OUTLAST_UNROLL
      for (int query = 0; query < Queries; query++) {
        OUTLAST_UNROLL
        for (int v = 0; v < kVectors; v++)
          store(scores_[query] + start + v * kLanes,
                to_floats(sums[query][v]) * (load(key_scales[v]) * query_scales[query]));
      }
    }
    for (int token = first; token <= last; token += kLanes)
      store(value_scales_ + token, load(segment.values(token).scales + token % kCacheBlockTokens));
  }

  // Turns a query's scores into integer weights, with the values' scales folded in. Weights outside `visible` are zero.
  OUTLAST_INLINE void softmax(int query, const Range visible, const Range seen, float soft_cap, Partial& out) {
    float* scores = scores_[query];
    const int first = seen.begin / kLanes * kLanes;
    if (soft_cap)
      for (int at = first; at < seen.end; at += kLanes) store(scores + at, soft_capped(load(scores + at), soft_cap));
    for (int at = first; at < min(visible.begin, seen.end); at += kLanes)
      store(scores + at, lane_numbers() + at >= visible.begin ? load(scores + at) : splat(-kInfinity));
    for (int at = max(visible.end / kLanes * kLanes, first); at < seen.end; at += kLanes)
      store(scores + at, lane_numbers() + at < visible.end ? load(scores + at) : splat(-kInfinity));
    Floats largest = splat(-kInfinity), total{}, scaled_total{};
    Floats other = largest;  // two chains, since each comparison waits for the last
    for (int at = first, last = (seen.end - 1) / kLanes * kLanes; at <= last; at += kLanes, last -= kLanes)
      largest = max(largest, load(scores + at)), other = max(other, load(scores + last));
    const float top = max_lanes(max(largest, other));
    _Pragma("GCC unroll 2") for (int at = first; at < seen.end; at += kLanes) {
      const Floats below = load(scores + at) - top, weights = exp2(below);
      const Floats scaled = below < kLeastExponent ? Floats{} : weights * load(value_scales_ + at);  // a stale NaN
      store(scores + at, scaled);
      total += weights, scaled_total += scaled;
    }
    out.largest = top, out.total = sum_lanes(total);
    // Weights that add up to one int16 keep the sums of their products within an int32.
    const float step = steps_[query] = sum_lanes(scaled_total) / (kLargestWord - 1);
    const Floats inverse = splat(step > 1e-37f ? 1 / step : 0);
    char* words = reinterpret_cast<char*>(weights_[query]);
    _Pragma("GCC unroll 4") for (size_t at = first, end = seen.end; at < end; at += kLanes)
        store(words + 2 * at, narrowed<int16_t>(round_to_ints(load(scores + at) * inverse)));
  }

  template <int Queries>
  OUTLAST_NOINLINE void weigh_values(const Segment& segment, Range seen, Partials out) const {
    constexpr int kVectors = kTileVectors<Queries>;
    int at = 0;
    for (; at + kVectors * kLanes <= out.dim; at += kVectors * kLanes) weigh<Queries, kVectors>(segment, seen, at, out);
    if (kVectors > 2 && at < out.dim) weigh<Queries, 2>(segment, seen, at, out);
  }

 private:
  template <int Queries, int Vectors>
  OUTLAST_INLINE void weigh(const Segment& segment, Range seen, int first_dim, Partials out) const {
    constexpr unsigned kBlockPairs = kCacheBlockTokens / 2;
    const int32_t* const first = cached_half(segment.cache, 0, 2 * segment.kv_head + 1).units + first_dim;
    const size_t block_stride = segment.cache.block_stride, dim = out.dim;
    Ints sums[Queries][Vectors] = {};
    for (unsigned pair = seen.begin / 2, end = ceil_div(seen.end, 2), count; pair < end; pair += count) {
      count = min(end - pair, kBlockPairs - pair % kBlockPairs);
      const int32_t* units[Vectors] = {first + segment.blocks[pair / kBlockPairs] * block_stride +
                                       pair % kBlockPairs * dim};
      OUTLAST_UNROLL
      for (int v = 1; v < Vectors; v++) units[v] = units[0] + v * kLanes;
      accumulate<kSegmentTokens / 2, 1>(sums, weights_[0] + pair, units, dim, count, [](size_t) {});
    }
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      OUTLAST_UNROLL
      for (int v = 0; v < Vectors; v++)
        out[query].values()[first_dim / kLanes + v] = to_floats(sums[query][v]) * steps_[query];
    }
  }

  alignas(kCacheLine) float scores_[kQueryTile][kSegmentTokens], value_scales_[kSegmentTokens];
  alignas(kCacheLine) int32_t weights_[kQueryTile][kSegmentTokens / 2];
  float steps_[kQueryTile];
};

}  // namespace
}  // namespace outlast
