// An MoE layer, built on the matmul kernels.
#pragma once

#include <vector>

#include "kernels.h"

namespace outlast {

constexpr int kMaxExperts = 4096;

// The router. A row of `routes` is `top_k` weights, then their experts' indices. `scales`, by expert, may be null.
void route(ThreadPool&, int rows, int experts, const float* logits, int top_k, bool renormalizes, const float* scales,
           float* routes);

// As `SigmoidRouting` in backends/protocol.py. `bias` may be null.
struct SigmoidRouting {
  int groups, top_groups;
  bool renormalizes;
  float eps, scale;
  const float* bias = nullptr;
};

void route_by_sigmoid(ThreadPool&, int rows, int experts, const float* logits, int top_k, const SigmoidRouting&,
                      float* routes);

struct ExpertLinear {
  struct Segment {
    Matrix matrix;
    int first_output;
  };
  std::vector<Segment> segments;
  const float* bias;  // may be null
};

struct Experts {
  std::vector<ExpertLinear> up, down;
  int width, inner, top_k;
  Gate gate;
  bool is_gated = true;  // otherwise `up` has `inner` outputs, which only go through the activation
};

// Owns the intermediate buffers, so that all layers can share them.
class ExpertRunner {
 public:
  void run(const Kernels&, ThreadPool&, int rows, const float* x, const float* routes, const Experts&, float* out);

 private:
  void sort_by_expert(int rows, const float* routes, const Experts&);
  void multiply(const Kernels&, ThreadPool&, const std::vector<ExpertLinear>&, const float* x, const int32_t* sources,
                int outputs, float* out, const Gate* = nullptr);

  // A pair is a row with one of its experts. Once sorted, expert e's pairs are at starts_[e] to starts_[e + 1].
  std::vector<int32_t> starts_, row_at_place_, place_of_pair_;
  std::vector<float> wide_, narrow_;
  std::vector<Matmul> matmuls_;
};

}  // namespace outlast
