// Rounds floats to 4, 5 or 6 bits, with a scale and a zero point for each group, as ShortScales holds them.
#pragma once

#include "../kernels.h"
#include "block_values.h"

namespace outlast {
namespace {

// Tries several step sizes for the group, some of which clip its range, and keeps the best least-squares fit.
class RoundedGroup {
 public:
  OUTLAST_INLINE RoundedGroup(const float* first, int count, int bits) : floats_(first, count), top_((1 << bits) - 1) {
    Floats highs{}, negated_lows{};
    for (Floats values : floats_.values) highs = max(highs, values), negated_lows = max(negated_lows, -values);
    // The zero point must lie within 16 of the middle, so a lopsided range is widened.
    const float least_zero = max((top_ + 1) / 2 - 16, 0.f), balance = least_zero / (top_ - least_zero);
    const float above = max_lanes(highs), below = max_lanes(negated_lows);
    const float high = max(above, balance * below), low = -max(below, balance * above);
    scale = 0 * floats_.largest();  // so that NaN or infinite weights stay NaN
    zero = (top_ + 1) / 2;
    float best_fit = 0;
    constexpr float kExtraSteps[] = {-0.5f, 0.f, 0.4f, 0.8f, 1.3f, 2.f};
    for (float extra : kExtraSteps) {
      const float inverse = inverse_of((high - low) / (top_ + extra));
      const float nearest = 0.5f * (top_ - (high + low) * inverse) + kRounder - kRounder;
      const float middle = min(max(nearest, least_zero), top_ - least_zero);
      Floats products{}, squares{};
      for (Floats values : floats_.values) {
        const Floats levels = levels_of(values, inverse, middle);
        products = fma(levels, values, products), squares = fma(levels, levels, squares);
      }
      const float product = sum_lanes(products), fitted = product / sum_lanes(squares);
      if (product * fitted > best_fit) best_fit = product * fitted, scale = fitted, zero = middle;
    }
    // Adding a power of two leaves seven significant bits, or fewer where a float16 is subnormal.
    const float power = __builtin_bit_cast(float, __builtin_bit_cast(int32_t, max(scale, 0x1p-14f)) & 0x7F800000);
    scale = scale + power * 0x1p17f - power * 0x1p17f;
  }

  OUTLAST_INLINE void write(uint8_t* to, int count) const {
    uint8_t bytes[kRoundedGroup];
    const float inverse = inverse_of(scale);
    for (int i = 0; i < floats_.kVectors; i++)
      store(bytes + i * kLanes,
            narrowed<uint8_t>(round_to_ints(levels_of(floats_.values[i], inverse, zero) + zero) & int(top_)));
    std::memcpy(to, bytes, min(count, kRoundedGroup));
  }

  float scale, zero;

 private:
  OUTLAST_INLINE Floats levels_of(Floats values, float inverse, float zero) const {
    return min(max(values * inverse + kRounder - kRounder, splat(-zero)), splat(top_ - zero));
  }

  BlockValues<kRoundedGroup> floats_;
  float top_;  // the largest value
};

void round_rows(ThreadPool& pool, int rows, int inputs, int bits, const float* source, uint8_t* values, uint8_t* zeros,
                float* scales) {
  const int groups = ceil_div(inputs, kRoundedGroup);
  parallel_rows(pool, rows, inputs, [&](size_t row) {
    for (int index = 0, at = 0; index < groups; index++, at += kRoundedGroup) {
      const RoundedGroup group(source + row * inputs + at, inputs - at, bits);
      group.write(values + row * inputs + at, inputs - at);
      zeros[row * groups + index] = uint8_t(group.zero), scales[row * groups + index] = group.scale;
    }
  });
}

}  // namespace
}  // namespace outlast
