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
constexpr int kStreamingQueries = 24;  // up to this many, attention waits for memory more than it computes
constexpr float kLog2E = 1.44269504f;

// Consecutive rows of one sequence.
struct RowSpan {
  const int32_t* block_table;
  int first_row, rows, first_position;
};

// One call's work. A span's queries are numbered row by row, then by head within the KV head's group.
template <class Cell>
class Attention {
 public:
  Attention(int heads, const float* queries, const Cache<Cell>& cache, const AttentionParams& rule, float* out)
      : cache_(cache), rule_(rule), queries_(queries), out_(out), heads_(heads), group_(heads / cache.kv_heads) {}

  void run(ThreadPool& pool, int rows, const Sequences& sequences) const {
    const int span_rows = max(1, kTaskQueries / group_), dim = cache_.padded_dim;
    const int max_queries = round_up(span_rows * group_, kQueryTile);
    const size_t work_bytes = sizeof(float) * max_queries * dim;
    pool.reserve_thread_scratch(work_bytes + Partials::bytes(max_queries, dim));

    // A few decoding sequences would leave threads idle, so then each segment is a task.
    int spans = 0, segments = 0;
    for_each_span(rows, sequences, span_rows, [&](RowSpan span) {
      spans++, segments = max(segments, segments_of(span).end - segments_of(span).begin);
    });
    const int units = spans * cache_.kv_heads;
    const bool split = spans == rows && segments > 1 && units < 8 * pool.threads();
    const size_t kept_bytes = split ? Partials::bytes(size_t(units) * segments * group_, dim) : 0;
    char* shared = static_cast<char*>(pool.shared_scratch(kept_bytes + spans * sizeof(RowSpan) + units * sizeof(int)));
    RowSpan *list = reinterpret_cast<RowSpan*>(shared + kept_bytes), *next = list;
    for_each_span(rows, sequences, span_rows, [&](RowSpan span) { *next++ = span; });

    // Units go head by head, so that sequences with a common prefix find it in the processor's cache.
    const auto unit_at = [&](int unit) { return Unit{list[unit % spans], unit % units / spans}; };
    if (!split)
      return parallel_for(pool, units, [&](int index, int thread) {
        char* scratch = static_cast<char*>(pool.thread_scratch(thread));
        const Partials merged{reinterpret_cast<Partial*>(scratch + work_bytes), dim};
        attend(unit_at(index), segments_of(unit_at(index).span), unit_at(index + 1), scratch, merged);
        finish(unit_at(index), merged);
      });

    // Whoever ends a unit's last segment merges them all, which saves a barrier.
    const Partials kept{reinterpret_cast<Partial*>(shared), dim};
    int* ended = static_cast<int*>(std::memset(next, 0, units * sizeof(int)));
    parallel_for(pool, units * segments, [&](int task, int thread) {
      const int index = task / segments;
      const Unit unit = unit_at(index);
      const Range all = segments_of(unit.span);
      const int segment = all.begin + task % segments;
      if (segment >= all.end) return;
      attend(unit, {segment, segment + 1}, unit_at(index + 1), pool.thread_scratch(thread),
             kept.from(size_t(task) * group_));
      if (__atomic_add_fetch(ended + index, 1, __ATOMIC_ACQ_REL) < all.end - all.begin) return;
      const Partials merged = kept.from(size_t(index) * segments * group_);
      for (int at = group_; at < (all.end - all.begin) * group_; at++) merged[at % group_].merge(merged[at], dim);
      finish(unit, merged);
    });
  }

 private:
  struct Unit {
    const RowSpan& span;
    int kv_head;
  };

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

  SegmentPlace place_of(Unit unit, int segment) const {
    const Range seen = positions_seen(unit.span, 0, unit.span.rows - 1);
    const Range within{max(seen.begin, segment * kSegmentTokens), min(seen.end, (segment + 1) * kSegmentTokens)};
    return {unit.span.block_table, unit.kv_head, within};
  }

  size_t offset(Unit unit, int query) const {
    const size_t row = unit.span.first_row + query / group_;
    return (row * heads_ + unit.kv_head * group_ + query % group_) * cache_.head_dim;
  }

  // Merges the segments into `merged`, which starts empty. This thread will most likely go on to the `next` unit.
  void attend(Unit unit, Range segments, Unit next, void* scratch, Partials merged) const {
    const int count = unit.span.rows * group_, dim = cache_.padded_dim, tiled = round_up(count, kQueryTile);
    int32_t* tiles = static_cast<int32_t*>(scratch);
    float* scales = reinterpret_cast<float*>(tiles + tiled * dim / 2);
    Range* positions = reinterpret_cast<Range*>(scales + tiled);
    for (int query = 0; query < count; query++)  // rows lie far apart
      for (int at = 0; at < 4 * dim; at += kCacheLine) prefetch(queries_ + offset(unit, query), at);
    for (int query = 0; query < count; query++) {
      merged[query].reset(dim);
      const QuantizedHead<int16_t> head(cache_, queries_ + offset(unit, query), kMaxKeyNorm);
      head.scatter_pairs(cache_.used_dim, tiles + (query - query % kQueryTile) * dim / 2 + query % kQueryTile,
                         kQueryTile);
      scales[query] = head.scale * rule_.scale * kLog2E / float(cache_.rotation);
      positions[query] = positions_seen(unit.span, query / group_, query / group_);
    }

    AttentionTile<Cell> work(cache_);
    const bool streams = count <= kStreamingQueries;
    for (int index = segments.begin; index < segments.end; index++) {
      const bool is_last = index + 1 == segments_of(unit.span).end;
      const Segment segment(cache_, place_of(unit, index),
                            is_last ? place_of(next, segments_of(next.span).begin) : place_of(unit, index + 1));
      Prefetcher prefetcher(segment, cache_.half_bytes, streams ? 0 : count);
      for (int tile = 0, start = index * kSegmentTokens; tile < count; tile += kQueryTile) {
        const int size = min(kQueryTile, count - tile);
        Range visible[kQueryTile];
        for (int query = 0; query < size; query++)
          visible[query] = {max(positions[tile + query].begin - start, 0),
                            min(positions[tile + query].end - start, kSegmentTokens)};
        const Range seen{visible[0].begin, visible[size - 1].end};
        if (seen.empty()) continue;
        const auto run = [&]<int Queries, bool Streams>() {
          work.template score<Queries, Streams>(segment, seen, tiles + tile * dim / 2, scales + tile);
          work.softmax(size, segment, visible, seen, rule_.soft_cap * kLog2E, merged.from(tile), prefetcher);
          work.template weigh_values<Queries, Streams>(segment, seen, merged.from(tile));
        };
        if (size == kQueryTile && !(streams && tile == 0))
          run.template operator()<kQueryTile, false>();
        else
          with_constant<kQueryTile>(size, [&](auto n) { run.template operator()<n.value, true>(); });
      }
    }
  }

  void finish(Unit unit, Partials merged) const {
    for (int query = 0; query < unit.span.rows * group_; query++) {
      Partial& partial = merged[query];
      float total = partial.total;
      if (rule_.sinks)
        total += __builtin_exp2f(rule_.sinks[unit.kv_head * group_ + query % group_] * kLog2E - partial.largest);
      if constexpr (Cache<Cell>::kRotates) cache_.rotate(reinterpret_cast<float*>(partial.values()));
      const float factor = 1 / (total * float(cache_.rotation));
      float* out = out_ + offset(unit, query);
      for (int at = 0; at < cache_.head_dim; at += kLanes)
        store_first(out + at, partial.values()[at / kLanes] * factor, cache_.head_dim - at);
    }
  }

  const Cache<Cell>& cache_;
  const AttentionParams& rule_;
  const float* queries_;
  float* out_;
  int heads_, group_;
};

void attention(ThreadPool& pool, int rows, int heads, const float* queries, const LayerCache& cache,
               const Sequences& sequences, const AttentionParams& rule, float* out) {
  with_cells(cache, [&](const auto& cells) { Attention(heads, queries, cells, rule, out).run(pool, rows, sequences); });
}

}  // namespace
}  // namespace outlast
