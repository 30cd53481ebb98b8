// The memory layout of a matrix's integers and scales.
//
// A panel of outputs is cut into blocks of inputs, within which dot products are exact. A header of scales
// comes before the blocks that it covers.
#pragma once

#include "block_values.h"
#include "weight_formats.h"

namespace outlast {
namespace {

// For floats that are quantized at load: one bfloat16 scale per block. The panel's two halves share each lane.
struct BlockScales {
  static constexpr int kBlockInputs = 64, kHeaderBytes = kVectorBytes;
  static constexpr bool kHasZeros = false, kFromFloats = true;

  static int blocks_per_header(const Matrix&) { return 1; }
  static int offset_of(int output) { return output % kLanes * 4 + output / kLanes * 2; }

  static void write(uint8_t* header, int output, float scale, int) {
    store(header + offset_of(output), uint16_t(load<uint32_t>(&scale) >> 16));
  }
  static OUTLAST_INLINE Floats scales(const uint8_t* header, int half) {
    return Floats(half ? load<Unsigneds>(header) & 0xFFFF0000 : load<Unsigneds>(header) << 16);
  }
  static OUTLAST_INLINE Floats zeros(const uint8_t*, int) { return Floats{}; }
};

// For a checkpoint's integers: 24 bits of a float32 scale, which hold either 16-bit type, and a zero point.
template <int BlockInputs>
struct GroupScales {
  static constexpr int kBlockInputs = BlockInputs, kHeaderBytes = 2 * kVectorBytes;
  static constexpr bool kHasZeros = true, kFromFloats = false;

  static int blocks_per_header(const Matrix& matrix) { return matrix.group / kBlockInputs; }

  static void write(uint8_t* header, int output, float scale, int zero) {
    const uint32_t bits = load<uint32_t>(&scale) + (scale == scale ? 0x80 : 0);
    store(header + 4 * output, (bits & 0xFFFFFF00) | uint8_t(zero));
  }
  static OUTLAST_INLINE Floats scales(const uint8_t* header, int half) {
    return Floats(load<Unsigneds>(header + half * kVectorBytes) & 0xFFFFFF00);
  }
  static OUTLAST_INLINE Floats zeros(const uint8_t* header, int half) {
    return to_floats(Ints(load<Unsigneds>(header + half * kVectorBytes) << 24) >> 24);
  }
};

// For MXFP4: one float32 exponent per 32 inputs.
struct ExponentScales {
  static constexpr int kBlockInputs = 32, kHeaderBytes = kPanelOutputs;
  static constexpr bool kHasZeros = false, kFromFloats = false;

  static int blocks_per_header(const Matrix&) { return 1; }
  static void write(uint8_t* header, int output, float scale, int) { header[output] = load<uint32_t>(&scale) >> 23; }
  static OUTLAST_INLINE Floats scales(const uint8_t* header, int half) {
    return Floats(load_widened(header + half * kLanes) << 23);
  }
  static OUTLAST_INLINE Floats zeros(const uint8_t*, int) { return Floats{}; }
};

template <class IntegerFormat, class ScaleFormat>
struct Layout {
  using Format = IntegerFormat;
  using Scales = ScaleFormat;
  static constexpr int kBlockInputs = Scales::kBlockInputs, kBlockOctets = kBlockInputs / kOctet;
  static constexpr size_t kBlockBytes = kBlockOctets * kOctetBytes<Format>;
  // Outliers cost 8-bit activations most of their precision. If weights are quantized at load, both are rotated first.
  static constexpr bool kRotates = Scales::kFromFloats && sizeof(typename Format::Dot::Activation) == 1;

  const Matrix& matrix;
  const int blocks = ceil_div(matrix.inputs, kBlockInputs), header_blocks = Scales::blocks_per_header(matrix);
  const int headers = ceil_div(blocks, header_blocks), panels = ceil_div(matrix.outputs, kPanelOutputs);
  const size_t panel_bytes = size_t(headers) * Scales::kHeaderBytes + blocks * kBlockBytes;

  // Calls `visit(block, its header's index, its header, its integers)` along one panel.
  template <class Visit>
  OUTLAST_INLINE void walk(int panel, Visit visit) const {
    uint8_t* at = matrix.data + panel * panel_bytes;
    for (int index = 0, block = 0; index < headers; index++) {
      uint8_t* header = at;
      at += Scales::kHeaderBytes;
      for (const int end = min(block + header_blocks, blocks); block < end; block++, at += kBlockBytes)
        visit(block, index, header, at);
    }
  }

  // Converts between one output's integers and their places in a block.
  static OUTLAST_INLINE void encode(const int32_t* values, uint8_t* block, int output) {
    for (int octet = 0; octet < kBlockOctets; octet++) {
      uint32_t units[Format::kOctetUnits] = {};
      Format::encode(values + octet * kOctet, units);
      for (int i = 0; i < Format::kOctetUnits; i++) store(block + unit_offset(output, octet, i), units[i]);
    }
  }

  static void decode(const uint8_t* block, int output, int32_t* values) {
    for (int octet = 0; octet < kBlockOctets; octet++) {
      uint32_t units[Format::kOctetUnits];
      for (int i = 0; i < Format::kOctetUnits; i++) units[i] = load<uint32_t>(block + unit_offset(output, octet, i));
      Format::decode(units, values + octet * kOctet);
    }
  }

  static int unit_offset(int output, int octet, int unit) {
    return octet * kOctetBytes<Format> + unit * 2 * kVectorBytes + output * 4;
  }
};

template <class Scales, class Body>
auto with_eight_bits(const Matrix& matrix, Body body) {
  if constexpr (kHasByteDot || Scales::kFromFloats)  // only rotated activations can spare the precision pairs take
    return body(Layout<EightBitBytes, Scales>{matrix});
  else
    return body(Layout<EightBitWords, Scales>{matrix});
}

template <class Body>
auto with_float_layout(const Matrix& matrix, Body body) {
  return matrix.bits == 12 ? body(Layout<TwelveBit, BlockScales>{matrix}) : with_eight_bits<BlockScales>(matrix, body);
}

template <class Body>
auto with_integer_layout(const Matrix& matrix, Body body) {
  const auto with_scales = [&]<class Scales>(Scales) {
    return matrix.bits == 4 ? body(Layout<FourBit, Scales>{matrix}) : with_eight_bits<Scales>(matrix, body);
  };
  if (matrix.is_mxfp4) return body(Layout<FourBitFloats, ExponentScales>{matrix});
  return matrix.group % 64 ? with_scales(GroupScales<32>{}) : with_scales(GroupScales<64>{});
}

template <class Body>
auto with_layout(const Matrix& matrix, Body body) {
  return matrix.group ? with_integer_layout(matrix, body) : with_float_layout(matrix, body);
}

}  // namespace
}  // namespace outlast
