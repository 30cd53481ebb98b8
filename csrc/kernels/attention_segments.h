// Where a segment of the context lies in the KV cache, and how it is brought into the processor's cache in time.
//
// Blocks lie far apart, where the processor's own prefetcher does not follow.
#pragma once

#include "latent_cache.h"

namespace outlast {
namespace {

constexpr int kSegmentTokens = 256, kSegmentBlocks = kSegmentTokens / kCacheBlockTokens;
constexpr int kHalvesAhead = 8;

struct Range {
  int begin, end;

  bool empty() const { return end <= begin; }
};

// Some positions of one KV head, all in one segment.
struct SegmentPlace {
  const int32_t* block_table;
  int kv_head;
  Range positions;
};

// The addresses of a segment's halves in the order of their use, followed by those of the segment that comes next.
// A latent cache has no values to list.
class Segment {
 public:
  template <class Cell>
  Segment(const Cache<Cell>& cache, const SegmentPlace& place, const SegmentPlace& next) {
    const int skipped = place.positions.begin % kSegmentTokens / kCacheBlockTokens;
    following = list(cache, place, halves_ + skipped);
    end = list(cache, next, following);
    for (int extra = 0; extra < kHalvesAhead; extra++) end[extra] = end[-1];
    keys = halves_, values = halves_ + (following - halves_ - skipped) / 2;
  }

  // Makes the values of a latent cache from its keys, in `memory`.
  template <class Cell>
  void derive_values(const Cache<Cell>& cache, Range positions, char* memory) {
    for (int block = 0; block < kSegmentBlocks + kHalvesAhead; block++)
      derived_[block] = memory + block % kSegmentBlocks * cache.half_bytes;
    for (int block = positions.begin / kCacheBlockTokens; block * kCacheBlockTokens < positions.end; block++)
      LatentValues<Cell>::from_keys(cache, keys[block % kSegmentBlocks], derived_[block % kSegmentBlocks]);
    values = derived_;
  }

  // For sparse attention, whose positions count only the tokens of `groups`. Copies those side by side into `memory`.
  template <int GroupTokens, class Cell>
  OUTLAST_NOINLINE void gather(const Cache<Cell>& cache, const SegmentPlace& place, const int32_t* groups,
                               char* memory) {
    constexpr size_t kPairBytes = 2 * sizeof(Cell), kStride = kCacheBlockTokens * kPairBytes;
    const size_t half = cache.half_bytes, value_bytes = cache.padded_dim * sizeof(Cell), scales_at = cache.scales_at;
    for (int at = 0; at < 2 * kSegmentBlocks + kHalvesAhead; at++)
      derived_[at] = memory + at % (2 * kSegmentBlocks) * half;
    const auto keys_of = [&](int token) {
      return cache.keys(place.block_table[token / kCacheBlockTokens], place.kv_head);
    };
    for (int group = place.positions.begin / GroupTokens, end = ceil_div(place.positions.end, GroupTokens); group < end;
         group++) {
      const int token = groups[group] * GroupTokens, next = groups[min(group + 1, end - 1)] * GroupTokens;
      const size_t source = token % kCacheBlockTokens, target = group * GroupTokens % kCacheBlockTokens;
      const char *from = keys_of(token), *later = keys_of(next);
      char* to = derived_[group * GroupTokens / kCacheBlockTokens % kSegmentBlocks];
      for (size_t at = 0; at < GroupTokens * value_bytes; at += kCacheLine)
        prefetch_l2(later + half, next % kCacheBlockTokens * value_bytes + at);
      for (size_t at = 0; at < scales_at; at += kStride) {
        prefetch_l2(later, at);
        std::memcpy(to + at + target * kPairBytes, from + at + source * kPairBytes, GroupTokens * kPairBytes);
      }
      std::memcpy(to + scales_at + target * sizeof(float), from + scales_at + source * sizeof(float),
                  GroupTokens * sizeof(float));
      from += half, to += kSegmentBlocks * half;
      std::memcpy(to + target * value_bytes, from + source * value_bytes, GroupTokens * value_bytes);
      std::memcpy(to + scales_at + target * sizeof(float), from + scales_at + source * sizeof(float),
                  GroupTokens * sizeof(float));
    }
    keys = derived_, values = derived_ + kSegmentBlocks;
  }

  const char *const *keys, *const *values;  // by block within the segment
  const char **following, **end;

 private:
  template <class Cell>
  static const char** list(const Cache<Cell>& cache, const SegmentPlace& place, const char** to) {
    const int first = place.positions.begin / kCacheBlockTokens;
    const int count = ceil_div(place.positions.end, kCacheBlockTokens) - first;
    for (int at = 0; at < count; at++) {
      to[at] = cache.keys(place.block_table[first + at], place.kv_head);
      to[count + at] = to[at] + cache.half_bytes;
    }
    return to + (cache.rotated_dim ? count : 2 * count);
  }

  const char* halves_[4 * kSegmentBlocks + kHalvesAhead];
  char* derived_[2 * kSegmentBlocks + kHalvesAhead];
};

// Fetches the next segment in equal portions, while many queries work on this one.
class Prefetcher {
 public:
  Prefetcher(const Segment& segment, size_t half_bytes, int portions)
      : half_(segment.following), end_(portions ? segment.end : half_), half_bytes_(half_bytes) {
    lines_ = portions ? ceil_div(int((end_ - half_) * half_bytes / kCacheLine), portions) : 0;
  }

  OUTLAST_INLINE void fetch_some() {
    for (int left = lines_; left && half_ < end_; left--) {
      prefetch_l2(*half_, at_);
      if ((at_ += kCacheLine) >= half_bytes_) at_ = 0, half_++;
    }
  }

 private:
  const char *const *half_, *const *end_;
  size_t half_bytes_, at_ = 0;
  int lines_;
};

}  // namespace
}  // namespace outlast
