// Attention over the paged cache, with the same arithmetic for prefill and decode.
//
// The context is cut into segments at fixed absolute positions. Each gives a query a partial softmax,
// and the partials are merged in order, so the bits depend neither on chunking nor on which thread took
// which segment. Tokens lie across the lanes for the scores and dimensions for the values: no product
// needs a sum across lanes. The queries of one KV head form one matrix and share each load.
#pragma once

#include "rowwise.h"

namespace outlast {
namespace {

constexpr int kSegmentTokens = 256;
constexpr int kQueryTile = kRegisters * 3 / 8;  // two sums a query
constexpr int kTaskQueries = 48;
constexpr int kStripe = 2 * kLanes;  // the tokens or dimensions of one tile

static_assert(kCacheDimMultiple % kStripe == 0 && kCacheBlockTokens % kLanes == 0);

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
    const Floats factors = exp(Floats{largest - top, next.largest - top});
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

// Consecutive rows of one sequence.
struct RowSpan {
  const int32_t* block_table;
  int first_row, rows, first_position, context;
};

// sums[q] += factors[q][k] * halves[k] for each k below `depth`, over two vectors of float16.
template <int Queries, int QueryStride, int DepthStride>
OUTLAST_INLINE void accumulate(Floats (&sums)[Queries][2], const float* factors, const uint16_t* low,
                               const uint16_t* high, int stride, int depth) {
  for (int k = 0; k < depth; k++, factors += DepthStride, low += stride, high += stride) {
    const Floats first = from_halves(load<Halves>(low)), second = from_halves(load<Halves>(high));
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      const Floats factor = splat(factors[query * QueryStride]);
      sums[query][0] = fma(factor, first, sums[query][0]);
      sums[query][1] = fma(factor, second, sums[query][1]);
    }
  }
}

// The cached tokens of one KV head in one segment. `blocks_ahead` counts up to the end of the context.
struct Segment {
  const LayerCache& cache;
  const int32_t* blocks;
  int kv_head, blocks_ahead;

  const uint16_t* keys(int token) const {
    return cached_keys(cache, blocks[token / kCacheBlockTokens], kv_head) + token % kCacheBlockTokens;
  }
  const uint16_t* values(int token) const {
    return cached_values(cache, blocks[token / kCacheBlockTokens], kv_head) +
           token % kCacheBlockTokens * cache.padded_dim;
  }

  // Blocks lie far apart, where the processor's own prefetcher does not follow.
  void prefetch_block(int index) const {
    if (index >= blocks_ahead) return;
    const uint16_t* start = cached_keys(cache, blocks[index], kv_head);
    for (int at = 0; at < 4 * kCacheBlockTokens * cache.padded_dim; at += kCacheLine) prefetch(start, at);
  }
};

// Slots outside `seen` may hold anything, and their blocks may be gone. Scores there are masked afterwards.
template <int Queries>
void score(const Segment& segment, Range seen, const float* queries, bool cold, float* scores) {
  const int first = seen.begin / kLanes * kLanes;
  for (int token = first / kStripe * kStripe; token < seen.end; token += kStripe) {
    if (cold)
      for (int at = round_up(token, kCacheBlockTokens); at < token + kStripe; at += kCacheBlockTokens)
        segment.prefetch_block(at / kCacheBlockTokens + 2);
    Floats sums[Queries][2] = {};
    const uint16_t* low = segment.keys(max(token, first));
    const uint16_t* high = token + kLanes < seen.end ? segment.keys(token + kLanes) : low;
    accumulate<Queries, 1, kQueryTile>(sums, queries, low, high, kCacheBlockTokens, segment.cache.head_dim);
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      store(scores + query * kSegmentTokens + token, sums[query][0]);
      store(scores + query * kSegmentTokens + token + kLanes, sums[query][1]);
    }
  }
}

// Turns the scores of `seen` into weights. Those outside `visible` become exactly zero.
OUTLAST_INLINE void soften(float* scores, Range visible, Range seen, float soft_cap, Partial& out) {
  const int first = seen.begin / kLanes * kLanes;
  if (soft_cap)
    for (int at = first; at < seen.end; at += kLanes) store(scores + at, soft_capped(load(scores + at), soft_cap));
  for (int at = first; at < min(visible.begin, seen.end); at += kLanes)
    store(scores + at, lane_numbers() + at >= visible.begin ? load(scores + at) : splat(-kInfinity));
  for (int at = max(visible.end / kLanes * kLanes, first); at < seen.end; at += kLanes)
    store(scores + at, lane_numbers() + at < visible.end ? load(scores + at) : splat(-kInfinity));
  Floats largest = splat(-kInfinity), total{};
  for (int at = first; at < seen.end; at += kLanes) largest = max(largest, load(scores + at));
  const float top = max_lanes(largest);
  for (int at = first; at < seen.end; at += kLanes) {
    const Floats weights = exp(load(scores + at) - top);
    store(scores + at, weights);
    total += weights;
  }
  out.largest = top;
  out.total = sum_lanes(total);
}

// Reads no slot outside `seen`: a stale NaN would survive its zero weight.
template <int Queries>
void weigh_values(const Segment& segment, Range seen, const float* weights, Partials out) {
  for (int at = 0; at < out.dim; at += kStripe) {
    Floats sums[Queries][2] = {};
    for (int token = seen.begin, count; token < seen.end; token += count) {
      count = min(seen.end - token, kCacheBlockTokens - token % kCacheBlockTokens);
      const uint16_t* values = segment.values(token) + at;
      accumulate<Queries, kSegmentTokens, 1>(sums, weights + token, values, values + kLanes, out.dim, count);
    }
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      out[query].values()[at / kLanes] = sums[query][0];
      out[query].values()[at / kLanes + 1] = sums[query][1];
    }
  }
}

// One call's work. A span's queries are numbered row by row, then by head within the KV head's group.
class Attention {
 public:
  Attention(int heads, const float* queries, const LayerCache& cache, const AttentionRule& rule, float* out)
      : cache_(cache), rule_(rule), queries_(queries), out_(out), heads_(heads), group_(heads / cache.kv_heads) {}

  void run(ThreadPool& pool, int rows, const Sequences& sequences) const {
    const int span_rows = max(1, kTaskQueries / group_), dim = cache_.padded_dim;
    const int most_queries = round_up(span_rows * group_, kQueryTile);
    const size_t work_bytes = Partials::bytes(kQueryTile, dim) + sizeof(float) * most_queries * dim;
    pool.reserve_thread_scratch(work_bytes + Partials::bytes(most_queries, dim));

    // A few decoding sequences would leave threads idle, so then each segment is a task.
    int spans = 0, segments = 0;
    for_each_span(rows, sequences, span_rows, [&](RowSpan span) {
      spans++, segments = max(segments, segments_of(span).end - segments_of(span).begin);
    });
    const int units = spans * cache_.kv_heads;
    const bool split = spans == rows && segments > 1 && units < 4 * pool.threads();
    const size_t kept_bytes = split ? Partials::bytes(size_t(units) * segments * group_, dim) : 0;
    char* shared = static_cast<char*>(pool.shared_scratch(kept_bytes + spans * sizeof(RowSpan)));
    RowSpan *list = reinterpret_cast<RowSpan*>(shared + kept_bytes), *next = list;
    for_each_span(rows, sequences, span_rows, [&](RowSpan span) { *next++ = span; });

    // Units go head by head, so that sequences with a common prefix find it in the processor's cache.
    if (!split)
      return parallel_for(pool, units, [&](int unit, int thread) {
        char* scratch = static_cast<char*>(pool.thread_scratch(thread));
        const Partials merged{reinterpret_cast<Partial*>(scratch + work_bytes), dim};
        const RowSpan& span = list[unit % spans];
        attend(span, unit / spans, segments_of(span), scratch, merged);
        finish(span, unit / spans, merged);
      });

    const Partials kept{reinterpret_cast<Partial*>(shared), dim};
    parallel_for(pool, units * segments, [&](int task, int thread) {
      const int unit = task / segments;
      const Range all = segments_of(list[unit % spans]);
      if (const int segment = all.begin + task % segments; segment < all.end)
        attend(list[unit % spans], unit / spans, {segment, segment + 1}, pool.thread_scratch(thread),
               kept.from(size_t(task) * group_));
    });
    parallel_for(pool, units, [&](int unit, int) {
      const Partials merged = kept.from(size_t(unit) * segments * group_);
      const Range all = segments_of(list[unit % spans]);
      for (int index = group_; index < (all.end - all.begin) * group_; index++)
        merged[index % group_].merge(merged[index], dim);
      finish(list[unit % spans], unit / spans, merged);
    });
  }

 private:
  template <class Visit>
  static void for_each_span(int rows, const Sequences& sequences, int span_rows, Visit visit) {
    for (size_t s = 0; sequences.row_starts[s] < rows; s++) {
      const int end = sequences.row_starts[s + 1];
      for (int row = sequences.row_starts[s]; row < end; row += span_rows)
        visit(RowSpan{sequences.block_tables + s * sequences.table_stride, row, min(span_rows, end - row),
                      sequences.context_lengths[s] - (end - row), sequences.context_lengths[s]});
    }
  }

  // The positions that rows [first, last] of a span see between them.
  Range positions_seen(const RowSpan& span, int first, int last) const {
    return {rule_.window ? max(span.first_position + first + 1 - rule_.window, 0) : 0,
            rule_.causal ? span.first_position + last + 1 : span.context};
  }

  Range segments_of(const RowSpan& span) const {
    const Range seen = positions_seen(span, 0, span.rows - 1);
    return {seen.begin / kSegmentTokens, ceil_div(seen.end, kSegmentTokens)};
  }

  size_t offset(const RowSpan& span, int kv_head, int query) const {
    return (size_t(span.first_row + query / group_) * heads_ + kv_head * group_ + query % group_) * cache_.head_dim;
  }

  // Merges the segments into `merged`, which starts empty.
  void attend(const RowSpan& span, int kv_head, Range segments, void* scratch, Partials merged) const {
    const int count = span.rows * group_, dim = cache_.padded_dim;
    const Partials fresh{static_cast<Partial*>(scratch), dim};
    float* tiles = reinterpret_cast<float*>(&fresh[kQueryTile]);  // scaled queries, as [tile][dim][query]
    for (int query = 0; query < count; query++) {
      merged[query].reset(dim);
      const float* source = queries_ + offset(span, kv_head, query);
      float* to = tiles + query / kQueryTile * kQueryTile * dim + query % kQueryTile;
      for (int k = 0; k < cache_.head_dim; k++) to[k * kQueryTile] = source[k] * rule_.scale;
    }

    alignas(kCacheLine) float scores[kQueryTile * kSegmentTokens];
    const int end = min(positions_seen(span, 0, span.rows - 1).end, segments.end * kSegmentTokens);
    for (int start = segments.begin * kSegmentTokens; start < end; start += kSegmentTokens) {
      const Segment segment{cache_, span.block_table + start / kCacheBlockTokens, kv_head,
                            ceil_div(end - start, kCacheBlockTokens)};
      const auto seen_by = [&](int first_query, int last_query) {
        const Range positions = positions_seen(span, first_query / group_, last_query / group_);
        return Range{max(positions.begin - start, 0), min(positions.end - start, kSegmentTokens)};
      };
      for (int tile = 0; tile < count; tile += kQueryTile) {
        const int size = min(kQueryTile, count - tile);
        const Range seen = seen_by(tile, tile + size - 1);
        if (seen.empty()) continue;
        with_constant<kQueryTile>(
            size, [&](auto n) { score<n.value>(segment, seen, tiles + tile * dim, tile == 0, scores); });
        Range visible[kQueryTile];
        for (int query = 0; query < size; query++) {
          visible[query] = seen_by(tile + query, tile + query);
          soften(scores + query * kSegmentTokens, visible[query], seen, rule_.soft_cap, fresh[query]);
        }
        with_constant<kQueryTile>(size, [&](auto n) { weigh_values<n.value>(segment, seen, scores, fresh); });
        for (int query = 0; query < size; query++)
          if (!visible[query].empty()) merged[tile + query].merge(fresh[query], dim);
      }
    }
  }

  void finish(const RowSpan& span, int kv_head, Partials merged) const {
    for (int query = 0; query < span.rows * group_; query++)
      for (int at = 0; at < cache_.head_dim; at += kLanes)
        store_first(out_ + offset(span, kv_head, query) + at,
                    merged[query].values()[at / kLanes] * (1 / merged[query].total), cache_.head_dim - at);
  }

  const LayerCache& cache_;
  const AttentionRule& rule_;
  const float* queries_;
  float* out_;
  int heads_, group_;
};

void attention(ThreadPool& pool, int rows, int heads, const float* queries, const LayerCache& cache,
               const Sequences& sequences, const AttentionRule& rule, float* out) {
  Attention(heads, queries, cache, rule, out).run(pool, rows, sequences);
}

}  // namespace
}  // namespace outlast
