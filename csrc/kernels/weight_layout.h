// The memory layout of a matrix, and the choice of one for each weight format.
//
// A panel of outputs is cut into blocks of inputs, within which dot products are exact.
#pragma once

#include "weight_scales.h"

namespace outlast {
namespace {

template <class IntegerFormat, class ScaleFormat>
struct Layout {
  using Format = IntegerFormat;
  using Scales = ScaleFormat;
  static constexpr int kBlockInputs = Scales::kBlockInputs, kBlockRuns = kBlockInputs / Format::kRunInputs;
  static constexpr size_t kBlockBytes = kBlockRuns * Format::kRunBytes;
  static constexpr int kHeaderShare = Scales::kHeaderBytes / Scales::kHeaderBlocks;
  static constexpr int kBlockStride = kBlockBytes + kHeaderShare;
  // Outliers cost 8-bit activations most of their precision. If weights are quantized at load, both are rotated first.
  static constexpr bool kRotates = Scales::kFromFloats && sizeof(typename Format::Dot::Instruction::Activation) == 1;

  const Matrix& matrix;
  const int blocks = ceil_div(matrix.inputs, kBlockInputs), header_blocks = Scales::blocks_per_header(matrix);
  const int headers = ceil_div(blocks, header_blocks), panels = ceil_div(matrix.outputs, kPanelOutputs);
  const size_t panel_bytes = size_t(headers) * Scales::kHeaderBytes + blocks * kBlockBytes;
  const Table table = load<Table>(matrix.format.table) + uint8_t(kByteOffset);

  // Calls `visit(block, its header, its integers)` along one panel.
  template <class Visit>
  OUTLAST_INLINE void walk(int panel, Visit visit) const {
    uint8_t* at = matrix.data + panel * panel_bytes;
    for (int index = 0, block = 0; index < headers; index++) {
      uint8_t* header = at;
      at += Scales::kHeaderBytes;
      for (const int end = min(block + header_blocks, blocks); block < end; block++, at += kBlockBytes)
        visit(block, header, at);
    }
  }

  // Added to a block's address, this spaces the blocks evenly, so that prefetching covers the headers too.
  static OUTLAST_INLINE size_t drift(int block) { return unsigned(block) % Scales::kHeaderBlocks * kHeaderShare; }

  // The kernels multiply integers that are centered on zero, so a minimum becomes the weight of the middle value.
  static OUTLAST_INLINE ScaleVectors scales(const uint8_t* header, int block, int half) {
    ScaleVectors found = Scales::read(header, block, half);
    if constexpr (Scales::kOffset == Offset::kMinimum)
      found.offset = fma(found.scale, splat(float(Format::Dot::kWeightOffset)), found.offset);
    return found;
  }
};

template <class Scales, class Body>
auto with_eight_bits(const Matrix& matrix, Body body) {
  if constexpr (kHasByteDot || Scales::kFromFloats)  // only rotated activations can spare the precision pairs take
    return body(Layout<EightBit, Scales>{matrix});
  else
    return body(Layout<AsWords<EightBit>, Scales>{matrix});
}

template <class Body>
auto with_float_layout(const Matrix& matrix, Body body) {
  if (matrix.format.bits == 12) return body(Layout<TwelveBit, BlockScales>{matrix});
  return with_eight_bits<BlockScales>(matrix, body);
}

template <class Body>
auto with_integer_layout(const Matrix& matrix, Body body) {
  const WeightFormat& format = matrix.format;
  const auto with = [&]<class Format, class Scales>(Format, Scales) { return body(Layout<Format, Scales>{matrix}); };
  const auto with_four_or_five = [&](auto scales) {
    return format.bits == 4 ? with(FourBit{}, scales) : with(BitPlanes<5>{}, scales);
  };
  const auto with_four_or_eight = [&]<class Scales>(Scales scales) {
    return format.bits == 4 ? with(FourBit{}, scales) : with_eight_bits<Scales>(matrix, body);
  };
  switch (format.scale) {
    case ScaleKind::kExponent:
      return with(FourBitFloats{}, ExponentScales{});
    case ScaleKind::kShort:
      return format.bits == 6 ? with(BitPlanes<6>{}, ShortScales{}) : with_four_or_five(ShortScales{});
    case ScaleKind::kFp8:
      return with(FourBitFloats{}, Fp8Scales{});
    case ScaleKind::kHalf:
      if (format.has_table) {
        if constexpr (kHasByteDot)
          return with(FourBitTable{}, HalfScales<false>{});
        else
          return with(AsWords<FourBitTable>{}, HalfScales<false>{});
      }
      if (format.bits == 8) return with_eight_bits<HalfScales<false>>(matrix, body);
      return format.has_minimums ? with_four_or_five(HalfScales<true>{}) : with_four_or_five(HalfScales<false>{});
    case ScaleKind::kInteger:
      if (format.has_table)
        return format.group == 16 ? with(FourBitTable{}, SuperScales<16>{}) : with(FourBitTable{}, SuperScales<32>{});
      if (format.bits == 2) return with(BitPlanes<2>{}, SuperScalesAndMinimums<16>{});
      if (format.has_minimums) return with_four_or_five(SuperScalesAndMinimums<32>{});
      return format.bits == 3 ? with(BitPlanes<3>{}, SuperScales<16>{}) : with(BitPlanes<6>{}, SuperScales<16>{});
    default:
      if (format.has_table) return with(EightBitFloats{}, GroupScales<64, true>{});
      return format.group % 64 ? with_four_or_eight(GroupScales<32>{}) : with_four_or_eight(GroupScales<64>{});
  }
}

template <class Body>
auto with_layout(const Matrix& matrix, Body body) {
  return matrix.format.group ? with_integer_layout(matrix, body) : with_float_layout(matrix, body);
}

}  // namespace
}  // namespace outlast
