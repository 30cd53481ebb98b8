// Rounds floats to 4 bits, with a scale and a zero point for each group.
#pragma once

#include "../kernels.h"
#include "block_values.h"

namespace outlast {
namespace {

// Tries several step sizes for the group, some of which clip its range, and keeps the best least-squares fit.
class RoundedGroup {
 public:
  OUTLAST_INLINE RoundedGroup(const float* first, int count) : floats_(first, count) {
    Floats highs{}, negated_lows{};
    for (Floats values : floats_.values) highs = max(highs, values), negated_lows = max(negated_lows, -values);
    const float high = max_lanes(highs), low = -max_lanes(negated_lows);
    scale = 0 * floats_.largest();  // so that NaN or infinite weights stay NaN
    float best_fit = 0;
    constexpr float kSteps[] = {14.5f, 15.f, 15.4f, 15.8f, 16.3f, 17.f};
    for (float steps : kSteps) {
      const float inverse = inverse_of((high - low) / steps);
      const float middle = min(max(7.5f - 0.5f * (high + low) * inverse + kRounder - kRounder, 0.f), 15.f);
      Floats products{}, squares{};
      for (Floats values : floats_.values) {
        const Floats levels = levels_of(values, inverse, middle);
        products = fma(levels, values, products), squares = fma(levels, levels, squares);
      }
      const float product = sum_lanes(products), fitted = product / sum_lanes(squares);
      if (product * fitted > best_fit) best_fit = product * fitted, scale = fitted, zero = middle, inverse_ = inverse;
    }
  }

  OUTLAST_INLINE void write(uint8_t* to, int count) const {
    uint8_t bytes[kRoundedGroup];
    for (int i = 0; i < floats_.kVectors; i++)
      store(bytes + i * kLanes,
            narrowed<uint8_t>(round_to_ints(levels_of(floats_.values[i], inverse_, zero) + zero) & 15));
    std::memcpy(to, bytes, min(count, kRoundedGroup));
  }

  float scale, zero = 0;

 private:
  static OUTLAST_INLINE Floats levels_of(Floats values, float inverse, float zero) {
    return min(max(values * inverse + kRounder - kRounder, splat(-zero)), splat(15 - zero));
  }

  BlockValues<kRoundedGroup> floats_;
  float inverse_ = 0;
};

void quantize_int4(ThreadPool& pool, int rows, int inputs, const float* source, uint8_t* values, uint8_t* zeros,
                   float* scales) {
  const int groups = ceil_div(inputs, kRoundedGroup);
  parallel_rows(pool, rows, inputs, [&](size_t row) {
    for (int index = 0, at = 0; index < groups; index++, at += kRoundedGroup) {
      const RoundedGroup group(source + row * inputs + at, inputs - at);
      group.write(values + row * inputs + at, inputs - at);
      zeros[row * groups + index] = uint8_t(group.zero), scales[row * groups + index] = group.scale;
    }
  });
}

}  // namespace
}  // namespace outlast
