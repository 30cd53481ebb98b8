// How a weight's integers are stored and multiplied. weight_layout.h arranges them, with their scales.
//
// Outputs come in panels of two vectors' worth, and inputs in octets. An octet of one output is a few
// 32-bit units, and unit u of every output lies side by side, so one lane works for one output and no
// dot product needs a sum across lanes. A unit row is two vectors.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace outlast {
namespace {

constexpr int kPanelOutputs = 2 * kLanes, kOctet = 8;

// The kinds of integer dot product. An operand is one vector of consecutive inputs for each half panel. A
// sum starts from `correction`, which cancels the weights' offset, covers at most 64 inputs, and is
// exact after `finish`.
struct WordDot {
  using Activation = int16_t;
  static constexpr int kLimit = 16383;  // 2047 * 16383 * 64 < 2^31
  static constexpr int kWeightOffset = 0, kOctetOperands = 4;
  static constexpr bool kSumsInFloatBits = false, kLimitsPairs = false;
  static OUTLAST_INLINE int32_t correction(Ints) { return 0; }
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_words(sum, weights, x); }
  static OUTLAST_INLINE Ints finish(Ints sum) { return sum; }
};

template <int Offset>  // the instruction wants one side unsigned
struct ByteDot {
  using Activation = int8_t;
  static constexpr int kLimit = 127;
  static constexpr int kWeightOffset = Offset, kOctetOperands = 2;
  // A sum stays under 2^22. Started from kRounder's bits, it reads as the float kRounder + sum, with no conversion.
  static constexpr bool kSumsInFloatBits = kHasFma;
  static constexpr bool kLimitsPairs =
      !kHasByteDot && Offset == kByteOffset;  // the sums of neighbours keep to kLimit too
  static OUTLAST_INLINE int32_t correction(Ints input_sums) { return -Offset * sum_lanes(input_sums); }
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_bytes(sum, weights, x); }
  static OUTLAST_INLINE Ints finish(Ints sum) { return sum; }
};

#if defined(OUTLAST_NIBBLE_DOT)
// Each word of a lane sums half of the inputs. It may wrap on the way, but ends within 8 * 127 * 32. Weights
// of up to 12 come in blocks of half the length.
template <int Offset>
struct NibbleDot : ByteDot<Offset> {
  static constexpr bool kSumsInFloatBits = false;
  static OUTLAST_INLINE int32_t correction(Ints input_sums) {
    const Ints is_high = (lane_numbers() & 2) != 0;
    const uint32_t low = ByteDot<Offset>::correction(input_sums & ~is_high),
                   high = ByteDot<Offset>::correction(input_sums & is_high);
    return int32_t((low & 0xFFFF) | high << 16);
  }
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_nibbles(sum, weights, x); }
  static OUTLAST_INLINE Ints finish(Ints sum) { return (sum >> 16) + (Ints(Unsigneds(sum) << 16) >> 16); }
};
#else
template <int Offset>
using NibbleDot = ByteDot<Offset>;
#endif

OUTLAST_INLINE Words load_unit(const uint8_t* octet, int unit, int half) {
  return load<Words>(octet + (2 * unit + half) * kVectorBytes);
}

OUTLAST_INLINE Words shift_up(Words words, int bits) { return Words(UnsignedWords(words) << bits); }

// Every format has: `encode` and `decode`, between one output's eight integers and its units; and
// `read`, which hands an octet's operands to `use(index, low half, high half)`.

// Operands as they are multiplied. Also the form into which the others are unpacked for many rows.
template <class DotKind>
struct Plain {
  using Dot = DotKind;
  static constexpr int kOctetUnits = Dot::kOctetOperands;

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* octet, Use use) {
    OUTLAST_UNROLL
    for (int unit = 0; unit < kOctetUnits; unit++)
      use(unit, Ints(load_unit(octet, unit, 0)), Ints(load_unit(octet, unit, 1)));
  }
};

struct EightBitBytes : Plain<ByteDot<kByteOffset>> {
  static constexpr int kLimit = 127;
  static constexpr bool kPlain = true;

  static void encode(const int32_t* values, uint32_t* units) {
    for (int i = 0; i < kOctet; i++) units[i / 4] |= uint32_t(uint8_t(values[i] + Dot::kWeightOffset)) << 8 * (i % 4);
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int i = 0; i < kOctet; i++) values[i] = int8_t((units[i / 4] >> 8 * (i % 4)) - Dot::kWeightOffset);
  }
};

// Four inputs a unit: the first two in the low bytes of its words, the other two in the high bytes.
struct EightBitWords {
  using Dot = WordDot;
  static constexpr int kLimit = 127, kOctetUnits = 2;
  static constexpr bool kPlain = false;
  static constexpr int kShifts[] = {0, 16, 8, 24};

  static void encode(const int32_t* values, uint32_t* units) {
    for (int i = 0; i < kOctet; i++) units[i / 4] |= uint32_t(values[i] & 0xFF) << kShifts[i % 4];
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int i = 0; i < kOctet; i++) values[i] = int8_t(units[i / 4] >> kShifts[i % 4]);
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* octet, Use use) {
    OUTLAST_UNROLL
    for (int unit = 0; unit < kOctetUnits; unit++) {
      const Words low = load_unit(octet, unit, 0), high = load_unit(octet, unit, 1);
      use(2 * unit, Ints(shift_up(low, 8) >> 8), Ints(shift_up(high, 8) >> 8));
      use(2 * unit + 1, Ints(low >> 8), Ints(high >> 8));
    }
  }
};

// Eight inputs in three units. Six fill the top 12 bits of the words; the last two are spread over the
// spare low nibbles, most significant first.
struct TwelveBit {
  using Dot = WordDot;
  static constexpr int kLimit = 2047, kOctetUnits = 3;
  static constexpr bool kPlain = false;

  static void encode(const int32_t* values, uint32_t* units) {
    for (int unit = 0; unit < kOctetUnits; unit++)
      for (int word = 0; word < 2; word++) {
        const uint32_t nibble = values[6 + word] >> (8 - 4 * unit) & 0xF;
        units[unit] |= (uint32_t(values[2 * unit + word] & 0xFFF) << 4 | nibble) << 16 * word;
      }
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int word = 0; word < 2; word++) {
      int spread = 0;
      for (int unit = 0; unit < kOctetUnits; unit++) {
        const int16_t bits = int16_t(units[unit] >> 16 * word);
        values[2 * unit + word] = bits >> 4;
        spread = spread << 4 | (bits & 0xF);
      }
      values[6 + word] = int16_t(spread << 4) >> 4;
    }
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* octet, Use use) {
    Words spread[2];
    OUTLAST_UNROLL
    for (int unit = 0; unit < kOctetUnits; unit++) {
      const Words words[2] = {load_unit(octet, unit, 0), load_unit(octet, unit, 1)};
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
struct FourBit {
  using Dot = NibbleDot<8>;
  static constexpr int kOctetUnits = 1;
  static constexpr bool kPlain = false;
  static constexpr int kShifts[] = {0, 8, 16, 24, 4, 12, 20, 28};

  static void encode(const int32_t* values, uint32_t* units) {
    for (int i = 0; i < kOctet; i++) units[0] |= uint32_t(values[i] + Dot::kWeightOffset) << kShifts[i];
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int i = 0; i < kOctet; i++) values[i] = int(units[0] >> kShifts[i] & 0xF) - Dot::kWeightOffset;
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* octet, Use use) {
    const Ints low = Ints(load_unit(octet, 0, 0)), high = Ints(load_unit(octet, 0, 1));
    use(0, low & 0x0F0F0F0F, high & 0x0F0F0F0F);
    use(1, low >> 4 & 0x0F0F0F0F, high >> 4 & 0x0F0F0F0F);
  }
};

// MXFP4's values: a sign, and one of eight magnitudes. Doubled they are integers, so a table makes them bytes.
struct FourBitFloats : FourBit {
  using Dot = NibbleDot<12>;
  alignas(16) static constexpr uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static void decode(const uint32_t* units, int32_t* values) {
    for (int i = 0; i < kOctet; i++) values[i] = kTable[units[0] >> kShifts[i] & 0xF] - Dot::kWeightOffset;
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* octet, Use use) {
    FourBit::read(octet, [&](int operand, Ints low, Ints high)
                             OUTLAST_INLINED { use(operand, look_up(kTable, low), look_up(kTable, high)); });
  }
};

template <class Format>
constexpr int kOctetBytes = 2 * Format::kOctetUnits * kVectorBytes;

}  // namespace
}  // namespace outlast
