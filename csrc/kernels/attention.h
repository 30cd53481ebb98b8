// Paged attention, with the same arithmetic for prefill and decode.
//
// The context is cut into segments at fixed absolute positions. Each gives a query a partial softmax,
// and the partials are merged in order, so the bits depend neither on chunking nor on which thread took
// which segment. The queries of one KV head form one matrix and share each load.
//
// In sparse attention, a row's context is its chosen groups of tokens, which are gathered a segment at a time.
#pragma once

#include "attention_tiles.h"
#include "indexer.h"

namespace outlast {
namespace {

constexpr int kTaskQueries = 96;
constexpr int kStreamingQueries = 24;  // up to this many, attention waits for memory more than it computes
constexpr int kDraftRows = 8;          // a step of so few rows is cut as finely as one that only decodes
constexpr int kLoadQueries = 8;        // loading a segment takes about as long as this many queries' arithmetic

// Consecutive rows of one sequence.
struct RowSpan {
  const int32_t* block_table;
  int first_row, rows, first_position;
  const int32_t* groups;  // of a sparse row, which is a span alone. Its position counts only their tokens
};

// One call's work. A span's queries are numbered row by row, then by head.
template <class Cell>
class Attention {
 public:
  Attention(int heads, const float* queries, const Cache<Cell>& cache, const AttentionParams& rule, float* out)
      : cache_(cache),
        rotated_(rotated_part(cache)),
        rule_(rule),
        queries_(queries),
        out_(out),
        heads_(heads),
        group_(heads / cache.kv_heads),
        span_rows_(max(1, kTaskQueries / group_)),
        max_queries_(round_up(span_rows_ * group_, kQueryTile)) {}

  void run(ThreadPool& pool, int rows, const Sequences& sequences) const {
    const int dim = cache_.padded_dim, threads = pool.threads();
    pool.reserve_thread_scratch(scratch_at(nullptr).bytes);
    int spans = 0, segments = 0, most_rows = 0;
    for_each_span(rows, sequences, span_rows_, [&](RowSpan span) {
      spans++, most_rows = max(most_rows, span.rows);
      segments = max(segments, segments_of(span).end - segments_of(span).begin);
    });

    // A few decoding sequences would leave threads idle, so then each segment is a task, or even some of its heads.
    const int whole = spans * cache_.kv_heads;
    const bool split =
        segments > 1 && (spans == rows ? whole < 8 * threads : rows <= kDraftRows && whole < 4 * threads);
    const int unit_heads = heads_per_unit(split ? whole * segments : whole, most_rows, threads);
    const int slices = ceil_div(group_, unit_heads), units = whole * slices, stride = most_rows * unit_heads;
    const size_t kept_bytes = split ? Partials::bytes(size_t(units) * segments * stride, dim) : 0;
    const size_t count_bytes = (units + threads) * sizeof(int);
    char* shared = static_cast<char*>(pool.shared_scratch(kept_bytes + spans * sizeof(RowSpan) + count_bytes));
    RowSpan *list = reinterpret_cast<RowSpan*>(shared + kept_bytes), *next = list;
    for_each_span(rows, sequences, span_rows_, [&](RowSpan span) { *next++ = span; });

    // Units go head by head, so that sequences with a common prefix find it in the processor's cache.
    const auto unit_at = [&](int unit) {
      const int slice = unit % units / spans, kv_head = slice / slices, skipped = slice % slices * unit_heads;
      return Unit{list[unit % spans], kv_head, kv_head * group_ + skipped, min(unit_heads, group_ - skipped)};
    };
    if (!split)
      return parallel_for(pool, units, [&](int index, int thread) {
        const Scratch scratch = scratch_at(pool.thread_scratch(thread));
        const Unit unit = unit_at(index);
        prepare(unit, scratch);
        attend(unit, segments_of(unit.span), unit_at(index + 1), scratch, scratch.merged);
        finish(unit, scratch.merged);
      });

    // Whoever ends a unit's last segment merges them all, which saves a barrier.
    const Partials kept{reinterpret_cast<Partial*>(shared), dim};
    int *ended = static_cast<int*>(std::memset(next, 0, count_bytes)), *prepared = ended + units;
    parallel_for(pool, units * segments, [&](int task, int thread) {
      const int index = task / segments;
      const Unit unit = unit_at(index);
      const Range all = segments_of(unit.span);
      const int segment = all.begin + task % segments;
      if (segment >= all.end) return;
      const Scratch scratch = scratch_at(pool.thread_scratch(thread));
      if (prepared[thread] != 1 + index) prepare(unit, scratch), prepared[thread] = 1 + index;
      attend(unit, {segment, segment + 1}, unit_at(index + 1), scratch, kept.from(size_t(task) * stride));
      if (__atomic_add_fetch(ended + index, 1, __ATOMIC_ACQ_REL) < all.end - all.begin) return;
      const Partials merged = kept.from(size_t(index) * segments * stride);
      for (int part = 1; part < all.end - all.begin; part++)
        for (int query = 0; query < unit.queries(); query++) merged[query].merge(merged[part * stride + query], dim);
      finish(unit, merged);
    });
  }

 private:
  // Some of the heads that share a KV head, in the rows of a span.
  struct Unit {
    const RowSpan& span;
    int kv_head, first_head, heads;

    int queries() const { return span.rows * heads; }
  };

  // A thread's own memory.
  struct Scratch {
    Partials merged;
    char* halves;  // a segment's values if the cache is latent, or its keys and values if they are gathered
    QueryTiles queries, rotated;
    Range* positions;
    size_t bytes;
  };

  Scratch scratch_at(void* memory) const {
    size_t used = 0;
    const auto take = [&](size_t bytes) {
      const size_t start = used;
      used += round_up(int(bytes), kCacheLine);
      return reinterpret_cast<char*>(uintptr_t(memory) + start);
    };
    const int count = max_queries_, dim = cache_.padded_dim, more = rotated_.padded_dim;
    return {{reinterpret_cast<Partial*>(take(Partials::bytes(count, dim))), dim},
            take((rule_.selection.groups ? 2
                  : more                 ? 1
                                         : 0) *
                 kSegmentBlocks * cache_.half_bytes),
            {reinterpret_cast<int32_t*>(take(count * dim * sizeof(int16_t))),
             reinterpret_cast<float*>(take(count * sizeof(float))), dim},
            {reinterpret_cast<int32_t*>(take(count * more * sizeof(int16_t))),
             reinterpret_cast<float*>(take(count * sizeof(float))), more},
            reinterpret_cast<Range*>(take(count * sizeof(Range))),
            used};
  }

  // Fewer heads make more tasks, each of which loads the segment again. This finds the count that ends soonest.
  int heads_per_unit(int tasks, int rows, int threads) const {
    if (tasks >= 4 * threads) return group_;
    const auto cost = [&](int heads) {
      return ceil_div(tasks * ceil_div(group_, heads), threads) * (kLoadQueries + rows * heads);
    };
    int best = group_;
    for (int heads = group_ - 1; heads > 0; heads--)
      if (cost(heads) < cost(best)) best = heads;
    return 4 * cost(best) <= 3 * cost(group_) ? best : group_;  // a small gain is not worth the memory traffic
  }

  template <class Visit>
  void for_each_span(int rows, const Sequences& sequences, int span_rows, Visit visit) const {
    const auto [groups, top_k, group_tokens] = rule_.selection;
    for (size_t s = 0; sequences.row_starts[s] < rows; s++) {
      const int32_t* table = sequences.block_tables + s * sequences.table_stride;
      const int first = sequences.row_starts[s], end = sequences.row_starts[s + 1];
      const int to_position = sequences.context_lengths[s] - end;
      const int dense_end = groups ? min(first_sparse_position(top_k, group_tokens) - to_position, end) : end;
      for (int row = first; row < dense_end; row += span_rows)
        visit(RowSpan{table, row, min(span_rows, dense_end - row), row + to_position, nullptr});
      for (int row = max(first, dense_end); row < end; row++)
        visit(RowSpan{table, row, 1, top_k * group_tokens + (row + to_position + 1) % group_tokens - 1,
                      groups + size_t(row) * (top_k + 1)});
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

  // The query's number among all the heads of all the rows.
  size_t head_of(Unit unit, int query) const {
    return size_t(unit.span.first_row + query / unit.heads) * heads_ + unit.first_head + query % unit.heads;
  }

  void prepare(Unit unit, const Scratch& scratch) const {
    const int width = cache_.head_dim + cache_.rotated_dim;
    for (int query = 0; query < unit.queries(); query++)  // rows lie far apart
      for (int at = 0; at < 4 * width; at += kCacheLine) prefetch(queries_ + head_of(unit, query) * width, at);
    for (int query = 0; query < unit.queries(); query++) {
      const float* values = queries_ + head_of(unit, query) * width;
      scratch.queries.write(query, cache_, values, rule_.scale);
      if (cache_.rotated_dim) scratch.rotated.write(query, rotated_, values + cache_.head_dim, rule_.scale);
      scratch.positions[query] = positions_seen(unit.span, query / unit.heads, query / unit.heads);
    }
  }

  // Merges the segments into `merged`. This thread will most likely go on to the `next` unit.
  void attend(Unit unit, Range segments, Unit next, const Scratch& scratch, Partials merged) const {
    const int count = unit.queries();
    const Range* positions = scratch.positions;
    for (int query = 0; query < count; query++) merged[query].reset(cache_.padded_dim);

    AttentionTile<Cell> work(cache_);
    const bool streams = count <= kStreamingQueries || unit.span.groups, is_latent = cache_.rotated_dim;
    for (int index = segments.begin; index < segments.end; index++) {
      const bool is_last = index + 1 == segments_of(unit.span).end;
      const SegmentPlace place = place_of(unit, index);
      Segment segment(cache_, place,
                      is_last ? place_of(next, segments_of(next.span).begin) : place_of(unit, index + 1));
      if (const int32_t* groups = unit.span.groups)
        with_constant<4>(__builtin_ctz(rule_.selection.group_tokens), [&](auto log) {
          segment.template gather<1 << log.value>(cache_, place, groups, scratch.halves);
        });
      Prefetcher prefetcher(segment, cache_.half_bytes + is_latent * rotated_.half_bytes, streams ? 0 : count);
      bool has_values = !is_latent;
      for (int tile = 0, start = index * kSegmentTokens; tile < count; tile += kQueryTile) {
        const int size = min(kQueryTile, count - tile);
        Range visible[kQueryTile];
        for (int query = 0; query < size; query++)
          visible[query] = {max(positions[tile + query].begin - start, 0),
                            min(positions[tile + query].end - start, kSegmentTokens)};
        const Range seen{visible[0].begin, visible[size - 1].end};
        if (seen.empty()) continue;
        const auto run = [&]<int Queries, bool Streams>() {
          work.template score<Queries, Streams>(segment, seen, cache_, 0, scratch.queries.from(tile));
          if (is_latent)
            work.template score<Queries, Streams>(segment, seen, rotated_, cache_.half_bytes,
                                                  scratch.rotated.from(tile));
          // Not earlier, since scoring has now fetched the keys.
          if (!has_values) segment.derive_values(cache_, place.positions, scratch.halves), has_values = true;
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
    for (int query = 0; query < unit.queries(); query++) {
      Partial& partial = merged[query];
      float total = partial.total;
      if (rule_.sinks)
        total += __builtin_exp2f(rule_.sinks[unit.first_head + query % unit.heads] * kLog2E - partial.largest);
      if constexpr (Cache<Cell>::kRotates) cache_.rotate(reinterpret_cast<float*>(partial.values()));
      const float factor = 1 / (total * float(cache_.rotation));
      float* out = out_ + head_of(unit, query) * cache_.head_dim;
      for (int at = 0; at < cache_.head_dim; at += kLanes)
        store_first(out + at, partial.values()[at / kLanes] * factor, cache_.head_dim - at);
    }
  }

  const Cache<Cell>& cache_;
  const Cache<Cell> rotated_;
  const AttentionParams& rule_;
  const float* queries_;
  float* out_;
  int heads_, group_, span_rows_, max_queries_;
};

void attention(ThreadPool& pool, int rows, int heads, const float* queries, const LayerCache& cache,
               const Sequences& sequences, const AttentionParams& rule, float* out) {
  with_cells(cache, [&](const auto& cells) { Attention(heads, queries, cells, rule, out).run(pool, rows, sequences); });
}

}  // namespace
}  // namespace outlast
