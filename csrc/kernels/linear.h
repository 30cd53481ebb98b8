// out = x * weights^T + bias, as block-scaled integer products.
//
// Activations are quantized per row and block. Sums inside a block are exact in int32, and blocks are
// added in float32 in input order, so no tiling can change a row's bits.
#pragma once

#include "weight_layout.h"

namespace outlast {
namespace {

// Two sums a row, and room for the weights, the broadcast input and unpacking.
constexpr int kTileRows = kRegisters / 4;
// Rows that share one pass over the weights. Their float32 sums stay in the first-level cache.
constexpr int kBandRows = 128;
constexpr size_t kPrefetchBytes = 4096;

template <class Layout>
struct ActivationBlock {
  using Dot = typename Layout::Format::Dot;
  static constexpr int kInputs = Layout::kBlockInputs;

  typename Dot::Activation values[kInputs];
  float scale;
  int32_t correction;
  float negated_sum;  // of the values: what each unit of a zero point adds
  float offset;       // cancels kRounder in a scaled sum

  OUTLAST_INLINE void quantize(const float* row, const Matrix& matrix, int block) {
    const int first = block * kInputs, count = min(matrix.inputs - first, kInputs);
    float ordered[kInputs];
    if (matrix.order)
      for (int i = 0; i < count; i++) ordered[i] = row[matrix.order[first + i]];
    BlockValues<kInputs> floats(matrix.order ? ordered : row + first, count);
    if (matrix.input_scales) floats.multiply({matrix.input_scales + first, count});
    if constexpr (Layout::kRotates) floats.rotate();

    // Two bits short, so that its product with kRounder is exact.
    const float step =
        __builtin_bit_cast(float, __builtin_bit_cast(int32_t, floats.largest() * (1.f / Dot::kLimit)) & ~3);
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
    if constexpr (Layout::Scales::kHasZeros) negated_sum = float(-sum_lanes(sums));
  }
};

// Adds one block's products to `sums`, for Rows rows. Meanwhile it asks for `AheadBytes` of weights at
// `ahead`, a few lines at a time: a burst would stall the arithmetic.
template <class Format, int Rows, size_t AheadBytes, class Layout>
OUTLAST_INLINE void multiply_tile(const uint8_t* integers, const uint8_t* header, const ActivationBlock<Layout>* x,
                                  Floats* sums, const uint8_t* ahead, size_t ahead_offset) {
  using Dot = typename Format::Dot;
  using Scales = typename Layout::Scales;
  constexpr int kOctetAhead = AheadBytes / Layout::kBlockOctets;
  Ints exact[Rows][2];
  OUTLAST_UNROLL
  for (int row = 0; row < Rows; row++)
    exact[row][0] = exact[row][1] = splat(Dot::kWeightOffset || Dot::kSumsInFloatBits ? x[row].correction : 0);

  _Pragma("GCC unroll 1") for (int octet = 0; octet < Layout::kBlockOctets; octet++) {
    OUTLAST_UNROLL
    for (int at = 0; at < kOctetAhead; at += kCacheLine) prefetch(ahead, ahead_offset + octet * kOctetAhead + at);
    Format::read(integers + octet * kOctetBytes<Format>, [&](int operand, Ints low, Ints high) OUTLAST_INLINED {
      const int input = octet * kOctet + operand * (kOctet / Dot::kOctetOperands);
      OUTLAST_UNROLL
      for (int row = 0; row < Rows; row++) {
        const Ints inputs = splat(load<int32_t>(x[row].values + input));
        Dot::add(exact[row][0], low, inputs);
        Dot::add(exact[row][1], high, inputs);
      }
    });
  }

  const Floats scales[2] = {Scales::scales(header, 0), Scales::scales(header, 1)};
  const Floats zeros[2] = {Scales::zeros(header, 0), Scales::zeros(header, 1)};
  OUTLAST_UNROLL
  for (int row = 0; row < Rows; row++) {
    OUTLAST_UNROLL
    for (int half = 0; half < 2; half++) {
      Floats product = Dot::kSumsInFloatBits ? Floats(exact[row][half]) : to_floats(Dot::finish(exact[row][half]));
      if constexpr (Scales::kHasZeros) product = fma(zeros[half], splat(x[row].negated_sum), product);
      product =
          Dot::kSumsInFloatBits ? fma(product, splat(x[row].scale), splat(x[row].offset)) : product * x[row].scale;
      sums[2 * row + half] = fma(product, scales[half], sums[2 * row + half]);
    }
  }
}

// One tile of rows: weights are unpacked in registers, and memory is the limit.
template <int Rows, class Layout>
void multiply_few(const Layout& layout, int panel, const ActivationBlock<Layout>* x, Floats* sums) {
  layout.walk(panel, [&](int block, int, const uint8_t* header, const uint8_t* integers) OUTLAST_INLINED {
    multiply_tile<typename Layout::Format, Rows, Layout::kBlockBytes + Layout::Scales::kHeaderBytes>(
        integers, header, x + block * Rows, sums, integers, kPrefetchBytes);
  });
}

// Several tiles: each block is unpacked once, and the first two tiles fetch a later one between them.
template <class Layout>
void multiply_many(const Layout& layout, int panel, int rows, const ActivationBlock<Layout>* x, Floats* sums) {
  using Format = typename Layout::Format;
  using Unpacked = Plain<typename Format::Dot>;
  constexpr size_t kHalfBlock = (Layout::kBlockBytes + Layout::Scales::kHeaderBytes) / 2;
  alignas(kCacheLine) uint8_t unpacked[Layout::kBlockOctets * kOctetBytes<Unpacked>];
  layout.walk(panel, [&](int block, int, const uint8_t* header, const uint8_t* integers) OUTLAST_INLINED {
    if constexpr (!Format::kPlain)
      for (int octet = 0; octet < Layout::kBlockOctets; octet++)
        Format::read(integers + octet * kOctetBytes<Format>, [&](int operand, Ints low, Ints high) {
          uint8_t* to = unpacked + octet * kOctetBytes<Unpacked> + operand * 2 * kVectorBytes;
          store(to, low);
          store(to + kVectorBytes, high);
        });
    for (int row = 0; row < rows; row += kTileRows)
      with_constant<kTileRows>(rows - row, [&](auto tile) OUTLAST_INLINED {
        multiply_tile<Unpacked, tile.value, kHalfBlock>(Format::kPlain ? integers : unpacked, header,
                                                        x + block * rows + row, sums + 2 * row, integers,
                                                        kPrefetchBytes + (row ? kHalfBlock : 0));
      });
  });
}

template <class Layout>
void linear_in(ThreadPool& pool, int rows, const float* x, const Layout& layout, const Columns& out) {
  using Block = ActivationBlock<Layout>;
  const Matrix& matrix = layout.matrix;
  const int blocks = layout.blocks, panels = layout.panels;
  const int band_rows = round_up(ceil_div(rows, ceil_div(rows, kBandRows)), kTileRows);

  // Laid out [band][block][row], the order in which a panel reads it.
  Block* quantized = static_cast<Block*>(pool.shared_scratch(sizeof(Block) * rows * blocks));
  parallel_rows(pool, rows, matrix.inputs, [&](size_t row) {
    const int first = int(row) / band_rows * band_rows, count = min(band_rows, rows - first);
    Block* band = quantized + size_t(first) * blocks;
    for (int block = 0; block < blocks; block++)
      band[block * count + row - first].quantize(x + row * matrix.inputs, matrix, block);
  });

  parallel_for(pool, ceil_div(rows, band_rows) * panels, [&](int task, int) {
    const int first = task / panels * band_rows, count = min(band_rows, rows - first), panel = task % panels;
    const Block* band = quantized + size_t(first) * blocks;
    const int columns[2] = {panel * kPanelOutputs, min(panel * kPanelOutputs + kLanes, matrix.outputs)};

    Floats sums[2 * kBandRows];
    for (int row = 0; row < count; row++)
      for (int half = 0; half < 2; half++)
        sums[2 * row + half] = out.start ? load_first(out.start + (first + row) * out.start_stride + columns[half],
                                                      matrix.outputs - columns[half])
                                         : Floats{};
    if (count <= kTileRows)
      with_constant<kTileRows>(count, [&](auto tile) { multiply_few<tile.value>(layout, panel, band, sums); });
    else
      multiply_many(layout, panel, count, band, sums);
    for (int row = 0; row < count; row++)
      for (int half = 0; half < 2; half++)
        store_first(out.first + (first + row) * out.row_stride + columns[half], sums[2 * row + half],
                    matrix.outputs - columns[half]);
  });
}

void linear(ThreadPool& pool, int rows, const float* x, const Matrix& matrix, const Columns& out) {
  with_layout(matrix, [&](const auto& layout) { linear_in(pool, rows, x, layout, out); });
}

}  // namespace
}  // namespace outlast
