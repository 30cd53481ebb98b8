// A mixture of experts, over the kernels' products.
#pragma once

#include <vector>

#include "kernels.h"

namespace outlast {

// A row of `routes` is `top_k` weights, and then the numbers of as many experts. `scales`, by expert, may be null.
void route(int rows, int experts, const float* logits, int top_k, bool renormalizes, const float* scales,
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
  Activation activation;
  ClampedGate clamped;  // takes the place of the activation, unless its limit is 0
};

// Holds the memory between the products, so that all layers can share it.
class ExpertRunner {
 public:
  void run(const Kernels&, ThreadPool&, int rows, const float* x, const float* routes, const Experts&, float* out);

 private:
  void sort_by_expert(int rows, const float* routes, const Experts&);
  void multiply(const Kernels&, ThreadPool&, const std::vector<ExpertLinear>&, const float* x, const int32_t* sources,
                int outputs, float* out);

  // A pair is a row with one of its experts. Sorted, expert e has the places from starts_[e] to starts_[e + 1].
  std::vector<int32_t> starts_, row_at_place_, place_of_pair_;
  std::vector<float> wide_, narrow_;
  std::vector<Product> products_;
};

}  // namespace outlast
