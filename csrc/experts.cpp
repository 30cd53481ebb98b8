#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace outlast {
namespace {

// Writes the `top` largest scores in order, and their indices. An insertion sort, since std::sort is undefined on NaN.
void select_largest(const float* scores, int count, int top, float* largest, float* numbers) {
  for (int index = 0; index < count; index++) {
    int at = std::min(index, top);
    for (; at > 0 && !(scores[index] <= largest[at - 1]); at--)
      if (at < top) largest[at] = largest[at - 1], numbers[at] = numbers[at - 1];
    if (at < top) largest[at] = scores[index], numbers[at] = float(index);
  }
}

// Hides the experts outside the groups whose two best scores add up to the most.
void keep_top_groups(float* scores, int experts, const SigmoidRouting& rule) {
  const int size = experts / rule.groups;
  float totals[kMaxExperts / 2] = {}, largest[kMaxExperts / 2], kept[kMaxExperts / 2];
  for (int group = 0; group < rule.groups; group++) {
    select_largest(scores + group * size, size, 2, largest, kept);
    totals[group] = largest[0] + largest[1];
  }
  select_largest(totals, rule.groups, rule.top_groups, largest, kept);
  for (int group = 0; group < rule.groups; group++)
    if (!std::count(kept, kept + rule.top_groups, float(group))) std::fill_n(scores + group * size, size, -INFINITY);
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

void route_by_sigmoid(ThreadPool& pool, int rows, int experts, const float* all_logits, int top_k,
                      const SigmoidRouting& rule, float* routes) {
  parallel_rows(pool, rows, 8 * experts, [&](size_t row) {
    const float* logits = all_logits + row * experts;
    float *weights = routes + row * 2 * top_k, *numbers = weights + top_k, scores[kMaxExperts], total = 0;
    for (int at = 0; at < experts; at++) scores[at] = sigmoid(logits[at]) + (rule.bias ? rule.bias[at] : 0);
    if (rule.top_groups < rule.groups) keep_top_groups(scores, experts, rule);
    select_largest(scores, experts, top_k, weights, numbers);
    for (int at = 0; at < top_k; at++) total += weights[at] = sigmoid(logits[int(numbers[at])]);
    for (int at = 0; at < top_k; at++) weights[at] *= rule.renormalizes ? rule.scale / (total + rule.eps) : rule.scale;
  });
}

void route(ThreadPool& pool, int rows, int experts, const float* all_logits, int top_k, bool renormalizes,
           const float* scales, float* routes) {
  parallel_rows(pool, rows, 8 * experts, [=](size_t row) {
    const float* logits = all_logits + row * experts;
    float *weights = routes + row * 2 * top_k, *numbers = weights + top_k;
    select_largest(logits, experts, top_k, weights, numbers);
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
  const int unfused = experts.is_gated && !fuses ? 2 * experts.inner : 0;
  wide_.resize(std::max(wide_.size(), size_t(pairs) * std::max(unfused, experts.width)));
  narrow_.resize(std::max(narrow_.size(), size_t(pairs) * experts.inner));
  if (!experts.is_gated) {
    multiply(kernels, pool, experts.up, x, row_at_place_.data(), experts.inner, narrow_.data());
    kernels.activate(pool, pairs, experts.inner, experts.gate.activation, {narrow_.data(), experts.inner}, {},
                     narrow_.data());
  } else if (fuses) {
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
