// Causal attention over the paged cache, with the same arithmetic for prefill and decode.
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

// Consecutive rows of one sequence.
struct RowSpan {
  const int32_t* block_table;
  int first_row, rows, first_position;

  int segments() const { return ceil_div(first_position + rows, kSegmentTokens); }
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
  const uint16_t* values(int token) const { return cached_values(cache, blocks[token / kCacheBlockTokens], kv_head); }

  // Blocks lie far apart, where the processor's own prefetcher does not follow.
  void prefetch_block(int index) const {
    if (index >= blocks_ahead) return;
    const uint16_t* start = cached_keys(cache, blocks[index], kv_head);
    for (int at = 0; at < 4 * kCacheBlockTokens * cache.padded_dim; at += kCacheLine) prefetch(start, at);
  }
};

// Slots past `tokens` may hold anything. Their scores are computed and then masked.
template <int Queries>
void score(const Segment& segment, int tokens, const float* queries, bool cold, float* scores) {
  for (int token = 0; token < tokens; token += kStripe) {
    if (cold)
      for (int at = round_up(token, kCacheBlockTokens); at < token + kStripe; at += kCacheBlockTokens)
        segment.prefetch_block(at / kCacheBlockTokens + 2);
    Floats sums[Queries][2] = {};
    const uint16_t* high = segment.keys(token + kLanes < tokens ? token + kLanes : token);
    accumulate<Queries, 1, kQueryTile>(sums, queries, segment.keys(token), high, kCacheBlockTokens,
                                       segment.cache.head_dim);
    OUTLAST_UNROLL
    for (int query = 0; query < Queries; query++) {
      store(scores + query * kSegmentTokens + token, sums[query][0]);
      store(scores + query * kSegmentTokens + token + kLanes, sums[query][1]);
    }
  }
}

// Turns scores into weights. Those from `visible` up to `tokens` become exactly zero.
OUTLAST_INLINE void soften(float* scores, int visible, int tokens, Partial& out) {
  for (int at = visible / kLanes * kLanes; at < tokens; at += kLanes)
    store(scores + at, lane_numbers() + at < visible ? load(scores + at) : splat(-kInfinity));
  Floats largest = splat(-kInfinity), total{};
  for (int at = 0; at < tokens; at += kLanes) largest = max(largest, load(scores + at));
  const float top = max_lanes(largest);
  for (int at = 0; at < tokens; at += kLanes) {
    const Floats weights = exp(load(scores + at) - top);
    store(scores + at, weights);
    total += weights;
  }
  out.largest = top;
  out.total = sum_lanes(total);
}

// Reads no slot past `tokens`: a stale NaN would survive its zero weight.
template <int Queries>
void weigh_values(const Segment& segment, int tokens, const float* weights, Partials out) {
  for (int at = 0; at < out.dim; at += kStripe) {
    Floats sums[Queries][2] = {};
    for (int token = 0; token < tokens; token += kCacheBlockTokens) {
      const uint16_t* values = segment.values(token) + at;
      accumulate<Queries, kSegmentTokens, 1>(sums, weights + token, values, values + kLanes, out.dim,
                                             min(tokens - token, kCacheBlockTokens));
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
  Attention(int heads, const float* queries, const LayerCache& cache, float scale, float* out)
      : cache_(cache), queries_(queries), out_(out), scale_(scale), heads_(heads), group_(heads / cache.kv_heads) {}

  void run(ThreadPool& pool, int rows, const Sequences& sequences) const {
    const int span_rows = max(1, kTaskQueries / group_), dim = cache_.padded_dim;
    const int most_queries = round_up(span_rows * group_, kQueryTile);
    const size_t work_bytes = Partials::bytes(kQueryTile, dim) + sizeof(float) * most_queries * dim;
    pool.reserve_thread_scratch(work_bytes + Partials::bytes(most_queries, dim));

    // A few decoding sequences would leave threads idle, so then each segment is a task.
    int spans = 0, segments = 0;
    for_each_span(rows, sequences, span_rows,
                  [&](RowSpan span) { spans++, segments = max(segments, span.segments()); });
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
        attend(span, unit / spans, 0, span.segments(), scratch, merged);
        finish(span, unit / spans, merged);
      });

    const Partials kept{reinterpret_cast<Partial*>(shared), dim};
    parallel_for(pool, units * segments, [&](int task, int thread) {
      const int unit = task / segments, segment = task % segments;
      if (segment < list[unit % spans].segments())
        attend(list[unit % spans], unit / spans, segment, segment + 1, pool.thread_scratch(thread),
               kept.from(size_t(task) * group_));
    });
    parallel_for(pool, units, [&](int unit, int) {
      const Partials merged = kept.from(size_t(unit) * segments * group_);
      for (int index = group_; index < list[unit % spans].segments() * group_; index++)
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
                      sequences.context_lengths[s] - (end - row)});
    }
  }

  size_t offset(const RowSpan& span, int kv_head, int query) const {
    return (size_t(span.first_row + query / group_) * heads_ + kv_head * group_ + query % group_) * cache_.head_dim;
  }

  // Merges segments [first, end) into `merged`, which starts empty.
  void attend(const RowSpan& span, int kv_head, int first, int end, void* scratch, Partials merged) const {
    const int count = span.rows * group_, dim = cache_.padded_dim;
    const Partials fresh{static_cast<Partial*>(scratch), dim};
    float* tiles = reinterpret_cast<float*>(&fresh[kQueryTile]);  // scaled queries, as [tile][dim][query]
    for (int query = 0; query < count; query++) {
      merged[query].reset(dim);
      const float* source = queries_ + offset(span, kv_head, query);
      float* to = tiles + query / kQueryTile * kQueryTile * dim + query % kQueryTile;
      for (int k = 0; k < cache_.head_dim; k++) to[k * kQueryTile] = source[k] * scale_;
    }

    alignas(kCacheLine) float scores[kQueryTile * kSegmentTokens];
    const int blocks = ceil_div(min(span.first_position + span.rows, end * kSegmentTokens), kCacheBlockTokens);
    for (int start = first * kSegmentTokens; start < end * kSegmentTokens; start += kSegmentTokens) {
      const int first_block = start / kCacheBlockTokens;
      const Segment segment{cache_, span.block_table + first_block, kv_head, blocks - first_block};
      const auto visible = [&](int query) {
        return min(span.first_position + query / group_ + 1 - start, kSegmentTokens);
      };
      for (int tile = 0; tile < count; tile += kQueryTile) {
        const int size = min(kQueryTile, count - tile), tokens = visible(tile + size - 1);
        if (tokens <= 0) continue;
        with_constant<kQueryTile>(
            size, [&](auto n) { score<n.value>(segment, tokens, tiles + tile * dim, tile == 0, scores); });
        for (int query = 0; query < size; query++)
          soften(scores + query * kSegmentTokens, max(visible(tile + query), 0), tokens, fresh[query]);
        with_constant<kQueryTile>(size, [&](auto n) { weigh_values<n.value>(segment, tokens, scores, fresh); });
        for (int query = 0; query < size; query++)
          if (visible(tile + query) > 0) merged[tile + query].merge(fresh[query], dim);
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
  const float* queries_;
  float* out_;
  float scale_;
  int heads_, group_;
};

void attention(ThreadPool& pool, int rows, int heads, const float* queries, const LayerCache& cache,
               const Sequences& sequences, float scale, float* out) {
  Attention(heads, queries, cache, scale, out).run(pool, rows, sequences);
}

}  // namespace
}  // namespace outlast
