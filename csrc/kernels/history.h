// Operations on a sequence's last few tokens. Those before a step are kept in a recurrent state.
#pragma once

#include "recurrence.h"

namespace outlast {
namespace {

// For each row, `write(row, to)` gives `width` values, and `visit(row, window)` gets those of the last `taps` rows,
// oldest first. Before a sequence's start they are zeros.
template <class Write, class Visit>
void slide_window(ThreadPool& pool, int rows, int taps, int width, const States& states, Write write, Visit visit) {
  const size_t kept = size_t(taps - 1) * width, kept_bytes = kept * sizeof(float);
  pool.reserve_thread_scratch(kept_bytes + width * sizeof(float));
  parallel_for(pool, count_sequences(states, rows), [&](int sequence, int thread) {
    const size_t first = states.row_starts[sequence], end = states.row_starts[sequence + 1];
    float* window = static_cast<float*>(pool.thread_scratch(thread));
    const float* source = state_in(states, states.sources[first]);
    source ? std::memcpy(window, source, kept_bytes) : std::memset(window, 0, kept_bytes);
    for (size_t row = first; row < end; row++) {
      write(row, window + kept);
      visit(row, window);
      std::memmove(window, window + width, kept_bytes);
      if (float* saved = state_in(states, states.saves[row])) std::memcpy(saved, window, kept_bytes);
    }
  });
}

// The state holds each token's id plus 1, so that 0 is no token.
void hash_ngrams(ThreadPool& pool, int rows, const NgramHash& rule, const int32_t* token_ids, const States& states,
                 int32_t* out) {
  const int order_heads = rule.heads / (rule.tokens - 1);
  const auto write = [&](size_t row, float* to) { *to = float(token_ids[row] + 1); };
  slide_window(pool, rows, rule.tokens, 1, states, write, [&](size_t row, const float* window) {
    int64_t hash = token_ids[row] * rule.multipliers[0], first_row = 0;
    bool has_ended = false;
    for (int back = 1, head = 0; back < rule.tokens; back++) {
      const int token_id = int(window[rule.tokens - 1 - back]) - 1;
      has_ended |= token_id < 0 || token_id == rule.boundary_id;
      hash ^= (has_ended ? rule.boundary_id : token_id) * rule.multipliers[back];
      for (; head < back * order_heads; first_row += rule.sizes[head++])
        out[row * rule.heads + head] = int32_t(first_row + hash % rule.sizes[head]);
    }
  });
}

}  // namespace
}  // namespace outlast
