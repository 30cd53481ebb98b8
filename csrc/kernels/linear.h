// out = x * weights^T + bias, as block-scaled integer products.
//
// Activations are quantized per row and block. Sums inside a block are exact in int32, and blocks are
// added in float32 in input order, so no tiling can change a row's bits.
#pragma once

#include "weight_formats.h"

namespace outlast {
namespace {

// Two sums a row, and room for the weights, the broadcast input and unpacking.
constexpr int kTileRows = kRegisters / 4;
// Rows that share one pass over the weights. Their float32 sums stay in the first-level cache.
constexpr int kBandRows = 128;
constexpr size_t kPrefetchBytes = 4096;

template <class Dot>
struct ActivationBlock {
  typename Dot::Activation values[kBlockInputs];
  float scale;
  int32_t correction;  // cancels the weights' offset
};

template <class Dot>
OUTLAST_INLINE void quantize_block(const BlockValues& block, ActivationBlock<Dot>& out) {
  using Narrow = typename VectorOf<typename Dot::Activation, kLanes>::Type;
  const float scale = block.largest / Dot::kLimit;
  Ints sum{};
  OUTLAST_UNROLL
  for (int i = 0; i < block.kVectors; i++) {
    const Ints values = block.quantize(i, scale);
    store(out.values + i * kLanes, __builtin_convertvector(values, Narrow));
    sum += values;
  }
  out.scale = scale;
  out.correction = -Dot::kWeightOffset * sum_lanes(sum);
}

// Adds one block's products to `sums`, for Rows rows. Meanwhile it asks for `AheadBytes` of weights at
// `ahead`, a few lines at a time: a burst would stall the arithmetic.
template <class Format, int Rows, size_t AheadBytes>
OUTLAST_INLINE void multiply_tile(const uint8_t* units, Ints scales, const ActivationBlock<typename Format::Dot>* x,
                                  Floats* sums, const uint8_t* ahead, size_t ahead_offset) {
  using Dot = typename Format::Dot;
  constexpr int kGroupLines = ceil_div(AheadBytes / kBlockGroups, kCacheLine);
  Ints exact[Rows][2];
  OUTLAST_UNROLL
  for (int row = 0; row < Rows; row++)
    exact[row][0] = exact[row][1] = splat(Dot::kWeightOffset ? x[row].correction : 0);

  _Pragma("GCC unroll 1") for (int group = 0; group < kBlockGroups; group++) {
    OUTLAST_UNROLL
    for (int line = 0; line < kGroupLines; line++)
      prefetch(ahead, ahead_offset + group * (AheadBytes / kBlockGroups) + line * kCacheLine);
    Format::read(units + group * kGroupBytes<Format>,
                 [&](int operand, Ints low, Ints high) __attribute__((always_inline)) {
                   const int input = group * kGroupInputs + operand * (kGroupInputs / Dot::kGroupOperands);
                   OUTLAST_UNROLL
                   for (int row = 0; row < Rows; row++) {
                     const Ints inputs = splat(load<int32_t>(x[row].values + input));
                     Dot::add(exact[row][0], low, inputs);
                     Dot::add(exact[row][1], high, inputs);
                   }
                 });
  }

  const Floats weight_scales[2] = {Floats(Unsigneds(scales) << 16), Floats(Unsigneds(scales) & 0xFFFF0000)};
  OUTLAST_UNROLL
  for (int row = 0; row < Rows; row++) {
    OUTLAST_UNROLL
    for (int half = 0; half < 2; half++)
      sums[2 * row + half] = fma(to_floats(exact[row][half]), weight_scales[half] * x[row].scale, sums[2 * row + half]);
  }
}

// One tile of rows: weights are unpacked in registers, and memory is the limit.
template <class Format, int Rows>
void multiply_few(const uint8_t* panel, int blocks, const ActivationBlock<typename Format::Dot>* x, Floats* sums) {
  for (int block = 0; block < blocks; block++, panel += kBlockBytes<Format>, x += Rows)
    multiply_tile<Format, Rows, kBlockBytes<Format>>(panel + kVectorBytes, load<Ints>(panel), x, sums, panel,
                                                     kPrefetchBytes);
}

// Several tiles: each block is unpacked once, and the first two tiles fetch a later one between them.
template <class Format>
void multiply_many(const uint8_t* panel, int blocks, int rows, const ActivationBlock<typename Format::Dot>* x,
                   Floats* sums) {
  using Unpacked = Plain<typename Format::Dot>;
  constexpr size_t kHalfBlock = kBlockBytes<Format> / 2;
  alignas(kCacheLine) uint8_t unpacked[kBlockGroups * kGroupBytes<Unpacked>];
  for (int block = 0; block < blocks; block++, panel += kBlockBytes<Format>, x += rows) {
    const uint8_t* units = panel + kVectorBytes;
    if constexpr (!Format::kPlain) {
      for (int group = 0; group < kBlockGroups; group++)
        Format::read(units + group * kGroupBytes<Format>, [&](int operand, Ints low, Ints high) {
          uint8_t* to = unpacked + group * kGroupBytes<Unpacked> + operand * 2 * kVectorBytes;
          store(to, low);
          store(to + kVectorBytes, high);
        });
      units = unpacked;
    }
    const Ints scales = load<Ints>(panel);
    for (int row = 0; row < rows; row += kTileRows)
      with_constant<kTileRows>(rows - row, [&](auto tile) __attribute__((always_inline)) {
        multiply_tile<Unpacked, tile.value, kHalfBlock>(units, scales, x + row, sums + 2 * row, panel,
                                                        kPrefetchBytes + (row ? kHalfBlock : 0));
      });
  }
}

template <class Format>
void linear_in(ThreadPool& pool, int rows, const float* x, const Matrix& matrix, const float* bias, float* out) {
  using Block = ActivationBlock<typename Format::Dot>;
  const int blocks = ceil_div(matrix.inputs, kBlockInputs), panels = ceil_div(matrix.outputs, kPanelOutputs);
  const int band_rows = round_up(ceil_div(rows, ceil_div(rows, kBandRows)), kTileRows);

  // Laid out [band][block][row], the order in which a panel reads it.
  Block* quantized = static_cast<Block*>(pool.shared_scratch(sizeof(Block) * rows * blocks));
  parallel_rows(pool, rows, matrix.inputs, [&](size_t row) {
    const int first = int(row) / band_rows * band_rows, count = min(band_rows, rows - first);
    Block* band = quantized + size_t(first) * blocks;
    for (int block = 0; block < blocks; block++)
      quantize_block(BlockValues(x + row * matrix.inputs, matrix.inputs, block), band[block * count + row - first]);
  });

  parallel_for(pool, ceil_div(rows, band_rows) * panels, [&](int task, int) {
    const int first = task / panels * band_rows, count = min(band_rows, rows - first);
    const uint8_t* panel = matrix.data + size_t(task % panels) * blocks * kBlockBytes<Format>;
    const Block* band = quantized + size_t(first) * blocks;
    const int columns[2] = {task % panels * kPanelOutputs, min(task % panels * kPanelOutputs + kLanes, matrix.outputs)};

    Floats sums[2 * kBandRows];
    for (int half = 0; half < 2; half++) {
      const Floats start = bias ? load_first(bias + columns[half], matrix.outputs - columns[half]) : Floats{};
      for (int row = 0; row < count; row++) sums[2 * row + half] = start;
    }
    if (count <= kTileRows)
      with_constant<kTileRows>(count, [&](auto tile) { multiply_few<Format, tile.value>(panel, blocks, band, sums); });
    else
      multiply_many<Format>(panel, blocks, count, band, sums);
    for (int row = 0; row < count; row++)
      for (int half = 0; half < 2; half++)
        store_first(out + size_t(first + row) * matrix.outputs + columns[half], sums[2 * row + half],
                    matrix.outputs - columns[half]);
  });
}

void linear(ThreadPool& pool, int rows, const float* x, const Matrix& matrix, const float* bias, float* out) {
  with_format(matrix.bits, [&](auto format) { linear_in<decltype(format)>(pool, rows, x, matrix, bias, out); });
}

}  // namespace
}  // namespace outlast
