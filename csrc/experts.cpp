#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace outlast {

void route(ThreadPool& pool, int rows, int experts, const float* all_logits, int top_k, bool renormalizes,
           const float* scales, float* routes) {
  parallel_rows(pool, rows, 8 * experts, [=](size_t row) {
    const float* logits = all_logits + row * experts;
    float *weights = routes + row * 2 * top_k, *numbers = weights + top_k;
    // An insertion sort, since std::sort is undefined when a logit is NaN.
    for (int expert = 0; expert < experts; expert++) {
      int at = std::min(expert, top_k);
      for (; at > 0 && !(logits[expert] <= weights[at - 1]); at--)
        if (at < top_k) weights[at] = weights[at - 1], numbers[at] = numbers[at - 1];
      if (at < top_k) weights[at] = logits[expert], numbers[at] = float(expert);
    }
    const float largest = weights[0], *counted = renormalizes ? weights : logits;
    float total = 0;
    for (int at = 0; at < (renormalizes ? top_k : experts); at++) total += std::exp(counted[at] - largest);
    for (int at = 0; at < top_k; at++)
      weights[at] = std::exp(weights[at] - largest) / total * (scales ? scales[int(numbers[at])] : 1);
  });
}

void ExpertRunner::run(const Kernels& kernels, ThreadPool& pool, int rows, const float* x, const float* routes,
                       const Experts& experts, float* out) {
  const int pairs = rows * experts.top_k;
  sort_by_expert(rows, routes, experts);
  const auto is_whole = [](const ExpertLinear& linear) { return linear.segments.size() == 1; };
  const bool fuses = experts.inner % kGatedMultiple == 0 && std::all_of(experts.up.begin(), experts.up.end(), is_whole);
  wide_.resize(std::max(wide_.size(), size_t(pairs) * std::max(fuses ? 0 : 2 * experts.inner, experts.width)));
  narrow_.resize(std::max(narrow_.size(), size_t(pairs) * experts.inner));
  if (fuses) {
    multiply(kernels, pool, experts.up, x, row_at_place_.data(), experts.inner, narrow_.data(), &experts.gate);
  } else {
    multiply(kernels, pool, experts.up, x, row_at_place_.data(), 2 * experts.inner, wide_.data());
    if (experts.gate.clamped.limit)
      kernels.gate_clamped(pool, pairs, experts.inner, wide_.data(), experts.gate.clamped, narrow_.data());
    else
      kernels.activate(pool, pairs, experts.inner, experts.gate.activation, {wide_.data(), 2 * experts.inner},
                       {wide_.data() + experts.inner, 2 * experts.inner}, narrow_.data());
  }
  multiply(kernels, pool, experts.down, narrow_.data(), nullptr, experts.width, wide_.data());
  kernels.moe_sum(pool, rows, experts.width, experts.top_k, wide_.data(), place_of_pair_.data(), routes, out);
}

void ExpertRunner::sort_by_expert(int rows, const float* routes, const Experts& experts) {
  const int top_k = experts.top_k, pairs = rows * top_k;
  const auto expert_of = [&](int pair) { return int(routes[pair + (pair / top_k + 1) * top_k]); };
  starts_.assign(experts.up.size() + 1, 0), row_at_place_.resize(pairs), place_of_pair_.resize(pairs);
  for (int pair = 0; pair < pairs; pair++) starts_[expert_of(pair)]++;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int pair = pairs; pair--;) row_at_place_[place_of_pair_[pair] = --starts_[expert_of(pair)]] = pair / top_k;
}

void ExpertRunner::multiply(const Kernels& kernels, ThreadPool& pool, const std::vector<ExpertLinear>& linears,
                            const float* x, const int32_t* sources, int outputs, float* out, const Gate* gate) {
  matmuls_.clear();
  for (size_t expert = 0; expert < linears.size(); expert++) {
    const size_t start = starts_[expert], rows = starts_[expert + 1] - start;
    if (!rows) continue;
    const float* bias = linears[expert].bias;
    for (const auto& [matrix, column] : linears[expert].segments) {
      const Columns columns{out + start * outputs + column, size_t(outputs), bias ? bias + column : nullptr, 0};
      const float* first = sources ? x : x + start * matrix.inputs;
      matmuls_.push_back({&matrix, int(rows), first, sources ? sources + start : nullptr, columns, gate});
    }
  }
  kernels.matmuls(pool, int(matmuls_.size()), matmuls_.data());
}

}  // namespace outlast
