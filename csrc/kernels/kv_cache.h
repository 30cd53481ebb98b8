// The KV cache: int16 with a scale per token and head, so that attention uses integer dot products too.
#pragma once

#include "rowwise.h"

namespace outlast {
namespace {

constexpr float kLargestWord = 32767;
// Vectors of this L2 norm have a dot product, and partial sums, under 2^31. Rounding 512 dimensions adds at most 12.
constexpr float kMaxKeyNorm = 46300;

// The keys, or the values, of one KV head in one block. A unit is two int16 that one lane multiplies and adds: keys
// lie as [pair of dimensions][token], and values as [pair of tokens][dimension].
struct CachedHalf {
  int32_t* units;
  float* scales;
};

OUTLAST_INLINE int half_units(const LayerCache& cache) { return kCacheBlockTokens * (cache.padded_dim / 2 + 1); }

OUTLAST_INLINE CachedHalf cached_half(const LayerCache& cache, int block, int index) {
  int32_t* units = cache.data + block * cache.block_stride + size_t(index) * half_units(cache);
  return {units, reinterpret_cast<float*>(units + half_units(cache) - kCacheBlockTokens)};
}

// A query, key or value in int16, padded with zeros to a whole vector.
struct QuantizedHead {
  int16_t words[kMaxHeadDim];
  float scale;

  OUTLAST_INLINE QuantizedHead(const float* head, int dim, float max_norm) {
    Ints magnitudes{};
    Floats squares{};
    for (int at = 0; at < dim; at += kLanes) {
      const Floats values = load_first(head + at, dim - at);
      magnitudes = max(magnitudes, magnitude_bits(values));
      squares = fma(values, values, squares);
    }
    scale = max(largest_magnitude(magnitudes) / kLargestWord, __builtin_sqrtf(sum_lanes(squares)) / max_norm);
    const float inverse = scale > 1e-20f ? 1 / scale : 0;  // below this the squares vanish
    for (int at = 0; at < dim; at += kLanes)
      store(words + at, narrowed<int16_t>(round_to_ints(load_first(head + at, dim - at) * inverse)));
  }

  OUTLAST_INLINE void scatter_pairs(int dim, int32_t* to, int stride) const {
    for (int at = 0; at < dim; at += 2, to += stride) *to = load<int32_t>(words + at);
  }
};

// Applies the norm and RoPE. Element i pairs with element i + pairs, and elements past the last pair are not rotated.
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

// A layer that borrows its KV cache has only queries, and passes a cache with no heads.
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
      float rotated[kMaxHeadDim];
      transform_head(source + (heads + head) * dim, dim, transform.key_norm, angles, pairs, rotated);
      const QuantizedHead key(rotated, dim, kMaxKeyNorm);
      const float* given = source + (heads + cache.kv_heads + head) * dim;
      if (transform.value_norm) normalize(given, dim, *transform.value_norm, rotated);
      const QuantizedHead value(transform.value_norm ? rotated : given, dim, kInfinity);
      const CachedHalf keys = cached_half(cache, block, 2 * head), values = cached_half(cache, block, 2 * head + 1);
      keys.scales[token] = key.scale, values.scales[token] = value.scale;
      key.scatter_pairs(dim, keys.units + token, kCacheBlockTokens);
      // Word by word, since another thread may be writing the other token of the pair.
      char* words = reinterpret_cast<char*>(values.units + token / 2 * cache.padded_dim) + token % 2 * 2;
      for (int at = 0; at < dim; at++) store(words + 4 * at, value.words[at]);
    }
  });
}

}  // namespace
}  // namespace outlast
