// Paged attention, with the same arithmetic for prefill and decode.
//
// The context is cut into segments at fixed absolute positions. Each gives a query a partial softmax,
// and the partials are merged in order, so the bits depend neither on chunking nor on which thread took
// which segment. The queries of one KV head form one matrix and share each load.
#pragma once

#include "attention_tiles.h"

namespace outlast {
namespace {

constexpr int kTaskQueries = 96;
constexpr float kLog2E = 1.44269504f;

// Consecutive rows of one sequence.
struct RowSpan {
  const int32_t* block_table;
  int first_row, rows, first_position;
};

// One call's work. A span's queries are numbered row by row, then by head within the KV head's group.
class Attention {
 public:
  Attention(int heads, const float* queries, const LayerCache& cache, const AttentionParams& rule, float* out)
      : cache_(cache), rule_(rule), queries_(queries), out_(out), heads_(heads), group_(heads / cache.kv_heads) {}

  void run(ThreadPool& pool, int rows, const Sequences& sequences) const {
    const int span_rows = max(1, kTaskQueries / group_), dim = cache_.padded_dim;
    const int max_queries = round_up(span_rows * group_, kQueryTile);
    const size_t work_bytes = Partials::bytes(kQueryTile, dim) + sizeof(float) * max_queries * dim;
    pool.reserve_thread_scratch(work_bytes + Partials::bytes(max_queries, dim));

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
                      sequences.context_lengths[s] - (end - row)});
    }
  }

  // The positions that any of a span's rows [first, last] attends to.
  Range positions_seen(const RowSpan& span, int first, int last) const {
    return {rule_.window ? max(span.first_position + first + 1 - rule_.window, 0) : 0,
            rule_.visible_ends ? rule_.visible_ends[span.first_row + last] : span.first_position + last + 1};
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
    int32_t* tiles = reinterpret_cast<int32_t*>(&fresh[kQueryTile]);
    float* scales = reinterpret_cast<float*>(tiles + round_up(count, kQueryTile) * dim / 2);
    for (int query = 0; query < count; query++)  // rows lie far apart
      for (int at = 0; at < 4 * dim; at += kCacheLine) prefetch(queries_ + offset(span, kv_head, query), at);
    for (int query = 0; query < count; query++) {
      merged[query].reset(dim);
      const QuantizedHead head(queries_ + offset(span, kv_head, query), cache_.head_dim, kMaxKeyNorm);
      head.scatter_pairs(cache_.head_dim, tiles + (query - query % kQueryTile) * dim / 2 + query % kQueryTile,
                         kQueryTile);
      scales[query] = head.scale * rule_.scale * kLog2E;
    }

    AttentionTile work;
    const int end = min(positions_seen(span, 0, span.rows - 1).end, segments.end * kSegmentTokens);
    for (int start = segments.begin * kSegmentTokens; start < end; start += kSegmentTokens) {
      const Segment segment{cache_, span.block_table + start / kCacheBlockTokens, kv_head, end - start};
      const auto seen_by = [&](int first_query, int last_query) {
        const Range positions = positions_seen(span, first_query / group_, last_query / group_);
        return Range{max(positions.begin - start, 0), min(positions.end - start, kSegmentTokens)};
      };
      for (int tile = 0; tile < count; tile += kQueryTile) {
        const int size = min(kQueryTile, count - tile);
        const Range seen = seen_by(tile, tile + size - 1);
        if (seen.empty()) continue;
        with_constant<kQueryTile>(size, [&](auto n) {
          if (tile == 0)
            work.score<n.value, true>(segment, seen, tiles, scales);
          else
            work.score<n.value, false>(segment, seen, tiles + tile * dim / 2, scales + tile);
        });
        Range visible[kQueryTile];
        for (int query = 0; query < size; query++) {
          visible[query] = seen_by(tile + query, tile + query);
          work.softmax(query, visible[query], seen, rule_.soft_cap * kLog2E, fresh[query]);
        }
        with_constant<kQueryTile>(size, [&](auto n) { work.weigh_values<n.value>(segment, seen, fresh); });
        for (int query = 0; query < size; query++)
          if (!visible[query].empty()) merged[tile + query].merge(fresh[query], dim);
      }
    }
  }

  void finish(const RowSpan& span, int kv_head, Partials merged) const {
    for (int query = 0; query < span.rows * group_; query++) {
      float total = merged[query].total;
      if (rule_.sinks)
        total += __builtin_exp2f(rule_.sinks[kv_head * group_ + query % group_] * kLog2E - merged[query].largest);
      for (int at = 0; at < cache_.head_dim; at += kLanes)
        store_first(out_ + offset(span, kv_head, query) + at, merged[query].values()[at / kLanes] * (1 / total),
                    cache_.head_dim - at);
    }
  }

  const LayerCache& cache_;
  const AttentionParams& rule_;
  const float* queries_;
  float* out_;
  int heads_, group_;
};

void attention(ThreadPool& pool, int rows, int heads, const float* queries, const LayerCache& cache,
               const Sequences& sequences, const AttentionParams& rule, float* out) {
  Attention(heads, queries, cache, rule, out).run(pool, rows, sequences);
}

}  // namespace
}  // namespace outlast
