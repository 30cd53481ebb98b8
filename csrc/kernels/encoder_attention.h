// An encoder's attention: bidirectional within each sequence of a step, in float32, and with no cache.
//
// Lanes hold queries, so keys and values are read where the projection left them, and a softmax needs no sum across
// lanes. Tiles are counted from a sequence's own start, so its bits do not depend on its place in the step.
#pragma once

#include "attention_tiles.h"

namespace outlast {
namespace {

constexpr int kEncoderVectors = kRegisters / 8, kEncoderQueries = kEncoderVectors * kLanes;
constexpr int kScoredKeys = 6, kWeighedDims = 4;  // at a time, so that the sums stay in registers
constexpr int kKeyBlock = 8 * kScoredKeys;        // the keys of one partial softmax

// Consecutive queries of one sequence, which has the rows [first_row, first_row + length).
struct QueryRun {
  int first_row, length, first_query;
};

// One head's attention for a run of up to `Vectors` vectors of queries.
template <int Vectors>
class EncoderTile {
 public:
  // `scratch` has room for two arrays of [dimension][query].
  EncoderTile(const EncoderAttention& rule, const float* qkv, QueryRun run, int head, Floats* scratch)
      : rule_(rule),
        run_(run),
        head_(head),
        count_(min(Vectors * kLanes, run.length - run.first_query)),
        stride_(size_t(rule.heads + 2 * rule.kv_heads) * rule.head_dim),
        rows_(qkv + run.first_row * stride_),
        keys_(rows_ + (rule.heads + head / (rule.heads / rule.kv_heads)) * rule.head_dim),
        values_(keys_ + rule.kv_heads * rule.head_dim),
        queries_(scratch),
        sums_(scratch + round_up(rule.head_dim, kWeighedDims) * Vectors) {}

  void attend(float* out) {
    const int reach = rule_.reach ? rule_.reach : run_.length;
    const int end = min(run_.first_query + count_ + reach, run_.length);
    read_queries();
    for (int first = max(run_.first_query - reach, 0); first < end; first += kKeyBlock) {
      const int keys = min(kKeyBlock, end - first);
      score(first, keys);
      if (rule_.biases || reach < run_.length) adjust(first, keys, reach);
      soften(keys);
      weigh(first, keys);
    }
    write(out);
  }

 private:
  void read_queries() {
    const int dim = rule_.head_dim;
    for (int at = 0; at < 2 * round_up(dim, kWeighedDims) * Vectors; at++) queries_[at] = Floats{};
    float* to = reinterpret_cast<float*>(queries_);
    for (int query = 0; query < count_; query++) {
      const float* from = rows_ + (run_.first_query + query) * stride_ + head_ * dim;
      for (int at = 0; at < 4 * dim; at += kCacheLine) prefetch(from + 4 * stride_, at);
      _Pragma("GCC unroll 8") for (int at = 0; at < dim; at++) to[at * Vectors * kLanes + query] = from[at];
    }
    for (int at = 0; at < dim * Vectors; at++) queries_[at] *= rule_.scale * kLog2E;
    for (int v = 0; v < Vectors; v++) largest_[v] = splat(-3e38f), totals_[v] = Floats{};
  }

  OUTLAST_NOINLINE void score(int first, int keys) {
    const int dim = rule_.head_dim;
    for (int start = 0; start < keys; start += kScoredKeys) {
      const float* rows[kScoredKeys];
      OUTLAST_UNROLL
      for (int key = 0; key < kScoredKeys; key++) {
        rows[key] = keys_ + (first + min(start + key, keys - 1)) * stride_;
        for (int at = 0; at < 4 * dim; at += kCacheLine)  // rows lie far apart
          prefetch(rows[key] + kScoredKeys * stride_, at), prefetch_l2(rows[key] + (values_ - keys_), at);
      }
      Floats sums[kScoredKeys][Vectors] = {};
      _Pragma("GCC unroll 1") for (int at = 0; at < dim; at++) {
        OUTLAST_UNROLL
        for (int key = 0; key < kScoredKeys; key++) {
          OUTLAST_UNROLL
          for (int v = 0; v < Vectors; v++)
            sums[key][v] = fma(queries_[at * Vectors + v], splat(rows[key][at]), sums[key][v]);
        }
      }
      OUTLAST_UNROLL
      for (int key = 0; key < kScoredKeys; key++) {
        OUTLAST_UNROLL
        for (int v = 0; v < Vectors; v++) scores_[start + key][v] = sums[key][v];
      }
    }
  }

  // Adds the relative position biases, and hides the keys that are out of reach.
  void adjust(int first, int keys, int reach) {
    for (int key = 0; key < keys; key++)
      for (int v = 0; v < Vectors; v++) {
        const int distance = run_.first_query + v * kLanes - first - key;
        Floats scores = scores_[key][v];
        if (rule_.biases)
          scores = fma(load(rule_.biases + head_ * rule_.bias_stride + distance), splat(kLog2E), scores);
        const Ints distances = lane_numbers() + distance;
        scores_[key][v] = max(distances, -distances) <= reach ? scores : splat(-kInfinity);
      }
  }

  // Turns the scores into weights, and finds the factors by which the earlier keys' sums shrink.
  OUTLAST_NOINLINE void soften(int keys) {
    Floats tops[Vectors], totals[Vectors] = {};
    for (int v = 0; v < Vectors; v++) tops[v] = largest_[v];
    for (int key = 0; key < keys; key++) {
      OUTLAST_UNROLL
      for (int v = 0; v < Vectors; v++) tops[v] = max(tops[v], scores_[key][v]);
    }
    for (int key = 0; key < keys; key++) {
      OUTLAST_UNROLL
      for (int v = 0; v < Vectors; v++) totals[v] += scores_[key][v] = exp2(scores_[key][v] - tops[v]);
    }
    for (int v = 0; v < Vectors; v++) {
      factors_[v] = exp2(largest_[v] - tops[v]);
      totals_[v] = fma(totals_[v], factors_[v], totals[v]), largest_[v] = tops[v];
    }
  }

  OUTLAST_NOINLINE void weigh(int first, int keys) {
    for (int start = 0; start < rule_.head_dim; start += kWeighedDims) {
      Floats sums[kWeighedDims][Vectors];
      int dims[kWeighedDims];
      OUTLAST_UNROLL
      for (int at = 0; at < kWeighedDims; at++) {
        dims[at] = min(start + at, rule_.head_dim - 1);
        OUTLAST_UNROLL
        for (int v = 0; v < Vectors; v++) sums[at][v] = sums_[(start + at) * Vectors + v] * factors_[v];
      }
      const float* row = values_ + first * stride_;
      _Pragma("GCC unroll 1") for (int key = 0; key < keys; key++, row += stride_) {
        OUTLAST_UNROLL
        for (int at = 0; at < kWeighedDims; at++) {
          OUTLAST_UNROLL
          for (int v = 0; v < Vectors; v++) sums[at][v] = fma(scores_[key][v], splat(row[dims[at]]), sums[at][v]);
        }
      }
      OUTLAST_UNROLL
      for (int at = 0; at < kWeighedDims; at++) {
        OUTLAST_UNROLL
        for (int v = 0; v < Vectors; v++) sums_[(start + at) * Vectors + v] = sums[at][v];
      }
    }
  }

  void write(float* out) {
    const int dim = rule_.head_dim;
    for (int v = 0; v < Vectors; v++) factors_[v] = 1.f / totals_[v];
    for (int at = 0; at < dim; at++)
      for (int v = 0; v < Vectors; v++) sums_[at * Vectors + v] *= factors_[v];
    const float* from = reinterpret_cast<const float*>(sums_);
    for (int query = 0; query < count_; query++) {
      float* to = out + (size_t(run_.first_row + run_.first_query + query) * rule_.heads + head_) * dim;
      _Pragma("GCC unroll 8") for (int at = 0; at < dim; at++) to[at] = from[at * Vectors * kLanes + query];
    }
  }

  const EncoderAttention& rule_;
  const QueryRun run_;
  const int head_, count_;
  const size_t stride_;
  const float *rows_, *keys_, *values_;
  Floats *queries_, *sums_;
  Floats scores_[kKeyBlock][Vectors], largest_[Vectors], totals_[Vectors], factors_[Vectors];
};

void transform_heads(ThreadPool& pool, int rows, const EncoderAttention& rule, const HeadTransform& transform,
                     float* qkv) {
  const int dim = rule.head_dim, width = (rule.heads + 2 * rule.kv_heads) * dim;
  parallel_rows(pool, rows, width, [&](size_t row) {
    for (int head = 0; head < rule.heads + rule.kv_heads; head++) {
      float* values = qkv + row * width + head * dim;
      transform_head(values, dim, head < rule.heads ? transform.query_norm : transform.key_norm,
                     transform.angles + row * 2 * transform.pairs, transform.pairs, values);
    }
  });
}

void encoder_attention(ThreadPool& pool, int rows, const EncoderAttention& rule, const HeadTransform& transform,
                       const int32_t* row_starts, float* qkv, float* out) {
  if (transform.angles || transform.query_norm) transform_heads(pool, rows, rule, transform, qkv);
  QueryRun* runs = static_cast<QueryRun*>(pool.shared_scratch(rows * sizeof(QueryRun)));
  int count = 0;
  for (const int32_t* start = row_starts; *start < rows; start++)
    for (int query = 0, length = start[1] - *start; query < length; query += kEncoderQueries)
      runs[count++] = {*start, length, query};
  pool.reserve_thread_scratch(2 * round_up(rule.head_dim, kWeighedDims) * kEncoderVectors * sizeof(Floats));
  // Tasks go head by head, so that each thread's range has its share of the long sequences.
  parallel_for(pool, count * rule.heads, [&](int task, int thread) {
    const QueryRun run = runs[task % count];
    with_constant<kEncoderVectors>(ceil_div(run.length - run.first_query, kLanes), [&](auto vectors) {
      Floats* scratch = static_cast<Floats*>(pool.thread_scratch(thread));
      EncoderTile<vectors.value>(rule, qkv, run, task / count, scratch).attend(out);
    });
  });
}

}  // namespace
}  // namespace outlast
