// Operations that treat each row by itself: norms, activations, rotary embedding and the cache write.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace outlast {
namespace {

void add_rms_norm(ThreadPool& pool, int rows, int width, float* residual, const float* update, const float* weight,
                  float eps, float* out) {
  parallel_rows(pool, rows, width, [&](size_t row) {
    float* x = residual + row * width;
    Floats squares{};
    for (int at = 0; at < width; at += kLanes) {
      Floats value = load_first(x + at, width - at);
      if (update) {
        value += load_first(update + row * width + at, width - at);
        store_first(x + at, value, width - at);
      }
      squares = fma(value, value, squares);
    }
    const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / float(width) + eps);
    for (int at = 0; at < width; at += kLanes)
      store_first(out + row * width + at, load_first(x + at, width - at) * factor * load_first(weight + at, width - at),
                  width - at);
  });
}

void gated_silu(ThreadPool& pool, int rows, int width, const float* gate_up, float* out) {
  parallel_rows(pool, rows, width, [&](size_t row) {
    const float *gates = gate_up + 2 * row * width, *ups = gates + width;
    for (int at = 0; at < width; at += kLanes) {
      const Floats gate = load_first(gates + at, width - at);
      store_first(out + row * width + at, gate / (1.f + exp(-gate)) * load_first(ups + at, width - at), width - at);
    }
  });
}

void rotary_angles(ThreadPool& pool, int rows, int pairs, const int32_t* positions, const float* frequencies,
                   float* out) {
  parallel_rows(pool, rows, 16 * pairs, [&](size_t row) {
    for (int pair = 0; pair < pairs; pair++) {
      const float angle = float(positions[row]) * frequencies[pair];
      out[2 * row * pairs + pair] = __builtin_cosf(angle);
      out[(2 * row + 1) * pairs + pair] = __builtin_sinf(angle);
    }
  });
}

// Element i pairs with element i + pairs. Hands each rotated vector to `emit(offset, values, count)`.
template <class Emit>
OUTLAST_INLINE void rotate(const float* head, const float* angles, int pairs, Emit emit) {
  for (int at = 0; at < pairs; at += kLanes) {
    const int count = min(pairs - at, kLanes);
    const Floats cosine = load_first(angles + at, count), sine = load_first(angles + pairs + at, count);
    const Floats first = load_first(head + at, count), second = load_first(head + pairs + at, count);
    emit(at, first * cosine - second * sine, count);
    emit(pairs + at, second * cosine + first * sine, count);
  }
}

OUTLAST_INLINE uint16_t* cached_keys(const LayerCache& cache, int block, int kv_head) {
  return cache.data + block * cache.block_stride + size_t(kv_head) * 2 * kCacheBlockTokens * cache.padded_dim;
}

OUTLAST_INLINE uint16_t* cached_values(const LayerCache& cache, int block, int kv_head) {
  return cached_keys(cache, block, kv_head) + kCacheBlockTokens * cache.padded_dim;
}

void rotate_and_store(ThreadPool& pool, int rows, int heads, const float* qkv, const float* angles,
                      const LayerCache& cache, const int32_t* slots, float* queries) {
  const int dim = cache.head_dim, width = (heads + 2 * cache.kv_heads) * dim;
  parallel_rows(pool, rows, width, [&](size_t row) {
    const float *source = qkv + row * width, *row_angles = angles + row * dim;
    for (int head = 0; head < heads; head++)
      rotate(source + head * dim, row_angles, dim / 2, [&](int at, Floats values, int count) {
        store_first(queries + (row * heads + head) * dim + at, values, count);
      });

    const int block = slots[row] / kCacheBlockTokens, token = slots[row] % kCacheBlockTokens;
    for (int head = 0; head < cache.kv_heads; head++) {
      uint16_t* keys = cached_keys(cache, block, head) + token;
      rotate(source + (heads + head) * dim, row_angles, dim / 2, [&](int at, Floats values, int count) {
        const Halves halves = to_halves(values);
        for (int lane = 0; lane < count; lane++) keys[(at + lane) * kCacheBlockTokens] = halves[lane];
      });
      const float* value = source + (heads + cache.kv_heads + head) * dim;
      uint16_t* values = cached_values(cache, block, head) + token * cache.padded_dim;
      for (int at = 0; at < cache.padded_dim; at += kLanes)
        store(values + at, to_halves(load_first(value + min(at, dim), dim - at)));
    }
  });
}

}  // namespace
}  // namespace outlast
