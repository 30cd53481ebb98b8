// How a weight's integers are stored and multiplied. weight_layout.h arranges them, with their scales.
//
// Outputs come in panels of two vectors' worth, and inputs in runs of 8 or 16. A run of one output is a few
// 32-bit units, and unit u of every output lies side by side, so one lane works for one output and no
// dot product needs a sum across lanes.
#pragma once

#include "../kernels.h"
#include "block_values.h"

namespace outlast {
namespace {

constexpr int kPanelOutputs = 2 * kLanes;

// The instructions for integer dot products. An operand is one vector of consecutive inputs for each half panel. A sum
// covers at most 64 inputs, and is exact after `finish`.
struct WordInstruction {
  using Activation = int16_t;
  static constexpr int kOperandInputs = 2;
  static constexpr bool kSumsInFloatBits = false;
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_words(sum, weights, x); }
  static OUTLAST_INLINE Ints finish(Ints sum) { return sum; }
};

struct ByteInstruction {
  using Activation = int8_t;
  static constexpr int kOperandInputs = 4;
  // A sum stays under 2^22. Started from kRounder's bits, it reads as the float kRounder + sum, with no conversion.
  static constexpr bool kSumsInFloatBits = kHasFma;
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_bytes(sum, weights, x); }
  static OUTLAST_INLINE Ints finish(Ints sum) { return sum; }
};

// The kinds of dot product: an instruction, with what it asks of a block of activations. `least_step` is the finest
// rounding that cannot overflow. A sum starts from `correction`, which cancels the weights' offset.
struct WordDot {
  using Instruction = WordInstruction;
  static constexpr int kWeightOffset = 0;
  static OUTLAST_INLINE float least_step(const auto& block) {
    return block.largest() * (1.f / 16383);
  }  // 2047 * 16383 * 64 < 2^31
  static OUTLAST_INLINE int32_t correction(Ints) { return 0; }
};

template <int Offset>  // the instruction wants one side unsigned
struct ByteDot {
  using Instruction = ByteInstruction;
  static constexpr int kWeightOffset = Offset;
  static OUTLAST_INLINE float least_step(const auto& block) {
    return (!kHasByteDot && Offset == kByteOffset ? block.largest_with_pairs() : block.largest()) * (1.f / 127);
  }
  static OUTLAST_INLINE int32_t correction(Ints input_sums) { return -Offset * sum_lanes(input_sums); }
};

#if defined(OUTLAST_NIBBLE_DOT)
// Each word of a lane sums half of the inputs. It may wrap on the way, but must end within an int16.
struct NibbleInstruction : ByteInstruction {
  static constexpr bool kSumsInFloatBits = false;
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_nibbles(sum, weights, x); }
  static OUTLAST_INLINE Ints finish(Ints sum) { return (sum >> 16) + (Ints(Unsigneds(sum) << 16) >> 16); }
};

template <int Offset>
struct NibbleDot {
  using Instruction = NibbleInstruction;
  static constexpr int kWeightOffset = Offset;

  // Where the largest products could pass an int16, each word's inputs are limited in their sum of magnitudes too.
  template <int Inputs>
  static OUTLAST_INLINE float least_step(const BlockValues<Inputs>& block) {
    const float step = ByteDot<Offset>::least_step(block);
    if constexpr (Offset * 127 * Inputs / 2 <= 32767) return step;
    Floats sizes{};
    for (Floats values : block.values) sizes += Floats(magnitude_bits(values));
    const float most = max(sum_lanes(is_high() ? Floats{} : sizes), sum_lanes(is_high() ? sizes : Floats{}));
    return max(step, most * (1.f / (32767 / Offset - Inputs / 4 - 1)));  // rounding adds up to a half to each
  }

  static OUTLAST_INLINE int32_t correction(Ints input_sums) {
    const uint32_t low = ByteDot<Offset>::correction(input_sums & ~is_high()),
                   high = ByteDot<Offset>::correction(input_sums & is_high());
    return int32_t((low & 0xFFFF) | high << 16);
  }

 private:
  static OUTLAST_INLINE Ints is_high() { return (lane_numbers() & 2) != 0; }
};
#else
template <int Offset>
using NibbleDot = ByteDot<Offset>;
#endif

OUTLAST_INLINE Words load_unit(const uint8_t* run, int unit, int half) {
  return load<Words>(run + (2 * unit + half) * kVectorBytes);
}

inline void store_unit(uint8_t* run, int unit, int output, uint32_t bits) {
  store(run + 2 * unit * kVectorBytes + 4 * output, bits);
}

OUTLAST_INLINE Words shift_up(Words words, int bits) { return Words(UnsignedWords(words) << bits); }

// Every format has `write`, which stores one output's run of values, and `read`, which hands a run's operands to
// `use(index, low half, high half)`. Values of up to 8 bits come as checkpoints have them: unsigned, around the middle.
template <class DotKind, int Bits, int RunInputs = 8>
struct FormatBase {
  using Dot = DotKind;
  using Value = uint8_t;
  static constexpr int kRunInputs = RunInputs, kRunBytes = RunInputs * Bits * kPanelOutputs / 8;
  static constexpr bool kPlain = false;  // whether its units are the operands themselves
};

struct EightBit : FormatBase<ByteDot<kByteOffset>, 8> {
  static constexpr int kLimit = 127;
  static constexpr bool kPlain = true;

  static void write(const uint8_t* values, uint8_t* run, int output) {
    for (int unit = 0; unit < 2; unit++)
      store_unit(run, unit, output, load<uint32_t>(values + 4 * unit) ^ (kByteOffset ? 0 : 0x80808080));
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table, Use use) {
    OUTLAST_UNROLL
    for (int unit = 0; unit < 2; unit++) use(unit, Ints(load_unit(run, unit, 0)), Ints(load_unit(run, unit, 1)));
  }
};

// Eight inputs in three units. Six fill the top 12 bits of the words; the last two are spread over the
// spare low nibbles, most significant first.
struct TwelveBit : FormatBase<WordDot, 12> {
  using Value = int32_t;
  static constexpr int kLimit = 2047;

  static void write(const int32_t* values, uint8_t* run, int output) {
    for (int unit = 0; unit < 3; unit++) {
      uint32_t bits = 0;
      for (int word = 0; word < 2; word++) {
        const uint32_t nibble = values[6 + word] >> (8 - 4 * unit) & 0xF;
        bits |= (uint32_t(values[2 * unit + word] & 0xFFF) << 4 | nibble) << 16 * word;
      }
      store_unit(run, unit, output, bits);
    }
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table, Use use) {
    Words spread[2];
    OUTLAST_UNROLL
    for (int unit = 0; unit < 3; unit++) {
      const Words words[2] = {load_unit(run, unit, 0), load_unit(run, unit, 1)};
      OUTLAST_UNROLL
      for (int half = 0; half < 2; half++)
        spread[half] =
            unit == 0 ? shift_up(words[half], 12) >> 4 : spread[half] | shift_up(words[half] & 0xF, 8 - 4 * unit);
      use(unit, Ints(words[0] >> 4), Ints(words[1] >> 4));
    }
    use(3, Ints(spread[0]), Ints(spread[1]));
  }
};

// Four inputs in the low nibbles of a unit's bytes, and the next four in the high ones.
struct FourBit : FormatBase<NibbleDot<8>, 4> {
  static void write(const uint8_t* values, uint8_t* run, int output) {
    store_unit(run, 0, output, load<uint32_t>(values) | load<uint32_t>(values + 4) << 4);
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table, Use use) {
    const Ints low = Ints(load_unit(run, 0, 0)), high = Ints(load_unit(run, 0, 1));
    use(0, low & 0x0F0F0F0F, high & 0x0F0F0F0F);
    use(1, low >> 4 & 0x0F0F0F0F, high >> 4 & 0x0F0F0F0F);
  }
};

// Four bits that index the matrix's own table of bytes, as ggml's IQ types do.
struct FourBitTable : FourBit {
  using Dot = ByteDot<kByteOffset>;

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table table, Use use) {
    FourBit::read(run, table, [&](int operand, Ints low, Ints high) OUTLAST_INLINED {
      use(operand, look_up(table, low), look_up(table, high));
    });
  }
};

// E2M1 floats: a sign, and one of eight magnitudes. Doubled they are small integers.
struct FourBitFloats : FourBitTable {
  using Dot = NibbleDot<12>;

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table, Use use) {
    FourBitTable::read(run, Table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}, use);
  }
};

// 2, 3, 5 or 6 bits, as a plane of low bits and a plane of high bits. A run has eight vectors of operands, four for
// each half of the panel. A plane of w bits packs them into w vectors.
template <int Bits>
struct BitPlanes : FormatBase<NibbleDot<1 << (Bits - 1)>, Bits, 16> {
  static constexpr int kLow = Bits > 4 ? 4 : 2, kHigh = Bits - kLow;

  // The memory must begin as zeros, since the two halves can share a vector.
  static void write(const uint8_t* values, uint8_t* run, int output) {
    const auto put = [&](uint8_t* plane, int width, int index, uint32_t bits) {
      uint8_t* unit = plane + index * width / 8 * kVectorBytes + output % kLanes * 4;
      store(unit, load<uint32_t>(unit) | (bits & mask(width)) << index * width % 8);
    };
    for (int operand = 0; operand < 4; operand++) {
      const uint32_t bits = load<uint32_t>(values + 4 * operand);
      put(run, kLow, output / kLanes * 4 + operand, bits);
      if (kHigh) put(run + kLow * kVectorBytes, kHigh, output / kLanes * 4 + operand, bits >> kLow);
    }
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table, Use use) {
    const auto get = [&](const uint8_t* plane, int width, int index, int to) OUTLAST_INLINED {
      const Unsigneds bits = load<Unsigneds>(plane + index * width / 8 * kVectorBytes);
      const int from = index * width % 8;
      return Ints((from > to ? bits >> (from - to) : bits << (to - from)) & mask(width) << to);
    };
    const auto joined = [&](int index) OUTLAST_INLINED {
      return get(run, kLow, index, 0) | (kHigh ? get(run + kLow * kVectorBytes, kHigh, index, kLow) : Ints{});
    };
    OUTLAST_UNROLL
    for (int operand = 0; operand < 4; operand++) use(operand, joined(operand), joined(4 + operand));
  }

 private:
  static constexpr uint32_t mask(int width) { return ((1u << width) - 1) * 0x01010101; }
};

// Puts the first two of every four inputs in the low bytes of a unit's words, and the other two in the high bytes.
template <class Bytes>
struct InWordOrder : Bytes {
  using Dot = WordDot;
  static constexpr bool kPlain = false;

  static void write(const uint8_t* v, uint8_t* run, int output) {
    const uint8_t ordered[] = {v[0], v[2], v[1], v[3], v[4], v[6], v[5], v[7]};
    Bytes::write(ordered, run, output);
  }
};

// Widens a format's bytes to words, for processors on which a dot product of whole bytes would saturate.
template <class Bytes>
struct AsWords : InWordOrder<Bytes> {
  // The words are signed, so the offset comes off whole bytes as they are written, and off a table as it is read.
  static void write(const uint8_t* values, uint8_t* run, int output) {
    const uint64_t flipped = load<uint64_t>(values) ^ (Bytes::kPlain ? kByteOffset * 0x0101010101010101u : 0);
    InWordOrder<Bytes>::write(reinterpret_cast<const uint8_t*>(&flipped), run, output);
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table table, Use use) {
    Bytes::read(run, table - uint8_t(kByteOffset), [&](int operand, Ints low, Ints high) OUTLAST_INLINED {
      const Words first = Words(low), second = Words(high);
      use(2 * operand, Ints(shift_up(first, 8) >> 8), Ints(shift_up(second, 8) >> 8));
      use(2 * operand + 1, Ints(first >> 8), Ints(second >> 8));
    });
  }
};

// FP8, recoded for each block as a signed 5-bit significand and a 3-bit shift. A weight within 2^7 of its block's
// largest stays exact, and a smaller one is rounded to about 12 bits of that largest.
struct EightBitFloats : InWordOrder<EightBit> {
  // Recodes a block of 64 in place, and returns the factor for its scale.
  static float from_e4m3(uint8_t* codes) {
    uint8_t largest = 0;
    for (int i = 0; i < 64; i++) largest = max<uint8_t>(largest, codes[i] & 0x7F);
    const int dropped = max(largest / 8 - 8, 0);
    for (int i = 0; i < 64; i++) {
      const int code = codes[i] & 0x7F, shift = max(code / 8, 1) - 1 - dropped, lost = max(-shift, 0);
      const int significand = ((code < 8 ? code : 8 + code % 8) + (1 << lost >> 1)) >> lost;
      codes[i] = uint8_t((codes[i] & 0x80 ? -significand : significand) * 8 + max(shift, 0) + 128 - kByteOffset);
    }
    return float(1 << dropped);
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* run, Table table, Use use) {
    EightBit::read(run, table, [&](int operand, Ints low, Ints high) OUTLAST_INLINED {
      Ints first[2], second[2];
      OUTLAST_UNROLL
      for (int half = 0; half < 2; half++) {
        const Words codes = Words(half ? high : low);
        const UnsignedWords powers = UnsignedWords(look_up(Table{1, 2, 4, 8, 16, 32, 64, 128}, Ints(codes & 0x0707)));
        first[half] = Ints((shift_up(codes, 8) >> 11) * Words(powers & 0xFF));
        second[half] = Ints((codes >> 11) * Words(powers >> 8));
      }
      use(2 * operand, first[0], first[1]), use(2 * operand + 1, second[0], second[1]);
    });
  }
};

}  // namespace
}  // namespace outlast
