// How the scales of a panel's weights are stored. A header of them comes before the blocks that it covers.
//
// Every kind has `write`, for one output of one block, and `read`, for one half of the panel.
#pragma once

#include "weight_formats.h"

namespace outlast {
namespace {

// What is added to a weight's integer: nothing, minus a zero point before scaling, or a minimum after it.
enum class Offset { kNone, kZeroPoint, kMinimum };

struct Scaling {
  float scale, offset, scale_factor, minimum_factor;
};

struct ScaleVectors {
  Floats scale, offset;
};

template <int BlockInputs, int HeaderBytes, Offset Kind = Offset::kNone, int HeaderBlocks = 1>
struct ScalesBase {
  static constexpr int kBlockInputs = BlockInputs, kHeaderBytes = HeaderBytes, kHeaderBlocks = HeaderBlocks;
  static constexpr Offset kOffset = Kind;
  static constexpr bool kFromFloats = false;

  static int blocks_per_header(const Matrix&) { return HeaderBlocks; }
};

// For floats that are quantized at load: one bfloat16 scale per block. The panel's two halves share each lane.
struct BlockScales : ScalesBase<64, kVectorBytes> {
  static constexpr bool kFromFloats = true;

  static void write(uint8_t* header, int, int output, Scaling given) {
    store(header + output % kLanes * 4 + output / kLanes * 2, uint16_t(load<uint32_t>(&given.scale) >> 16));
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int, int half) {
    return {Floats(half ? load<Unsigneds>(header) & 0xFFFF0000 : load<Unsigneds>(header) << 16), Floats{}};
  }
};

// 24 bits of a float32 scale, which hold either 16-bit type, and a zero point. FP8 has its own for every block.
template <int BlockInputs, bool PerBlock = false>
struct GroupScales : ScalesBase<BlockInputs, 2 * kVectorBytes, PerBlock ? Offset::kNone : Offset::kZeroPoint> {
  static int blocks_per_header(const Matrix& matrix) { return PerBlock ? 1 : matrix.format.group / BlockInputs; }

  static void write(uint8_t* header, int, int output, Scaling given) {
    const uint32_t bits = load<uint32_t>(&given.scale) + (given.scale == given.scale ? 0x80 : 0);
    store(header + 4 * output, (bits & 0xFFFFFF00) | uint8_t(int(given.offset)));
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int, int half) {
    const Unsigneds both = load<Unsigneds>(header + half * kVectorBytes);
    return {Floats(both & 0xFFFFFF00), to_floats(Ints(both << 24) >> 24)};
  }
};

// For MXFP4: one float32 exponent per 32 inputs.
struct ExponentScales : ScalesBase<32, kPanelOutputs> {
  static void write(uint8_t* header, int, int output, Scaling given) {
    header[output] = load<uint32_t>(&given.scale) >> 23;
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int, int half) {
    return {Floats(load_widened<uint8_t>(header + half * kLanes) << 23), Floats{}};
  }
};

// Stores a float16 for one output, and loads those of half a panel.
inline void write_half(uint8_t* halves, int output, float value) { store(halves + 2 * output, exact_half(value)); }
OUTLAST_INLINE Floats read_halves(const uint8_t* halves, int half) {
  return to_floats(load<Halves>(halves + half * 2 * kLanes));
}

// For ggml's blocks of 32: a float16 scale, and perhaps a float16 minimum.
template <bool HasMinimums>
struct HalfScales : ScalesBase<32, (1 + HasMinimums) * kVectorBytes, HasMinimums ? Offset::kMinimum : Offset::kNone> {
  static void write(uint8_t* header, int, int output, Scaling given) {
    write_half(header, output, given.scale);
    if (HasMinimums) write_half(header + kVectorBytes, output, given.offset);
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int, int half) {
    return {read_halves(header, half), HasMinimums ? read_halves(header + kVectorBytes, half) : Floats{}};
  }
};

// For int4: a float16 whose last four bits are clear, and in those and its sign, a zero point near the middle.
struct ShortScales : ScalesBase<kRoundedGroup, kVectorBytes, Offset::kZeroPoint> {
  static void write(uint8_t* header, int, int output, Scaling given) {
    const int zero = int(given.offset);
    store(header + 2 * output, uint16_t((exact_half(given.scale) & 0x7FF0) | (zero & 0x800F)));
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int, int half) {
    const Halves both = load<Halves>(header + half * 2 * kLanes);
    const Ints widened = widen(both);
    return {to_floats(both & 0x7FF0), to_floats((widened >> 11 & ~15) | (widened & 15))};
  }
};

// Two levels: two vectors of factors for the super-block, and then `Bytes` rows of a byte per output for each block.
template <int Inputs, int Bytes, Offset Kind = Offset::kNone, int Blocks = kSuperBlock / Inputs>
struct SuperScalesBase : ScalesBase<Inputs, 2 * kVectorBytes + Blocks * Bytes * kPanelOutputs, Kind, Blocks> {
  static OUTLAST_INLINE int byte_at(int block, int output) {
    return 2 * kVectorBytes + unsigned(block) % Blocks * Bytes * kPanelOutputs + output;
  }
};

// A float32 factor times an int8.
template <int Inputs>
struct SuperScales : SuperScalesBase<Inputs, 1> {
  using SuperScalesBase<Inputs, 1>::byte_at;

  static void write(uint8_t* header, int block, int output, Scaling given) {
    store(header + 4 * output, given.scale_factor);
    header[byte_at(block, output)] = uint8_t(int(given.scale));
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int block, int half) {
    const Ints scales = load_widened<int8_t>(header + byte_at(block, half * kLanes));
    return {to_floats(scales) * load(header + half * kVectorBytes), Floats{}};
  }
};

// Two float16 factors, times a scale and a minimum. Blocks of 16 have a nibble for each, and those of 32 a byte.
template <int Inputs>
struct SuperScalesAndMinimums : SuperScalesBase<Inputs, Inputs / 16, Offset::kMinimum> {
  using SuperScalesBase<Inputs, Inputs / 16, Offset::kMinimum>::byte_at;
  static constexpr bool kNibbles = Inputs == 16;

  static void write(uint8_t* header, int block, int output, Scaling given) {
    write_half(header, output, given.scale_factor), write_half(header + kVectorBytes, output, given.minimum_factor);
    header[byte_at(block, output)] = uint8_t(int(given.scale) | (kNibbles ? int(given.offset) << 4 : 0));
    if (!kNibbles) header[byte_at(block, output) + kPanelOutputs] = uint8_t(int(given.offset));
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int block, int half) {
    const uint8_t* bytes = header + byte_at(block, half * kLanes);
    const Ints first = load_widened<uint8_t>(bytes);
    const Ints minimums = kNibbles ? first >> 4 : load_widened<uint8_t>(bytes + kPanelOutputs);
    return {to_floats(kNibbles ? first & 15 : first) * read_halves(header, half),
            to_floats(minimums) * read_halves(header + kVectorBytes, half)};
  }
};

// For NVFP4: a float32 factor times a positive E4M3 float.
struct Fp8Scales : SuperScalesBase<16, 1> {
  static constexpr int kBias = (127 - 7) << 3;  // between the top bits of a float32 and the code
  static constexpr float kSubnormalStep = 0x1p-9f;

  static void write(uint8_t* header, int block, int output, Scaling given) {
    store(header + 4 * output, given.scale_factor);
    header[byte_at(block, output)] = given.scale < 8 * kSubnormalStep ? int(given.scale / kSubnormalStep)
                                                                      : (load<int32_t>(&given.scale) >> 20) - kBias;
  }
  static OUTLAST_INLINE ScaleVectors read(const uint8_t* header, int block, int half) {
    const Ints codes = load_widened<uint8_t>(header + byte_at(block, half * kLanes));
    const Floats scales = codes < 8 ? to_floats(codes) * kSubnormalStep : Floats((codes + kBias) << 20);
    return {scales * load(header + half * kVectorBytes), Floats{}};
  }
};

}  // namespace
}  // namespace outlast
