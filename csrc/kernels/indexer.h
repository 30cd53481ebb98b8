// Sparse attention's indexer: it caches one pooled key for each group of tokens, and chooses groups for each row.
//
// A block's pooled keys are rows of int16, followed by their scales. They stay int16 beside a KV cache of bytes.
#pragma once

#include "history.h"
#include "kv_cache.h"

namespace outlast {
namespace {

constexpr int kScoredRows = 64;     // at a time, which bounds the memory for their scores
constexpr int kScoredGroups = 512;  // in one task
constexpr int kScoredHeads = 4;     // that share each load of a key

// A row at an earlier position attends to all of its context.
OUTLAST_INLINE int first_sparse_position(int top_k, int group_tokens) { return (top_k + 1) * group_tokens - 1; }

class GroupSelector {
 public:
  GroupSelector(const Indexer& rule, const float* projected)
      : rule_(rule),
        projected_(projected),
        format_{{nullptr, 0, 1, rule.dim, round_up(rule.dim, kCacheDimMultiple), sizeof(int16_t)}},
        block_groups_(kCacheBlockTokens / rule.group_tokens),
        padded_heads_(round_up(rule.heads, kScoredHeads)) {}

  // A group's last token writes its key, so a rejected draft token's is overwritten before any later row sees it.
  void store_keys(ThreadPool& pool, int rows, const int32_t* slots, const States& states) const {
    const int dim = rule_.dim, tokens = rule_.group_tokens, width = dim + 2 * rule_.pairs;
    const auto write = [&](size_t row, float* to) {
      std::memcpy(to, head_of(row, rule_.heads), dim * sizeof(float));
      std::memcpy(to + dim, angles_of(row), 2 * rule_.pairs * sizeof(float));
    };
    slide_window(pool, rows, tokens, width, states, write, [&](size_t row, const float* window) {
      if ((slots[row] + 1) % tokens) return;
      float mean[kMaxHeadDim] = {}, key[kMaxHeadDim];
      for (int token = 0; token < tokens; token++) add_row(mean, window + token * width, dim);
      scale_row(mean, dim, 1 / float(tokens));
      transform_head(mean, dim, &rule_.key_norm, window + dim, rule_.pairs, key);
      const QuantizedHead<int16_t> head(format_, key, kInfinity);
      const PooledKey to = key_at(slots[row] / kCacheBlockTokens, slots[row] % kCacheBlockTokens / tokens);
      std::memcpy(to.cells, head.cells, dim * sizeof(int16_t));
      store(to.scale, head.scale);
    });
  }

  void select(ThreadPool& pool, int rows, const Sequences& sequences, int32_t* chosen) const {
    Row waiting[kScoredRows];
    int count = 0;
    for (size_t s = 0; sequences.row_starts[s] < rows; s++)
      for (int row = sequences.row_starts[s], end = sequences.row_starts[s + 1]; row < end; row++) {
        const int position = sequences.context_lengths[s] - (end - row);
        if (position < first_sparse_position(rule_.top_k, rule_.group_tokens)) continue;
        waiting[count++] = {sequences.block_tables + s * sequences.table_stride, row,
                            (position + 1) / rule_.group_tokens};
        if (count == kScoredRows) select_rows(pool, waiting, count, chosen), count = 0;
      }
    if (count) select_rows(pool, waiting, count, chosen);
  }

 private:
  struct Row {
    const int32_t* block_table;
    int number, groups;  // the complete ones
  };

  struct PooledKey {
    char *cells, *scale;
  };

  const float* head_of(size_t row, int head) const { return projected_ + (row * (rule_.heads + 1) + head) * rule_.dim; }
  const float* angles_of(size_t row) const { return rule_.angles + row * 2 * rule_.pairs; }

  OUTLAST_INLINE PooledKey key_at(int block, int group) const {
    char* first = reinterpret_cast<char*>(rule_.pooled_keys + block * rule_.block_stride);
    const size_t key_bytes = format_.padded_dim * sizeof(int16_t);
    return {first + group * key_bytes, first + block_groups_ * key_bytes + group * sizeof(float)};
  }

  void select_rows(ThreadPool& pool, const Row* rows, int count, int32_t* chosen) const {
    int most = 0;
    for (int at = 0; at < count; at++) most = max(most, rows[at].groups);
    const size_t query_floats = padded_heads_ * format_.padded_dim, stride = query_floats + round_up(most, kLanes);
    float* const memory = static_cast<float*>(pool.shared_scratch(count * stride * sizeof(float)));
    parallel_rows(pool, count, int(query_floats), [&](size_t at) {
      float* queries = static_cast<float*>(std::memset(memory + at * stride, 0, query_floats * sizeof(float)));
      for (int head = 0; head < rule_.heads; head++)
        transform_head(head_of(rows[at].number, head), rule_.dim, &rule_.query_norm, angles_of(rows[at].number),
                       rule_.pairs, queries + head * format_.padded_dim);
    });
    // Rows take turns on the same groups, whose keys then stay in the processor's cache.
    parallel_for(pool, ceil_div(most, kScoredGroups) * count, [&](int task, int) {
      float* queries = memory + task % count * stride;
      score(rows[task % count], task / count * kScoredGroups, queries, queries + query_floats);
    });
    parallel_for(pool, count, [&](int at, int) {
      choose(memory + at * stride + query_floats, rows[at].groups,
             chosen + size_t(rows[at].number) * (rule_.top_k + 1));
    });
  }

  // Only the order of the scores matters, so they lack the usual factor.
  void score(const Row& row, int first, const float* queries, float* scores) const {
    constexpr int kBlocksAhead = 4;
    const int end = min(first + kScoredGroups, row.groups), last_block = (end - 1) / block_groups_;
    const int dim = format_.padded_dim;
    for (int group = first, block = first / block_groups_; group < end; block++)
      for (int within = 0; within < block_groups_ && group < end; within++, group++) {
        const PooledKey key = key_at(row.block_table[block], within),
                        later = key_at(row.block_table[min(block + kBlocksAhead, last_block)], within);
        for (size_t at = 0; at < dim * sizeof(int16_t); at += kCacheLine) prefetch(later.cells, at);
        prefetch(later.scale, 0);
        float total = 0;
        for (int head = 0; head < padded_heads_; head += kScoredHeads) {
          Floats sums[kScoredHeads] = {};
          for (int at = 0; at < dim; at += kLanes) {
            const Floats values = to_floats(widen(load<Halves>(key.cells + at * sizeof(int16_t))));
            OUTLAST_UNROLL
            for (int each = 0; each < kScoredHeads; each++)
              sums[each] = fma(values, load(queries + (head + each) * dim + at), sums[each]);
          }
          OUTLAST_UNROLL
          for (const Floats& sum : sums) {
            const float product = sum_lanes(sum);
            total += product + __builtin_fabsf(product);  // twice its ReLU, with no branch to mispredict
          }
        }
        scores[group] = total * load<float>(key.scale);
      }
  }

  // No score is negative, so they are ordered as their bits are, and the least that is chosen is found bit by bit.
  void choose(float* scores, int groups, int32_t* chosen) const {
    for (int at = groups; at % kLanes; at++) scores[at] = 0;
    const auto count_above = [&](int32_t bits) {
      Ints counts{};
      for (int at = 0; at < groups; at += kLanes) counts -= magnitude_bits(load(scores + at)) > bits;
      return sum_lanes(counts);
    };
    int32_t least = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1)
      if (count_above((least | bit) - 1) >= rule_.top_k) least |= bit;
    int ties = rule_.top_k - count_above(least);
    for (int group = 0; group < groups; group++) {
      const int32_t bits = load<int32_t>(scores + group) & 0x7FFFFFFF;
      *chosen = group;
      chosen += bits > least || (bits == least && ties-- > 0);
    }
    *chosen = groups;
  }

  const Indexer& rule_;
  const float* projected_;
  const Cache<int16_t> format_;
  const int block_groups_, padded_heads_;
};

void select_groups(ThreadPool& pool, int rows, const Indexer& rule, const float* projected, const int32_t* slots,
                   const States& states, const Sequences& sequences, int32_t* chosen) {
  const GroupSelector selector(rule, projected);
  selector.store_keys(pool, rows, slots, states);
  selector.select(pool, rows, sequences, chosen);
}

}  // namespace
}  // namespace outlast
