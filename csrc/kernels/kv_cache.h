// The KV cache: integers with a scale per token and head, so that attention uses integer dot products too.
//
// A `Cell` is int16 or int8. Bytes are widened as they are loaded, so both share all the arithmetic.
#pragma once

#include "block_values.h"
#include "rowwise.h"

namespace outlast {
namespace {

constexpr float kLargestWord = 32767;
// Vectors of this L2 norm have a dot product, and partial sums, under 2^31. Rounding 512 dimensions adds at most 12.
constexpr float kMaxKeyNorm = 46300;

// One layer's cache. The keys of one KV head in one block are a half, and its values are the next. A lane multiplies
// and adds two cells: keys lie as [pair of dimensions][token], and values as [pair of tokens][dimension]. After the
// cells come the tokens' scales.
template <class Cell>
struct Cache : LayerCache {
  // An outlier would leave the other bytes of a head few levels, so heads are rotated before they are rounded to bytes.
  static constexpr bool kRotates = sizeof(Cell) == 1;
  static constexpr float kLargest = sizeof(Cell) == 1 ? 127 : kLargestWord;

  const int used_dim = kRotates ? padded_dim : head_dim, rotation = kRotates ? padded_dim & -padded_dim : 1;
  const size_t scales_at = kCacheBlockTokens * padded_dim * sizeof(Cell);
  const size_t half_bytes = scales_at + kCacheBlockTokens * sizeof(float);

  OUTLAST_INLINE char* keys(int block, int kv_head) const {
    return reinterpret_cast<char*>(data + block * block_stride) + 2 * kv_head * half_bytes;
  }

  // The Hadamard transform, in place, of a head with room for its padding. Done twice, it multiplies by `rotation`.
  OUTLAST_INLINE void rotate(float* head) const {
    for (int at = 0; at < padded_dim; at += kLanes) {
      BlockValues<kLanes> lanes(head + at, kLanes);
      lanes.rotate();
      store(head + at, lanes.values[0]);
    }
    for (int apart = kLanes; apart < rotation; apart *= 2)
      for (int at = 0; at < padded_dim; at += kLanes)
        if (!(at & apart)) {
          const Floats low = load(head + at), high = load(head + at + apart);
          store(head + at, low + high), store(head + at + apart, low - high);
        }
  }
};

template <class Body>
void with_cells(const LayerCache& cache, Body body) {
  cache.cell_bytes == 1 ? body(Cache<int8_t>{cache}) : body(Cache<int16_t>{cache});
}

// A query, key or value as integers of up to `largest`, padded with zeros to a whole vector.
template <class Integer>
struct QuantizedHead {
  Integer cells[kMaxHeadDim];
  float scale;

  template <class Cell>
  OUTLAST_INLINE QuantizedHead(const Cache<Cell>& cache, const float* head, float max_norm) {
    const int dim = cache.used_dim;
    float rotated[kMaxHeadDim];
    if constexpr (Cache<Cell>::kRotates) {
      for (int at = 0; at < dim; at += kLanes) store(rotated + at, load_first(head + at, cache.head_dim - at));
      cache.rotate(rotated), head = rotated;
    }
    Ints magnitudes{};
    Floats squares{};
    for (int at = 0; at < dim; at += kLanes) {
      const Floats values = load_first(head + at, dim - at);
      magnitudes = max(magnitudes, magnitude_bits(values));
      squares = fma(values, values, squares);
    }
    scale =
        max(largest_magnitude(magnitudes) / Cache<Integer>::kLargest, __builtin_sqrtf(sum_lanes(squares)) / max_norm);
    const float inverse = scale > 1e-20f ? 1 / scale : 0;  // below this the squares vanish
    for (int at = 0; at < dim; at += kLanes)
      store(cells + at, narrowed<Integer>(round_to_ints(load_first(head + at, dim - at) * inverse)));
  }

  // `stride` counts pairs.
  OUTLAST_INLINE void scatter_pairs(int dim, void* to, int stride) const {
    for (int at = 0; at < dim; at += 2)
      std::memcpy(static_cast<char*>(to) + at * stride * sizeof(Integer), cells + at, 2 * sizeof(Integer));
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

template <class Cell>
OUTLAST_INLINE void store_key(const Cache<Cell>& cache, int slot, int kv_head, const float* key) {
  const QuantizedHead<Cell> keyed(cache, key, kMaxKeyNorm);
  const int token = slot % kCacheBlockTokens;
  char* keys = cache.keys(slot / kCacheBlockTokens, kv_head);
  store(keys + cache.scales_at + token * sizeof(float), keyed.scale);
  keyed.scatter_pairs(cache.used_dim, keys + 2 * token * sizeof(Cell), kCacheBlockTokens);
}

template <class Cell>
void store_token(const Cache<Cell>& cache, int slot, int kv_head, const float* key, const float* value) {
  store_key(cache, slot, kv_head, key);
  const QuantizedHead<Cell> valued(cache, value, kInfinity);
  const int token = slot % kCacheBlockTokens, dim = cache.used_dim;
  char* values = cache.keys(slot / kCacheBlockTokens, kv_head) + cache.half_bytes;
  store(values + cache.scales_at + token * sizeof(float), valued.scale);
  // Cell by cell, since another thread may be writing the other token of the pair.
  values += (token / 2 * 2 * cache.padded_dim + token % 2) * sizeof(Cell);
  for (int at = 0; at < dim; at++) store(values + 2 * at * sizeof(Cell), valued.cells[at]);
}

// A layer that borrows its KV cache has only queries, and passes a cache with no heads.
void rotate_and_store(ThreadPool& pool, int rows, int heads, const float* qkv, const HeadTransform& transform,
                      const LayerCache& cache, const int32_t* slots, float* queries) {
  const int dim = cache.head_dim, width = (heads + 2 * cache.kv_heads) * dim, pairs = transform.pairs;
  parallel_rows(pool, rows, width, [&](size_t row) {
    const float *source = qkv + row * width, *angles = transform.angles + row * (2 * pairs + transform.scales_queries);
    for (int head = 0; head < heads; head++)
      transform_head(source + head * dim, dim, transform.query_norm, angles, pairs,
                     queries + (row * heads + head) * dim);
    if (transform.scales_queries) scale_row(queries + row * heads * dim, heads * dim, angles[2 * pairs]);
    for (int head = 0; head < cache.kv_heads; head++) {
      float key[kMaxHeadDim], normed[kMaxHeadDim];
      transform_head(source + (heads + head) * dim, dim, transform.key_norm, angles, pairs, key);
      const float* value = source + (heads + cache.kv_heads + head) * dim;
      if (transform.value_norm) normalize(value, dim, *transform.value_norm, normed), value = normed;
      with_cells(cache, [&](const auto& cells) { store_token(cells, slots[row], head, key, value); });
    }
  });
}

}  // namespace
}  // namespace outlast
