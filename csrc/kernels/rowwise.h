// Operations that treat each row by itself: norms, activations, rotary embedding and the cache write.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace outlast {
namespace {

OUTLAST_INLINE void add_row(float* x, const float* update, int width) {
  for (int at = 0; at < width; at += kLanes)
    store_first(x + at, load_first(x + at, width - at) + load_first(update + at, width - at), width - at);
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
    normalize(residual + row * width, width, norm, out + row * width);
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

void activate(ThreadPool& pool, int rows, int width, const float* x, Activation kind, bool gated, float* out) {
  const auto apply = [&](auto function) {
    parallel_rows(pool, rows, width, [&](size_t row) {
      const float* inputs = x + (1 + gated) * row * width;
      for (int at = 0; at < width; at += kLanes) {
        const Floats value = function(load_first(inputs + at, width - at));
        store_first(out + row * width + at, gated ? value * load_first(inputs + width + at, width - at) : value,
                    width - at);
      }
    });
  };
  switch (kind) {
    case Activation::kSilu:
      return apply([](Floats x) { return x / (1.f + exp(-x)); });
    case Activation::kQuickGelu:
      return apply([](Floats x) { return x / (1.f + exp(-1.702f * x)); });
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 is the logistic function of 2y
      return apply([](Floats x) { return x / (1.f + exp(x * (-1.5957691216f - 0.0713548163f * x * x))); });
    case Activation::kGelu:
      return apply([](Floats x) { return gelu(x); });
  }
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
    for (int pair = 0; pair < pairs; pair++) {
      const float angle = float(positions[row * kAxes + rotary.axes[pair]]) * rotary.frequencies[pair];
      out[2 * row * pairs + pair] = __builtin_cosf(angle) * rotary.amplitude;
      out[(2 * row + 1) * pairs + pair] = __builtin_sinf(angle) * rotary.amplitude;
    }
  });
}

// Element i turns with element i + pairs, and those past the last pair stay as they are.
OUTLAST_INLINE void transform_head(const float* head, int dim, const Norm* norm, const float* angles, int pairs,
                                   float* out) {
  if (norm) normalize(head, dim, *norm, out);
  const float* source = norm ? out : head;
  for (int at = 0; at < pairs; at += kLanes) {
    const int count = pairs - at;
    const Floats cosine = load_first(angles + at, count), sine = load_first(angles + pairs + at, count);
    const Floats first = load_first(source + at, count), second = load_first(source + pairs + at, count);
    store_first(out + at, first * cosine - second * sine, count);
    store_first(out + pairs + at, second * cosine + first * sine, count);
  }
  for (int at = 2 * pairs; at < dim; at += kLanes) store_first(out + at, load_first(source + at, dim - at), dim - at);
}

OUTLAST_INLINE uint16_t* cached_keys(const LayerCache& cache, int block, int kv_head) {
  return cache.data + block * cache.block_stride + size_t(kv_head) * 2 * kCacheBlockTokens * cache.padded_dim;
}

OUTLAST_INLINE uint16_t* cached_values(const LayerCache& cache, int block, int kv_head) {
  return cached_keys(cache, block, kv_head) + kCacheBlockTokens * cache.padded_dim;
}

void rotate_and_store(ThreadPool& pool, int rows, int heads, const float* qkv, const HeadTransform& transform,
                      const LayerCache& cache, const int32_t* slots, float* queries) {
  const int dim = cache.head_dim, width = (heads + 2 * cache.kv_heads) * dim, pairs = transform.pairs;
  parallel_rows(pool, rows, width, [&](size_t row) {
    const float *source = qkv + row * width, *angles = transform.angles + 2 * row * pairs;
    for (int head = 0; head < heads; head++)
      transform_head(source + head * dim, dim, transform.query_norm, angles, pairs,
                     queries + (row * heads + head) * dim);

    const int block = slots[row] / kCacheBlockTokens, token = slots[row] % kCacheBlockTokens;
    for (int head = 0; head < cache.kv_heads; head++) {
      float key[kMaxHeadDim];
      transform_head(source + (heads + head) * dim, dim, transform.key_norm, angles, pairs, key);
      uint16_t* keys = cached_keys(cache, block, head) + token;
      for (int at = 0; at < dim; at += kLanes) {
        const Halves halves = to_halves(load_first(key + at, dim - at));
        for (int lane = 0; lane < min(dim - at, kLanes); lane++) keys[(at + lane) * kCacheBlockTokens] = halves[lane];
      }
      const float* value = source + (heads + cache.kv_heads + head) * dim;
      uint16_t* values = cached_values(cache, block, head) + token * cache.padded_dim;
      for (int at = 0; at < cache.padded_dim; at += kLanes)
        store(values + at, to_halves(load_first(value + min(at, dim), dim - at)));
    }
  });
}

}  // namespace
}  // namespace outlast
