// Latent attention's cache, which holds each token once.
//
// A block is two halves in the layout of keys: the latent vectors, then the dimensions that RoPE rotates. Each has its
// own scales, since trained models make the second far larger than the first. A key is both, and a value is the first.
#pragma once

#include <type_traits>

#include "kv_cache.h"

namespace outlast {
namespace {

// The second halves, as a cache of their own.
template <class Cell>
OUTLAST_INLINE Cache<Cell> rotated_part(const Cache<Cell>& cache) {
  return {{cache.data + cache.half_bytes / sizeof(int32_t), cache.block_stride, 1, cache.rotated_dim,
           round_up(cache.rotated_dim, kCacheDimMultiple), cache.cell_bytes}};
}

// Applies RoPE. Interleaved pairs come out apart, in queries and keys alike, which leaves their products as they were.
OUTLAST_INLINE void rotate_pairs(const float* x, const LatentTransform& rule, const float* angles, int dim,
                                 float* out) {
  float apart[kMaxHeadDim];
  for (int pair = 0; rule.is_interleaved && pair < dim / 2; pair++)
    apart[pair] = x[2 * pair], apart[dim / 2 + pair] = x[2 * pair + 1];
  transform_head(rule.is_interleaved ? apart : x, dim, nullptr, angles, dim / 2, out);
}

void store_latents(ThreadPool& pool, int rows, int heads, StridedRows queries, const float* latents,
                   const LatentTransform& rule, const LayerCache& cache, const int32_t* slots, float* absorbed) {
  const int rank = cache.head_dim, dim = cache.rotated_dim, width = rank + dim;
  parallel_rows(pool, rows, width + heads * dim, [&](size_t row) {
    const float* angles = rule.angles + row * dim;
    for (size_t head = row * heads; head < (row + 1) * heads; head++)
      rotate_pairs(queries.first + head * queries.stride, rule, angles, dim, absorbed + head * width + rank);
    float normed[kMaxHeadDim], rotated[kMaxHeadDim];
    normalize(latents + row * width, rank, rule.norm, normed);
    rotate_pairs(latents + row * width + rank, rule, angles, dim, rotated);
    with_cells(cache, [&](const auto& cells) {
      store_key(cells, slots[row], 0, normed);
      store_key(rotated_part(cells), slots[row], 0, rotated);
    });
  });
}

// Turns a half from the layout of keys into that of values. Two dimensions of two tokens are adjacent in both, so this
// transposes such quads, and then swaps the middle cells of each.
template <class Cell>
class LatentValues {
  static constexpr int kQuads = kLanes / 2, kTokenPairs = kCacheBlockTokens / 2;
  using Quad = std::conditional_t<sizeof(Cell) == 2, uint64_t, uint32_t>;
  using Quads = typename VectorOf<Quad, kQuads>::Type;
  using Cells = typename VectorOf<Cell, 4 * kQuads>::Type;

 public:
  static OUTLAST_NOINLINE void from_keys(const Cache<Cell>& cache, const char* keys, char* values) {
    const int dim_pairs = cache.padded_dim / 2;
    for (int dims = 0; dims < dim_pairs; dims += kQuads)
      for (int tokens = 0; tokens < kTokenPairs; tokens += kQuads) {
        Quads square[kQuads];
        OUTLAST_UNROLL
        for (int at = 0; at < kQuads; at++)
          square[at] = load<Quads>(keys + ((dims + at) * kTokenPairs + tokens) * sizeof(Quad));
        transpose(square, std::make_integer_sequence<int, kQuads>{});
        OUTLAST_UNROLL
        for (int at = 0; at < kQuads; at++)
          store(values + ((tokens + at) * dim_pairs + dims) * sizeof(Quad),
                swap_middles(Cells(square[at]), std::make_integer_sequence<int, 4 * kQuads>{}));
      }
    std::memcpy(values + cache.scales_at, keys + cache.scales_at, kCacheBlockTokens * sizeof(float));
  }

 private:
  template <int Apart = 1, int... Lane>
  static OUTLAST_INLINE void transpose(Quads (&square)[kQuads], std::integer_sequence<int, Lane...> lanes) {
    OUTLAST_UNROLL
    for (int at = 0; at < kQuads; at++)
      if (!(at & Apart)) {
        const Quads low = square[at], high = square[at + Apart];
        square[at] = Quads{(Lane & Apart ? high[Lane ^ Apart] : low[Lane])...};
        square[at + Apart] = Quads{(Lane & Apart ? high[Lane] : low[Lane ^ Apart])...};
      }
    if constexpr (2 * Apart < kQuads) transpose<2 * Apart>(square, lanes);
  }

  template <int... At>
  static OUTLAST_INLINE Cells swap_middles(Cells cells, std::integer_sequence<int, At...>) {
    return Cells{cells[At / 4 * 4 + At % 2 * 2 + At / 2 % 2]...};
  }
};

}  // namespace
}  // namespace outlast
