// Row-wise operations: norms, activations and RoPE's angles.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace outlast {
namespace {

OUTLAST_INLINE void add_row(float* x, const float* update, int width) {
  for (int at = 0; at < width; at += kLanes)
    store_first(x + at, load_streamed(x + at, width - at) + load_streamed(update + at, width - at), width - at);
}

OUTLAST_INLINE void scale_row(float* x, int width, float factor) {
  for (int at = 0; at < width; at += kLanes) store_first(x + at, load_first(x + at, width - at) * factor, width - at);
}

OUTLAST_INLINE void normalize(const float* x, int width, const Norm& norm, float* out) {
  Floats total{}, squares{};
  if (norm.centered)
    for (int at = 0; at < width; at += kLanes) total += load_first(x + at, width - at);
  const float mean = sum_lanes(total) / float(width);
  for (int at = 0; at < width; at += kLanes) {
    const Floats value = load_first(x + at, width - at, mean) - mean;
    squares = fma(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / float(width) + norm.eps);
  for (int at = 0; at < width; at += kLanes) {
    const Floats value = (load_first(x + at, width - at) - mean) * factor * load_first(norm.weight + at, width - at);
    store_first(out + at, norm.bias ? value + load_first(norm.bias + at, width - at) : value, width - at);
  }
}

void add(ThreadPool& pool, int rows, int width, float* residual, const float* update) {
  parallel_rows(pool, rows, width, [&](size_t row) { add_row(residual + row * width, update + row * width, width); });
}

void add_norm(ThreadPool& pool, int rows, int width, float* residual, const float* update, const Norm& norm,
              float* out) {
  parallel_rows(pool, rows, width, [&](size_t row) {
    if (update) add_row(residual + row * width, update + row * width, width);
    const size_t first = row % norm.groups * width;
    const Norm own{norm.weight + first, norm.bias ? norm.bias + first : nullptr, norm.eps, norm.centered};
    normalize(residual + row * width, width, own, out + row * width);
  });
}

// x times the normal distribution's integral up to x, whose tail is Abramowitz and Stegun's 7.1.26: within 1e-7.
OUTLAST_INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.23164189f * max(x, -x));
  Floats series = splat(1.061405429f);
  constexpr float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.f};
  for (float term : terms) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * exp(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

OUTLAST_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
OUTLAST_INLINE Floats silu(Floats x) { return x / (1.f + exp(-x)); }

template <class Body>
OUTLAST_INLINE void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::kSilu:
      return body([](Floats x) { return silu(x); });
    case Activation::kSigmoid:
      return body([](Floats x) { return sigmoid(x); });
    case Activation::kQuickGelu:
      return body([](Floats x) { return x / (1.f + exp(-1.702f * x)); });
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 is the logistic function of 2y
      return body([](Floats x) { return x / (1.f + exp(x * (-1.5957691216f - 0.0713548163f * x * x))); });
    case Activation::kRelu2:
      return body([](Floats x) { return max(x, Floats{}) * x; });
    case Activation::kGelu:
      return body([](Floats x) { return gelu(x); });
  }
}

void activate(ThreadPool& pool, int rows, int width, Activation kind, StridedRows x, StridedRows values, float* out) {
  with_activation(kind, [&](auto function) {
    parallel_rows(pool, rows, width, [&](size_t row) {
      const float* inputs = x.first + row * x.stride;
      for (int at = 0; at < width; at += kLanes) {
        Floats result = function(x.stride == 1 ? splat(*inputs) : load_streamed(inputs + at, width - at));
        if (values.first) result *= load_streamed(values.first + row * values.stride + at, width - at);
        store_first(out + row * width + at, result, width - at);
      }
    });
  });
}

OUTLAST_INLINE Floats clamped_gate(Floats low, Floats high, ClampedGate rule) {
  const Floats halves[] = {low, high};
  Floats gate, value;
  OUTLAST_UNROLL
  for (int lane = 0; lane < kLanes; lane++)
    gate[lane] = halves[2 * lane / kLanes][2 * lane % kLanes],
    value[lane] = halves[2 * lane / kLanes][2 * lane % kLanes + 1];
  gate = min(gate, splat(rule.limit)), value = max(min(value, splat(rule.limit)), splat(-rule.limit));
  return (value + 1.f) * gate / (1.f + exp(-rule.steepness * gate));
}

void gate_clamped(ThreadPool& pool, int rows, int width, const float* x, ClampedGate rule, float* out) {
  parallel_rows(pool, rows, width, [&](size_t row) {
    for (int at = 0; at < width; at += kLanes) {
      const float* pairs = x + 2 * (row * width + at);
      const Floats low = load_first(pairs, 2 * (width - at)),
                   high = load_first(pairs + kLanes, 2 * (width - at) - kLanes);
      store_first(out + row * width + at, clamped_gate(low, high, rule), width - at);
    }
  });
}

void moe_sum(ThreadPool& pool, int rows, int width, int top_k, const float* parts, const int32_t* places,
             const float* routes, float* out) {
  parallel_rows(pool, rows, top_k * width, [&](size_t row) {
    for (int at = 0; at < width; at += kLanes) {
      Floats sum{};
      for (int choice = 0; choice < top_k; choice++)
        sum = fma(load_first(parts + size_t(places[row * top_k + choice]) * width + at, width - at),
                  splat(routes[2 * row * top_k + choice]), sum);
      store_first(out + row * width + at, sum, width - at);
    }
  });
}

void scale(ThreadPool& pool, int rows, int width, float* x, float factor) {
  parallel_rows(pool, rows, width, [&](size_t row) { scale_row(x + row * width, width, factor); });
}

void soft_cap(ThreadPool& pool, int rows, int width, float* x, float cap) {
  parallel_rows(pool, rows, width, [&](size_t row) {
    for (int at = 0; at < width; at += kLanes) {
      const Floats value = load_first(x + row * width + at, width - at);
      // An infinity is a fault, and must stay one for the sampler to see.
      store_first(x + row * width + at, soft_capped(value, cap) + 0.f * value, width - at);
    }
  });
}

void rotary_angles(ThreadPool& pool, int rows, const int32_t* positions, const Rotary& rotary, float* out) {
  const int pairs = rotary.pairs;
  parallel_rows(pool, rows, 16 * pairs, [&](size_t row) {
    float* table = out + row * (2 * pairs + (rotary.query_growth != 0));
    for (int pair = 0; pair < pairs; pair++) {
      const float angle = float(positions[row * kAxes + rotary.axes[pair]]) * rotary.frequencies[pair];
      table[pair] = __builtin_cosf(angle) * rotary.amplitude;
      table[pairs + pair] = __builtin_sinf(angle) * rotary.amplitude;
    }
    if (rotary.query_growth)
      table[2 * pairs] =
          1 + rotary.query_growth * __builtin_log1pf(float(positions[row * kAxes] / rotary.query_period));
  });
}

}  // namespace
}  // namespace outlast
