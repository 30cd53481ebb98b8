// Attention's arithmetic, for one tile of queries on one segment of the context.
//
// Lanes hold tokens for the scores, and dimensions for the values, so no dot product needs a sum across lanes.
// Scores are in units of log 2.
#pragma once

#include "attention_segments.h"

namespace outlast {
namespace {

constexpr int kQueryTile = 6;
constexpr float kLog2E = 1.44269504f;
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

  // How to add the values of the next part.
  struct Factors {
    float mine, theirs;

    OUTLAST_INLINE Floats apply(Floats values, Floats next) const { return fma(next, splat(theirs), values * mine); }
  };

  OUTLAST_INLINE Factors merge_totals(float next_largest, float next_total) {
    const float top = max(largest, next_largest);
    const Floats factors = exp2(Floats{largest - top, next_largest - top});
    total = total * factors[0] + next_total * factors[1];
    largest = top;
    return {factors[0], factors[1]};
  }

  OUTLAST_INLINE void merge(Partial& next, int dim) {
    if (next.total == 0) return;  // its query sees none of that part
    const Factors factors = merge_totals(next.largest, next.total);
    for (int i = 0; i < dim / kLanes; i++) values()[i] = factors.apply(values()[i], next.values()[i]);
  }
};

struct Partials {
  Partial* first;
  int dim;

  static size_t bytes(size_t count, int dim) { return count * (sizeof(Partial) + dim * sizeof(float)); }
  Partial& operator[](size_t index) const { return first[index * (1 + dim / kLanes)]; }
  Partials from(size_t index) const { return {&(*this)[index], dim}; }
};

// Queries as integers, laid out as [tile][pair of dimensions][query], and their scales.
struct QueryTiles {
  int32_t* pairs;
  float* scales;
  int dim;

  QueryTiles from(int tile_start) const { return {pairs + tile_start * dim / 2, scales + tile_start, dim}; }

  template <class Cell>
  OUTLAST_INLINE void write(int query, const Cache<Cell>& cache, const float* values, float scale) const {
    const QuantizedHead<int16_t> head(cache, values, kMaxKeyNorm);
    head.scatter_pairs(cache.used_dim, from(query - query % kQueryTile).pairs + query % kQueryTile, kQueryTile);
    scales[query] = head.scale * scale * kLog2E / float(cache.rotation);
  }
};

// Slots outside `seen` may hold anything, and their blocks may be gone. With `Streams`, each load from a half also
// prefetches the same place in a later half.
template <class Cell>
class AttentionTile {
  static constexpr size_t kPairBytes = 2 * sizeof(Cell);

 public:
  // Scores the part of the keys that lies `offset` bytes into each half. A later part adds to the scores of the first.
  template <int Queries, bool Streams>
  OUTLAST_NOINLINE void score(const Segment& segment, Range seen, const Cache<Cell>& part, size_t offset,
                              QueryTiles queries) {
    constexpr int kVectors = kTileVectors<Queries>, kStripe = kVectors * kLanes;
    constexpr size_t kStride = kCacheBlockTokens * kPairBytes;
    const int first = seen.begin / kLanes * kLanes, last = (seen.end - 1) / kLanes * kLanes;
    const size_t scales_at = offset + part.scales_at, end = offset + ceil_div(part.used_dim, 2) * kStride;
    for (int start = first / kStripe * kStripe; start < seen.end; start += kStripe) {
      const char *cells[kVectors], *later[kVectors], *key_scales[kVectors];
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const unsigned token = min(max(start + v * kLanes, first), last), within = token % kCacheBlockTokens;
        const char* const* half = segment.keys + token / kCacheBlockTokens;
        cells[v] = *half + within * kPairBytes, key_scales[v] = *half + scales_at + within * sizeof(float);
        if (Streams) later[v] = half[kHalvesAhead], prefetch_l2(later[v], scales_at);
      }
      Ints sums[Queries][kVectors] = {};
      const int32_t* factors = queries.pairs;
      _Pragma("GCC unroll 1") for (size_t at = offset; at < end; at += kStride, factors += kQueryTile) {
        Ints loaded[kVectors];
        OUTLAST_UNROLL
        for (int v = 0; v < kVectors; v++) {
          if (Streams && v * kLanes % kCacheBlockTokens == 0) prefetch_l2(later[v], at);
          loaded[v] = load_words<Cell>(cells[v] + at);
        }
        accumulate<1>(sums, factors, loaded);
      }
      const auto write = [&](bool adds) OUTLAST_INLINED {
        OUTLAST_UNROLL
        for (int query = 0; query < Queries; query++) {
          OUTLAST_UNROLL
          for (int v = 0; v < kVectors; v++) {
            float* to = scores_[query] + start + v * kLanes;
            const Floats scores = to_floats(sums[query][v]) * (load(key_scales[v]) * queries.scales[query]);
            store(to, adds ? load(to) + scores : scores);
          }
        }
      };
      offset ? write(true) : write(false);
    }
  }

  // Turns the scores into integer weights, with the values' scales folded in, and adds their totals to `merged`. Each
  // pass covers all the queries, so that one query's sum across lanes overlaps the work of the next.
  OUTLAST_NOINLINE void softmax(int queries, const Segment& segment, const Range* visible, const Range seen,
                                float soft_cap, Partials merged, Prefetcher& prefetcher) {
    const size_t first = seen.begin / kLanes * kLanes, end = seen.end;
    float tops[kQueryTile], totals[kQueryTile];
    for (size_t at = first; at < end; at += kLanes)
      store(value_scales_ + at,
            load(segment.values[at / kCacheBlockTokens] + cache_.scales_at + at % kCacheBlockTokens * sizeof(float)));
    for (int query = 0; query < queries; query++) tops[query] = mask(scores_[query], visible[query], seen, soft_cap);
    for (int query = 0; query < queries; query++) {
      prefetcher.fetch_some();
      float* scores = scores_[query];
      const Floats top = splat(tops[query]);
      Floats total{}, scaled_total{};
      _Pragma("GCC unroll 2") for (size_t at = first; at < end; at += kLanes) {
        const Floats below = load(scores + at) - top, weights = exp2(below);
        const Floats scaled = below < kLeastExponent ? Floats{} : weights * load(value_scales_ + at);  // a stale NaN
        store(scores + at, scaled);
        total += weights, scaled_total += scaled;
      }
      // Weights that add up to one int16 keep the sums of their products within an int32.
      totals[query] = sum_lanes(total), steps_[query] = sum_lanes(scaled_total) * (1 / (kLargestWord - 1));
    }
    for (int query = 0; query < queries; query++) {
      const Floats inverse = splat(steps_[query] > 1e-37f ? 1 / steps_[query] : 0);
      char* words = reinterpret_cast<char*>(weights_[query]);
      _Pragma("GCC unroll 4") for (size_t at = first; at < end; at += kLanes)
          store(words + 2 * at, narrowed<int16_t>(round_to_ints(load(scores_[query] + at) * inverse)));
      if (visible[query].empty())
        steps_[query] = 0, factors_[query] = {1, 0};
      else
        factors_[query] = merged[query].merge_totals(tops[query], totals[query]);
    }
  }

  template <int Queries, bool Streams>
  OUTLAST_NOINLINE void weigh_values(const Segment& segment, Range seen, Partials merged) const {
    constexpr int kVectors = kTileVectors<Queries>;
    int at = 0;
    for (; at + kVectors * kLanes <= merged.dim; at += kVectors * kLanes)
      weigh<Queries, kVectors, Streams>(segment, seen, at, merged);
    if (kVectors > 2 && at < merged.dim) weigh<Queries, 2, Streams>(segment, seen, at, merged);
  }

  explicit AttentionTile(const Cache<Cell>& cache) : cache_(cache) {}

 private:
  template <int Stride, int Queries, int Vectors>
  static OUTLAST_INLINE void accumulate(Ints (&sums)[Queries][Vectors], const int32_t* factors,
                                        const Ints (&loaded)[Vectors]) {
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      const Ints factor = splat(load<int32_t>(factors + query * Stride));
      OUTLAST_UNROLL
      for (int v = 0; v < Vectors; v++) dot_words(sums[query][v], loaded[v], factor);
    }
  }

  // Caps the scores, hides those outside `visible`, and returns the largest.
  static OUTLAST_INLINE float mask(float* scores, const Range visible, const Range seen, float soft_cap) {
    const int first = seen.begin / kLanes * kLanes;
    if (soft_cap)
      for (int at = first; at < seen.end; at += kLanes) store(scores + at, soft_capped(load(scores + at), soft_cap));
    for (int at = first; at < min(visible.begin, seen.end); at += kLanes)
      store(scores + at, lane_numbers() + at >= visible.begin ? load(scores + at) : splat(-kInfinity));
    for (int at = max(visible.end / kLanes * kLanes, first); at < seen.end; at += kLanes)
      store(scores + at, lane_numbers() + at < visible.end ? load(scores + at) : splat(-kInfinity));
    Floats largest = splat(-kInfinity), other = largest;  // two chains, since each comparison waits for the last
    for (int at = first, last = (seen.end - 1) / kLanes * kLanes; at <= last; at += kLanes, last -= kLanes)
      largest = max(largest, load(scores + at)), other = max(other, load(scores + last));
    return max_lanes(max(largest, other));
  }

  template <int Queries, int Vectors, bool Streams>
  OUTLAST_INLINE void weigh(const Segment& segment, Range seen, int first_dim, Partials merged) const {
    constexpr unsigned kBlockPairs = kCacheBlockTokens / 2;
    const size_t stride = merged.dim * kPairBytes;
    Ints sums[Queries][Vectors] = {};
    for (size_t pair = seen.begin / 2, end = ceil_div(seen.end, 2); pair < end;) {
      const char* const* half = segment.values + pair / kBlockPairs;
      const size_t within = pair % kBlockPairs * stride + first_dim * kPairBytes;
      const char *cells = *half + within, *later = Streams ? half[kHalvesAhead] + within : nullptr;
      if (Streams && !first_dim) prefetch_l2(half[kHalvesAhead], cache_.scales_at);
      const size_t block_end = min(end, (pair | (kBlockPairs - 1)) + 1);
      _Pragma("GCC unroll 1") for (; pair < block_end; pair++, cells += stride, later += Streams * stride) {
        Ints loaded[Vectors];
        OUTLAST_UNROLL
        for (int v = 0; v < Vectors; v++) {
          if (Streams && v * kLanes * kPairBytes % kCacheLine == 0) prefetch_l2(later, v * kLanes * kPairBytes);
          loaded[v] = load_words<Cell>(cells + v * kLanes * kPairBytes);
        }
        accumulate<kSegmentTokens / 2>(sums, weights_[0] + pair, loaded);
      }
    }
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      const Partial::Factors factors = factors_[query];
      const float step = steps_[query];
      Floats* values = merged[query].values() + first_dim / kLanes;
      OUTLAST_UNROLL
      for (int v = 0; v < Vectors; v++) values[v] = factors.apply(values[v], to_floats(sums[query][v]) * step);
    }
  }

  const Cache<Cell>& cache_;
  alignas(kCacheLine) float scores_[kQueryTile][kSegmentTokens], value_scales_[kSegmentTokens];
  alignas(kCacheLine) int32_t weights_[kQueryTile][kSegmentTokens / 2];
  float steps_[kQueryTile];
  Partial::Factors factors_[kQueryTile];
};

}  // namespace
}  // namespace outlast
