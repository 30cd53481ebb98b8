// Samples a token from each row of logits, and computes its logprobs.
//
// Nothing is sorted. Top-k and top-p find their cut-off by bisection and keep ties; sampling walks the
// remaining probability in token order. Rows here are padded to whole chunks with values that never win.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace outlast {
namespace {

constexpr int kChunkTokens = 256;
constexpr float kLargestFloat = __FLT_MAX__;

// Integers that sort as floats do. The mapping is its own inverse.
constexpr int32_t flip_negative(int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The largest value in [low, high] for which `holds` is true. It must be true at `low`, and monotonic.
template <class Predicate>
float bisect(float low, float high, Predicate holds) {
  const auto value_of = [](int64_t key) {
    const int32_t bits = flip_negative(int32_t(key));
    return load<float>(&bits);
  };
  int64_t good = flip_negative(load<int32_t>(&low)), bad = int64_t(flip_negative(load<int32_t>(&high))) + 1;
  while (bad - good > 1) {
    const int64_t middle = good + (bad - good) / 2;
    (holds(value_of(middle)) ? good : bad) = middle;
  }
  return value_of(good);
}

int count_from(const float* values, int size, float least) {
  Ints count{};
  for (int at = 0; at < size; at += kLanes) count -= load(values + at) >= least;
  return sum_lanes(count);
}

float chunk_mass_from(const float* weights, float least) {
  Floats sums[4] = {};
  for (int at = 0; at < kChunkTokens; at += kLanes) {
    const Floats values = load(weights + at);
    sums[at / kLanes % 4] += values >= least ? values : Floats{};
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

double mass_from(const float* weights, int size, float least) {
  double mass = 0;
  for (int at = 0; at < size; at += kChunkTokens) mass += chunk_mass_from(weights + at, least);
  return mass;
}

float largest_of(const float* values, int size) {
  Floats largest = splat(-kInfinity);
  for (int at = 0; at < size; at += kLanes) largest = max(largest, load(values + at));
  return max_lanes(largest);
}

float kth_largest(const float* values, int size, int k, float largest) {
  return bisect(-kInfinity, largest, [&](float least) { return count_from(values, size, least) >= k; });
}

class RowSampler {
 public:
  static size_t scratch_bytes(int vocab) { return 2 * sizeof(float) * round_up(vocab, kChunkTokens); }

  RowSampler(const float* logits, int vocab, SamplingRow& row, void* scratch)
      : logits_(logits),
        vocab_(vocab),
        size_(round_up(vocab, kChunkTokens)),
        row_(row),
        work_(static_cast<float*>(scratch)),
        spare_(work_ + size_) {}

  void run() {
    if (!load_logits()) {
      row_.token = kNonFiniteLogits;
      return;
    }
    if (row_.token < 0) {
      adjust();
      row_.token = choose();
      if (row_.token < 0 || row_.top_count < 0) return;
      if (!row_.scores_adjusted) load_logits();
    }
    report_logprobs();
  }

 private:
  // Returns false if any logit is NaN or infinite.
  bool load_logits() {
    std::memcpy(work_, logits_, vocab_ * sizeof(float));
    for (int at = vocab_; at < size_; at++) work_[at] = -kInfinity;
    Ints magnitudes{};
    for (int at = 0; at < vocab_; at += kLanes)
      magnitudes = max(magnitudes, Ints(load_first(logits_ + at, vocab_ - at)) & 0x7FFFFFFF);
    return max_lanes(magnitudes) < 0x7F800000;
  }

  void adjust() {
    for (int i = 0; i < row_.biased.count; i++) work_[row_.biased.ids[i]] += row_.biases[i];
    penalize();
    if (row_.allowed.count) {
      std::memcpy(spare_, work_, vocab_ * sizeof(float));
      for (int at = 0; at < vocab_; at++) work_[at] = -kInfinity;
      for (int i = 0; i < row_.allowed.count; i++) work_[row_.allowed.ids[i]] = spare_[row_.allowed.ids[i]];
    }
    for (int i = 0; i < row_.banned.count; i++) work_[row_.banned.ids[i]] = -kInfinity;
    for (int at = 0; row_.mask && at < vocab_; at += 8) {
      const unsigned bits = row_.mask[at / 8];
      if (bits == 0xFF) continue;
      for (int bit = 0; bit < 8; bit++) work_[at + bit] = bits >> bit & 1 ? work_[at + bit] : -kInfinity;
    }
  }

  void penalize() {
    const auto [ids, length] = row_.history;
    float* counts = spare_;  // of each token in the output; -1 once it is penalized
    for (int i = 0; i < length; i++) counts[ids[i]] = 0;
    for (int i = row_.prompt_length; i < length; i++) counts[ids[i]]++;
    for (int i = 0; i < length; i++) {
      const float count = counts[ids[i]];
      if (count < 0) continue;
      counts[ids[i]] = -1;
      double logit = work_[ids[i]];
      logit = logit > 0 ? logit / row_.repetition_penalty : logit * row_.repetition_penalty;
      if (count > 0) logit -= row_.frequency_penalty * count + row_.presence_penalty;
      work_[ids[i]] = float(max<double>(min<double>(logit, kLargestFloat), -kLargestFloat));
    }
  }

  int32_t choose() {
    const float largest = largest_of(work_, size_);
    if (largest == -kInfinity) return kNoTokenAllowed;
    if (row_.temperature == 0) {
      int32_t token = 0;
      while (work_[token] != largest) token++;
      return token;
    }
    const bool limited = row_.top_k > 0 && row_.top_k < vocab_;
    const float least_logit = limited ? kth_largest(work_, size_, row_.top_k, largest) : -kInfinity;
    const float inv_temp = float(max(min(1 / row_.temperature, 1e30), 1e-30)), least_weight = float(row_.min_p);
    // Subtracting first keeps any temperature finite. The best token gets weight 1.
    for (int at = 0; at < size_; at += kLanes) {
      const Floats logits = load(work_ + at), weights = exp((logits - largest) * inv_temp);
      store(work_ + at, ((logits >= least_logit) & (weights >= least_weight)) ? weights : Floats{});
    }
    return sample_token(row_.top_p < 1 ? nucleus_cutoff() : 0);
  }

  // The weight of the token at which the mass, taken from the top, reaches top_p.
  float nucleus_cutoff() {
    const double total = mass_from(work_, size_, 0);
    // All the tokens under this weight together cannot fill the mass that is left out.
    const float negligible = float(total * (1 - row_.top_p) / (vocab_ + 1));
    int count = 0;
    for (int first = 0; first < vocab_; first += 64) {
      if (largest_of(work_ + first, 64) < negligible) continue;
      for (int at = first; at < min(first + 64, vocab_); at++) {
        spare_[count] = work_[at];
        count += work_[at] >= negligible;
      }
    }
    while (count % kChunkTokens) spare_[count++] = 0;
    return bisect(0, 1, [&](float least) { return mass_from(spare_, count, least) >= total * row_.top_p; });
  }

  // Rounding can leave some mass over, among chunks or within one. The remainder goes to the last token with weight.
  int32_t sample_token(float least) const {
    double remaining = row_.uniform * mass_from(work_, size_, least);
    int chunk = 0;
    for (int at = 0; at < size_; at += kChunkTokens) {
      const float mass = chunk_mass_from(work_ + at, least);
      if (mass == 0) continue;
      chunk = at;
      if (remaining < mass) break;
      remaining -= mass;
    }
    int32_t token = chunk;
    for (int at = chunk; at < chunk + kChunkTokens && remaining >= 0; at++)
      if (work_[at] >= least && work_[at] > 0) {
        token = at;
        remaining -= work_[at];
      }
    return token;
  }

  // Ties go to the lower id.
  void report_logprobs() {
    const float largest = largest_of(work_, size_), chosen = work_[row_.token];
    for (int at = 0; at < size_; at += kLanes) store(spare_ + at, exp(load(work_ + at) - largest));
    const float log_total = float(__builtin_log(mass_from(spare_, size_, 0)));
    row_.logprob = chosen - largest - log_total;
    row_.rank = count_from(work_, size_, chosen);
    for (int at = row_.token + 1; at < vocab_; at++) row_.rank -= work_[at] == chosen;
    if (row_.top_count <= 0) return;

    const float least = kth_largest(work_, size_, row_.top_count, largest);
    int found = 0;
    const auto take = [&](int token) {
      row_.top_ids[found] = token;
      row_.top_logprobs[found++] = work_[token] - largest - log_total;
    };
    for (int at = 0; at < vocab_; at++)
      if (work_[at] > least) take(at);
    for (int at = 0; found < row_.top_count; at++)
      if (work_[at] == least) take(at);
  }

  const float* logits_;
  int vocab_, size_;
  SamplingRow& row_;
  float *work_, *spare_;
};

void sample(ThreadPool& pool, int rows, int vocab, const float* logits, SamplingRow* requests) {
  pool.reserve_thread_scratch(RowSampler::scratch_bytes(vocab));
  parallel_for(pool, rows, [&](int row, int thread) {
    RowSampler(logits + size_t(row) * vocab, vocab, requests[row], pool.thread_scratch(thread)).run();
  });
}

}  // namespace
}  // namespace outlast
