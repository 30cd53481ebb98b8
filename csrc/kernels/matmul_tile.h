// One block of inputs times a few panels of weights, for a few rows, in registers.
//
// Nothing here knows how weights are stored, so layouts with the same arithmetic share their compiled code.
#pragma once

#include "weight_layout.h"

namespace outlast {
namespace {

// One row's inputs to one block. Its type names the arithmetic.
template <class DotInstruction, int Inputs, Offset Kind>
struct ActivationBlock {
  using Instruction = DotInstruction;
  static constexpr int kInputs = Inputs, kOperands = Inputs / Instruction::kOperandInputs;
  static constexpr Offset kOffset = Kind;

  typename Instruction::Activation values[kInputs];
  float scale;
  int32_t correction;
  float sum;     // what a zero point or a minimum multiplies
  float offset;  // cancels kRounder in a scaled sum

  template <class Dot, bool Rotates>
  OUTLAST_INLINE void quantize(const float* row, const Matrix& matrix, int block) {
    const int first = block * kInputs, count = min(matrix.inputs - first, kInputs);
    float ordered[kInputs];
    if (matrix.order)
      for (int i = 0; i < count; i++) ordered[i] = row[matrix.order[first + i]];
    BlockValues<kInputs> floats(matrix.order ? ordered : row + first, count);
    if (matrix.input_scales) floats.multiply({matrix.input_scales + first, count});
    if constexpr (Rotates) floats.rotate();

    // Two mantissa bits are cleared, so that its product with kRounder is exact.
    const float step = __builtin_bit_cast(float, __builtin_bit_cast(int32_t, Dot::least_step(floats)) & ~3);
    const float inverse = inverse_of(step);
    Ints sums{};
    OUTLAST_UNROLL
    for (int i = 0; i < floats.kVectors; i++) {
      const Ints integers = inverse ? round_to_ints(floats.values[i] * inverse) : Ints{};
      store(values + i * kLanes, narrowed<typename Instruction::Activation>(integers));
      sums += integers;
    }
    scale = step, offset = -kRounder * step;
    correction = Dot::correction(sums) + (Instruction::kSumsInFloatBits ? __builtin_bit_cast(int32_t, kRounder) : 0);
    if constexpr (Kind == Offset::kZeroPoint) sum = float(-sum_lanes(sums));
    if constexpr (Kind == Offset::kMinimum) sum = float(sum_lanes(sums)) * step;
  }
};

template <class Layout>
using BlockOf =
    ActivationBlock<typename Layout::Format::Dot::Instruction, Layout::kBlockInputs, Layout::Scales::kOffset>;

// Each `multiply` calls `meanwhile` often, for prefetching a few lines at a time: a burst would stall the arithmetic.
template <class Block, int Panels, int Rows>
class MatmulTile {
  using Instruction = typename Block::Instruction;
  static constexpr int kVectors = 2 * Panels, kOperandInputs = Instruction::kOperandInputs;

 public:
  OUTLAST_INLINE explicit MatmulTile(const Block* x) : x_(x) {
    OUTLAST_UNROLL
    for (int row = 0; row < Rows; row++) {
      OUTLAST_UNROLL
      for (Ints& sum : exact_[row]) sum = splat(kOperandInputs == 2 ? 0 : x[row].correction);
    }
  }

  // Unpacks one panel as it goes.
  template <class Format, class Meanwhile>
  OUTLAST_INLINE void multiply_packed(const uint8_t* integers, Table table, Meanwhile meanwhile) {
    _Pragma("GCC unroll 1") for (int run = 0; run < Block::kInputs / Format::kRunInputs; run++) {
      meanwhile(run);
      Format::read(integers + run * Format::kRunBytes, table, [&](int operand, Ints low, Ints high) OUTLAST_INLINED {
        add({low, high}, run * Format::kRunInputs + operand * kOperandInputs);
      });
    }
  }

  // Unrolled, GCC would copy the sums from register to register.
  template <class Meanwhile>
  OUTLAST_INLINE void multiply_plain(const uint8_t* const (&panels)[Panels], Meanwhile meanwhile) {
    _Pragma("GCC unroll 1") for (int operand = 0; operand < Block::kOperands; operand++) {
      meanwhile();
      Ints weights[kVectors];
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) weights[v] = Ints(load_unit(panels[v / 2], operand, v % 2));
      add(weights, operand * kOperandInputs);
    }
  }

  // `sums` are laid out as [row][vector].
  OUTLAST_INLINE void add_to(Floats* __restrict sums, const ScaleVectors (&scales)[kVectors]) const {
    constexpr bool kInFloatBits = Instruction::kSumsInFloatBits;
    OUTLAST_UNROLL
    for (int row = 0; row < Rows; row++) {
      const Floats scale = splat(x_[row].scale), offset = splat(x_[row].offset), sum = splat(x_[row].sum);
      OUTLAST_UNROLL
      for (int v = 0; v < kVectors; v++) {
        Floats product = kInFloatBits ? Floats(exact_[row][v]) : to_floats(Instruction::finish(exact_[row][v]));
        if constexpr (Block::kOffset == Offset::kZeroPoint) product = fma(scales[v].offset, sum, product);
        product = kInFloatBits ? fma(product, scale, offset) : product * scale;
        Floats total = fma(product, scales[v].scale, sums[row * kVectors + v]);
        if constexpr (Block::kOffset == Offset::kMinimum) total = fma(scales[v].offset, sum, total);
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
      for (int v = 0; v < kVectors; v++) Instruction::add(exact_[row][v], weights[v], inputs);
    }
  }

  const Block* x_;
  Ints exact_[Rows][kVectors];
};

// Of the tiles that fit the registers, this one has the fewest loads per multiply.
constexpr int kTileRows = 6, kTilePanels = kRegisters / 16, kFetchingTiles = 6;

// One block of a tile's panels, ready to multiply.
struct UnpackedBlock {
  ScaleVectors scales[2 * kTilePanels];
  const uint8_t* operands[kTilePanels];
  const uint8_t* later[kTilePanels];  // packed weights to prefetch, `stride` bytes of them with each operand
  size_t stride;
};

// Multiplies one block for any number of rows. Only the first tiles prefetch.
template <class Block>
OUTLAST_NOINLINE void multiply_block(const Block* x, int rows, const UnpackedBlock& weights, Floats* sums) {
  size_t ahead = 0;
  for (int row = 0; row < rows; row += kTileRows, x += kTileRows, sums += kTileRows * 2 * kTilePanels) {
    if (row >= kFetchingTiles * kTileRows && row + kTileRows <= rows) {
      MatmulTile<Block, kTilePanels, kTileRows> tile(x);
      tile.multiply_plain(weights.operands, [] {});
      tile.add_to(sums, weights.scales);
      continue;
    }
    with_constant<kTileRows>(rows - row, [&](auto count) OUTLAST_INLINED {
      MatmulTile<Block, kTilePanels, count.value> tile(x);
      tile.multiply_plain(weights.operands, [&]() OUTLAST_INLINED {
        OUTLAST_UNROLL
        for (const uint8_t* panel : weights.later) prefetch(panel, ahead);
        ahead += weights.stride;
      });
      tile.add_to(sums, weights.scales);
    });
  }
}

}  // namespace
}  // namespace outlast
