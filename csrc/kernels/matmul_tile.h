// One block of inputs times a few panels of weights, for a few rows, in registers.
#pragma once

#include "weight_layout.h"

namespace outlast {
namespace {

template <class Layout>
struct ActivationBlock {
  using Dot = typename Layout::Format::Dot;
  static constexpr int kInputs = Layout::kBlockInputs;

  typename Dot::Activation values[kInputs];
  float scale;
  int32_t correction;
  float sum;     // what a zero point or a minimum multiplies
  float offset;  // cancels kRounder in a scaled sum

  OUTLAST_INLINE void quantize(const float* row, const Matrix& matrix, int block) {
    const int first = block * kInputs, count = min(matrix.inputs - first, kInputs);
    float ordered[kInputs];
    if (matrix.order)
      for (int i = 0; i < count; i++) ordered[i] = row[matrix.order[first + i]];
    BlockValues<kInputs> floats(matrix.order ? ordered : row + first, count);
    if (matrix.input_scales) floats.multiply({matrix.input_scales + first, count});
    if constexpr (Layout::kRotates) floats.rotate();

    const float largest = Dot::kLimitsPairs ? floats.largest_with_pairs() : floats.largest();
    // Two mantissa bits are cleared, so that its product with kRounder is exact.
    const float step = __builtin_bit_cast(float, __builtin_bit_cast(int32_t, largest * (1.f / Dot::kLimit)) & ~3);
    const float inverse = inverse_of(step);
    Ints sums{};
    OUTLAST_UNROLL
    for (int i = 0; i < floats.kVectors; i++) {
      const Ints integers = inverse ? round_to_ints(floats.values[i] * inverse) : Ints{};
      store(values + i * kLanes, narrowed<typename Dot::Activation>(integers));
      sums += integers;
    }
    scale = step, offset = -kRounder * step;
    correction = Dot::correction(sums) + (Dot::kSumsInFloatBits ? __builtin_bit_cast(int32_t, kRounder) : 0);
    if constexpr (Layout::Scales::kOffset == Offset::kZeroPoint) sum = float(-sum_lanes(sums));
    if constexpr (Layout::Scales::kOffset == Offset::kMinimum) sum = float(sum_lanes(sums)) * step;
  }
};

// Each `multiply` calls `meanwhile` often, for prefetching a few lines at a time: a burst would stall the arithmetic.
template <class Layout, int Panels, int Rows>
class MatmulTile {
  using Format = typename Layout::Format;
  using Dot = typename Format::Dot;
  using Scales = typename Layout::Scales;
  static constexpr int kVectors = 2 * Panels, kOperandInputs = Dot::kOperandInputs;

 public:
  static constexpr int kOperands = Layout::kBlockInputs / kOperandInputs;

  OUTLAST_INLINE explicit MatmulTile(const ActivationBlock<Layout>* x) : x_(x) {
    OUTLAST_UNROLL
    for (int row = 0; row < Rows; row++) {
      OUTLAST_UNROLL
      for (Ints& sum : exact_[row]) sum = splat(Dot::kWeightOffset || Dot::kSumsInFloatBits ? x[row].correction : 0);
    }
  }

  // Unpacks one panel as it goes.
  template <class Meanwhile>
  OUTLAST_INLINE void multiply_packed(const uint8_t* integers, Table table, Meanwhile meanwhile) {
    _Pragma("GCC unroll 1") for (int run = 0; run < Layout::kBlockRuns; run++) {
      meanwhile(run);
      Format::read(integers + run * Format::kRunBytes, table, [&](int operand, Ints low, Ints high) OUTLAST_INLINED {
        add({low, high}, run * Format::kRunInputs + operand * kOperandInputs);
      });
    }
  }

  // Unrolled, GCC would copy the sums from register to register.
  template <class Meanwhile>
  OUTLAST_INLINE void multiply_plain(const uint8_t* const (&panels)[Panels], Meanwhile meanwhile) {
    _Pragma("GCC unroll 1") for (int operand = 0; operand < kOperands; operand++) {
      meanwhile();
      Ints weights[kVectors];
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) weights[v] = Ints(load_unit(panels[v / 2], operand, v % 2));
      add(weights, operand * kOperandInputs);
    }
  }

  // `sums` are laid out as [row][vector].
  OUTLAST_INLINE void add_to(Floats* sums, const ScaleVectors (&scales)[kVectors]) const {
    OUTLAST_UNROLL
    for (int row = 0; row < Rows; row++) {
      const Floats scale = splat(x_[row].scale), offset = splat(x_[row].offset), sum = splat(x_[row].sum);
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) {
        Floats product = Dot::kSumsInFloatBits ? Floats(exact_[row][v]) : to_floats(Dot::finish(exact_[row][v]));
        if constexpr (Scales::kOffset == Offset::kZeroPoint) product = fma(scales[v].offset, sum, product);
        product = Dot::kSumsInFloatBits ? fma(product, scale, offset) : product * scale;
        Floats total = fma(product, scales[v].scale, sums[row * kVectors + v]);
        if constexpr (Scales::kOffset == Offset::kMinimum) total = fma(scales[v].offset, sum, total);
        sums[row * kVectors + v] = total;
      }
    }
  }

 private:
  OUTLAST_INLINE void add(const Ints (&weights)[kVectors], int first_input) {
    OUTLAST_UNROLL
    for (int row = 0; row < Rows; row++) {
      const Ints inputs = splat(load<int32_t>(x_[row].values + first_input));
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) Dot::add(exact_[row][v], weights[v], inputs);
    }
  }

  const ActivationBlock<Layout>* x_;
  Ints exact_[Rows][kVectors];
};

}  // namespace
}  // namespace outlast
