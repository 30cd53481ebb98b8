// Mamba-2's selective scan. It goes token by token in float32, so chunked prefill and decode give the same bits.
#pragma once

#include "recurrence.h"

namespace outlast {
namespace {

// One pass over the state applies up to this many tokens to this many vectors of columns, all in registers.
constexpr int kScanTokens = kRegisters / 8, kScanVectors = 2;
static_assert(kStripVectors % kScanVectors == 0);

// log(1 + e^x). The logarithm is the series of 2 atanh(z), with z at most 1/3.
OUTLAST_INLINE Floats softplus(Floats x) {
  const Floats small = exp(min(x, -x)), z = small / (2.f + small);
  Floats series = splat(2.f / 15);
  constexpr float terms[] = {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f};
  for (float term : terms) series = fma(series, z * z, splat(term));
  return fma(series, z, max(x, Floats{}));
}

// One strip of one head's state, laid out as [state dimension][column], on its way through a sequence's rows.
//
// Rows lie far apart. So the strip's columns are gathered first and scattered last, in loops whose cache misses
// overlap.
class ScanStrip {
 public:
  static size_t scratch_floats(int rows) { return size_t(rows) * kStateStrip + 2 * (rows + kLanes); }

  ScanStrip(const SelectiveScan& rule, int head, int strip, const float* xbc, int rows, float* scratch)
      : rule_(rule),
        head_(head),
        inner_(rule.heads * rule.head_dim),
        width_(inner_ + 2 * rule.groups * rule.state_dim),
        column_(head * rule.head_dim + strip * kStateStrip),
        columns_(min(rule.head_dim - strip * kStateStrip, kStateStrip)),
        x_(xbc + column_),
        b_(xbc + inner_ + head / (rule.heads / rule.groups) * rule.state_dim),
        c_(b_ + rule.groups * rule.state_dim),
        values_(scratch),
        steps_(values_ + size_t(rows) * kStateStrip),
        decays_(steps_ + rows + kLanes) {}

  void gather(size_t first, size_t end) const {
    for (size_t row = first; row < end; row++) {
      steps_[row] = rule_.steps.first[row * rule_.steps.stride + head_];
      for (int at = 0; at < kStateStrip; at += kLanes)
        store(values_ + row * kStateStrip + at, load_first(x_ + row * width_ + at, columns_ - at));
    }
    const float rate = -__builtin_expf(rule_.a_log[head_]);
    for (size_t row = first; row < end; row += kLanes) {
      const Floats unbounded = softplus(load_first(steps_ + row, int(end - row)) + rule_.dt_bias[head_]);
      const Floats step = min(max(unbounded, splat(rule_.least_step)), splat(rule_.largest_step));
      store(steps_ + row, step), store(decays_ + row, exp(step * rate));
    }
  }

  // A single token waits for the state, and so prefetches it. More tokens prefetch the next ones' B and C.
  template <int Tokens>
  OUTLAST_NOINLINE void advance(size_t row, const float* from, float* to) const {
    const float *b = b_ + row * width_, *c = c_ + row * width_;
    const size_t width = width_, state_dim = rule_.state_dim;
    for (int first = 0; first < columns_; first += kScanVectors * kLanes) {
      float* values = values_ + row * kStateStrip + first;
      Floats inputs[Tokens][kScanVectors], sums[Tokens][kScanVectors], decay[Tokens];
      OUTLAST_UNROLL
      for (int token = 0; token < Tokens; token++) {
        decay[token] = splat(decays_[row + token]);
        OUTLAST_UNROLL
        for (int v = 0; v < kScanVectors; v++) {
          const Floats x = load(values + token * kStateStrip + v * kLanes);
          inputs[token][v] = x * steps_[row + token], sums[token][v] = x * rule_.skips[head_];
        }
      }
      _Pragma("GCC unroll 1") for (size_t dim = 0; dim < state_dim; dim++) {
        const size_t at = dim * kStateStrip + first;
        // The turns of a cache line's dimensions cover that line of B and of C, for each of the next tokens.
        if (Tokens > 1)
          prefetch_l2(dim & kScanTokens ? b : c, ((Tokens + dim % kScanTokens) * width + dim) * sizeof(float));
        Floats state[kScanVectors];
        OUTLAST_UNROLL
        for (int v = 0; v < kScanVectors; v++) {
          if (Tokens == 1 && v * kVectorBytes % kCacheLine == 0) prefetch(from + at + v * kLanes, 3072);
          state[v] = load(from + at + v * kLanes);
        }
        OUTLAST_UNROLL
        for (int token = 0; token < Tokens; token++) {
          const Floats written = splat(b[token * width + dim]), read = splat(c[token * width + dim]);
          OUTLAST_UNROLL
          for (int v = 0; v < kScanVectors; v++) {
            state[v] = fma(state[v], decay[token], inputs[token][v] * written);
            sums[token][v] = fma(state[v], read, sums[token][v]);
          }
        }
        OUTLAST_UNROLL
        for (int v = 0; v < kScanVectors; v++) store(to + at + v * kLanes, state[v]);
      }
      OUTLAST_UNROLL
      for (int token = 0; token < Tokens; token++) {
        OUTLAST_UNROLL
        for (int v = 0; v < kScanVectors; v++) store(values + token * kStateStrip + v * kLanes, sums[token][v]);
      }
    }
  }

  void gate_and_scatter(size_t first, size_t end, float* out) const {
    constexpr size_t kRowsAhead = 16;
    const size_t stride = rule_.gates.stride;
    for (size_t row = first; row < end; row++)
      for (int at = 0; at < columns_; at += kLanes) {
        const float* gates = rule_.gates.first + row * stride + column_ + at;
        float* to = out + row * inner_ + column_ + at;
        if (row + kRowsAhead < end)
          prefetch_l2(gates, kRowsAhead * stride * sizeof(float)), prefetch_l2(to, kRowsAhead * inner_ * sizeof(float));
        store_first(to, load(values_ + row * kStateStrip + at) * silu(load_first(gates, columns_ - at)), columns_ - at);
      }
  }

 private:
  const SelectiveScan& rule_;
  int head_, inner_, width_, column_, columns_;
  const float *x_, *b_, *c_;
  float *values_, *steps_, *decays_;  // by row. A row's values are its x, and then its result
};

// A task is one strip of one sequence, which stays in the L1 cache for all the rows.
void selective_scan(ThreadPool& pool, int rows, const SelectiveScan& rule, const float* xbc, const States& states,
                    float* out) {
  const int head_strips = ceil_div(rule.head_dim, kStateStrip), strips = rule.heads * head_strips;
  const size_t strip_floats = rule.state_dim * kStateStrip;
  pool.reserve_thread_scratch((strip_floats + ScanStrip::scratch_floats(rows)) * sizeof(float));
  parallel_for(pool, count_sequences(states, rows) * strips, [&](int task, int thread) {
    const int first = states.row_starts[task / strips], end = states.row_starts[task / strips + 1];
    float* unsaved = static_cast<float*>(pool.thread_scratch(thread));
    const ScanStrip strip(rule, task % strips / head_strips, task % head_strips, xbc, rows, unsaved + strip_floats);
    const auto place = [&](int slot) {
      return slot < 0 ? unsaved : state_in(states, slot) + task % strips * strip_floats;
    };
    strip.gather(first, end);
    if (states.sources[first] < 0) std::memset(unsaved, 0, strip_floats * sizeof(float));
    for (int row = first, slot = states.sources[first], tokens; row < end; row += tokens) {
      for (tokens = 1; tokens < min(kScanTokens, end - row) && states.saves[row + tokens - 1] < 0;) tokens++;
      const float* from = place(slot);
      float* to = place(slot = states.saves[row + tokens - 1]);
      with_constant<kScanTokens>(tokens, [&](auto n) { strip.advance<n.value>(row, from, to); });
    }
    strip.gate_and_scatter(first, end, out);
  });
}

}  // namespace
}  // namespace outlast
