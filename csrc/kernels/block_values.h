// One block of a row of floats, held in registers while it is quantized.
#pragma once

#include <utility>

#include "vector.h"

namespace outlast {
namespace {

template <int Distance, int... Lane>
OUTLAST_INLINE Floats swapped(Floats x, std::integer_sequence<int, Lane...>) {
  return Floats{x[Lane ^ Distance]...};
}

// Lane i becomes x[i] + x[i + Distance], and lane i + Distance their difference.
template <int Distance, int... Lane>
OUTLAST_INLINE Floats butterfly(Floats x, std::integer_sequence<int, Lane...> lanes) {
  return fma(x, Floats{(Lane & Distance ? -1.f : 1.f)...}, swapped<Distance>(x, lanes));
}

template <int Inputs>
struct BlockValues {
  static constexpr int kVectors = Inputs / kLanes;
  Floats values[kVectors];

  OUTLAST_INLINE BlockValues(const float* first, int count) {
    float padded[Inputs];
    if (__builtin_expect(count < Inputs, 0)) {
      for (int i = 0; i < Inputs; i++) padded[i] = i < count ? first[i] : 0;
      first = padded;
    }
    OUTLAST_UNROLL
    for (int i = 0; i < kVectors; i++) values[i] = load_streamed(first + i * kLanes, kLanes);
  }

  OUTLAST_INLINE void multiply(const BlockValues& factors) {
    OUTLAST_UNROLL
    for (int i = 0; i < kVectors; i++) values[i] *= factors.values[i];
  }

  // The Hadamard transform, which spreads an outlier over the block. Done twice, it multiplies by Inputs.
  template <int Distance = 1>
  OUTLAST_INLINE void rotate() {
    constexpr int kApart = Distance / kLanes;
    OUTLAST_UNROLL
    for (int i = 0; i < kVectors; i++)
      if constexpr (kApart == 0) {
        values[i] = butterfly<Distance>(values[i], std::make_integer_sequence<int, kLanes>{});
      } else if (!(i & kApart)) {
        const Floats low = values[i], high = values[i + kApart];
        values[i] = low + high, values[i + kApart] = low - high;
      }
    if constexpr (2 * Distance < Inputs) rotate<2 * Distance>();
  }

  OUTLAST_INLINE float largest() const {
    Ints magnitudes{};
    OUTLAST_UNROLL
    for (int i = 0; i < kVectors; i++) magnitudes = max(magnitudes, magnitude_bits(values[i]));
    return largest_magnitude(magnitudes);
  }

  // The largest magnitude among the values, and among the sums of values 2i and 2i + 1.
  OUTLAST_INLINE float largest_with_pairs() const {
    Ints magnitudes{};
    OUTLAST_UNROLL
    for (int i = 0; i < kVectors; i++) {
      const Floats sums = values[i] + swapped<1>(values[i], std::make_integer_sequence<int, kLanes>{});
      magnitudes = max(magnitudes, max(magnitude_bits(values[i]), magnitude_bits(sums)));
    }
    return largest_magnitude(magnitudes);
  }
};

// 1 / scale, or 0 if the scale has no inverse. The scale itself still propagates a NaN.
OUTLAST_INLINE float inverse_of(float scale) { return scale > 1e-37f && scale < kInfinity ? 1 / scale : 0; }

}  // namespace
}  // namespace outlast
