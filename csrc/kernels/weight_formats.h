// How weights are stored: block-scaled integers, laid out for the products in linear.h.
//
// A matrix is cut into panels of two vectors' worth of outputs, and a panel into blocks of 64 inputs.
// A block is one vector of scales (bfloat16, the panel's two halves sharing each lane), then its
// integers as 32-bit units: unit u of every output lies side by side, so one lane works for one output
// and no product needs a sum across lanes. A unit row is two vectors.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace outlast {
namespace {

constexpr int kBlockInputs = 64, kPanelOutputs = 2 * kLanes;
// A format is read in groups of eight inputs.
constexpr int kGroupInputs = 8, kBlockGroups = kBlockInputs / kGroupInputs;

// The two kinds of integer product. An operand is one vector of consecutive inputs for each half panel.
struct WordDot {
  using Activation = int16_t;
  static constexpr int kLimit = 16383;  // 2047 * 16383 * 64 < 2^31
  static constexpr int kWeightOffset = 0, kGroupOperands = 4;
  static OUTLAST_INLINE void add(Ints& sum, Ints weights, Ints x) { dot_words(sum, weights, x); }
};

struct ByteDot {
  using Activation = int8_t;
  static constexpr int kLimit = 127;
  static constexpr int kWeightOffset = 128, kGroupOperands = 2;  // the instruction wants one side unsigned
  template <class V>
  static OUTLAST_INLINE void add(V& sum, V weights, V x) {
    dot_bytes(sum, weights, x);
  }
};

OUTLAST_INLINE Words load_unit(const uint8_t* group, int unit, int half) {
  return load<Words>(group + (2 * unit + half) * kVectorBytes);
}

OUTLAST_INLINE Words shift_up(Words words, int bits) { return Words(UnsignedWords(words) << bits); }

// Every format has: `encode` and `decode`, between one output's eight integers and its units; and
// `read`, which hands a group's operands to `use(index, low half, high half)`.

// Operands as they are multiplied. Also the form into which the others are unpacked for many rows.
template <class DotKind>
struct Plain {
  using Dot = DotKind;
  static constexpr int kGroupUnits = Dot::kGroupOperands;

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* group, Use use) {
    OUTLAST_UNROLL
    for (int unit = 0; unit < kGroupUnits; unit++)
      use(unit, Ints(load_unit(group, unit, 0)), Ints(load_unit(group, unit, 1)));
  }
};

struct EightBitBytes : Plain<ByteDot> {
  static constexpr int kLimit = 127;
  static constexpr bool kPlain = true;

  static void encode(const int32_t* values, uint32_t* units) {
    for (int i = 0; i < kGroupInputs; i++) units[i / 4] |= uint32_t(values[i] + Dot::kWeightOffset) << 8 * (i % 4);
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int i = 0; i < kGroupInputs; i++) values[i] = int(units[i / 4] >> 8 * (i % 4) & 0xFF) - Dot::kWeightOffset;
  }
};

// Four inputs a unit: the first two in the low bytes of its words, the other two in the high bytes.
struct EightBitWords {
  using Dot = WordDot;
  static constexpr int kLimit = 127, kGroupUnits = 2;
  static constexpr bool kPlain = false;
  static constexpr int kShifts[] = {0, 16, 8, 24};

  static void encode(const int32_t* values, uint32_t* units) {
    for (int i = 0; i < kGroupInputs; i++) units[i / 4] |= uint32_t(values[i] & 0xFF) << kShifts[i % 4];
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int i = 0; i < kGroupInputs; i++) values[i] = int8_t(units[i / 4] >> kShifts[i % 4]);
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* group, Use use) {
    OUTLAST_UNROLL
    for (int unit = 0; unit < kGroupUnits; unit++) {
      const Words low = load_unit(group, unit, 0), high = load_unit(group, unit, 1);
      use(2 * unit, Ints(shift_up(low, 8) >> 8), Ints(shift_up(high, 8) >> 8));
      use(2 * unit + 1, Ints(low >> 8), Ints(high >> 8));
    }
  }
};

// Eight inputs in three units. Six fill the top 12 bits of the words; the last two are spread over the
// spare low nibbles, most significant first.
struct TwelveBit {
  using Dot = WordDot;
  static constexpr int kLimit = 2047, kGroupUnits = 3;
  static constexpr bool kPlain = false;

  static void encode(const int32_t* values, uint32_t* units) {
    for (int unit = 0; unit < kGroupUnits; unit++)
      for (int word = 0; word < 2; word++) {
        const uint32_t nibble = values[6 + word] >> (8 - 4 * unit) & 0xF;
        units[unit] |= (uint32_t(values[2 * unit + word] & 0xFFF) << 4 | nibble) << 16 * word;
      }
  }

  static void decode(const uint32_t* units, int32_t* values) {
    for (int word = 0; word < 2; word++) {
      int spread = 0;
      for (int unit = 0; unit < kGroupUnits; unit++) {
        const int16_t bits = int16_t(units[unit] >> 16 * word);
        values[2 * unit + word] = bits >> 4;
        spread = spread << 4 | (bits & 0xF);
      }
      values[6 + word] = int16_t(spread << 4) >> 4;
    }
  }

  template <class Use>
  static OUTLAST_INLINE void read(const uint8_t* group, Use use) {
    Words spread[2];
    OUTLAST_UNROLL
    for (int unit = 0; unit < kGroupUnits; unit++) {
      const Words words[2] = {load_unit(group, unit, 0), load_unit(group, unit, 1)};
      OUTLAST_UNROLL
      for (int half = 0; half < 2; half++)
        spread[half] =
            unit == 0 ? shift_up(words[half], 12) >> 4 : spread[half] | shift_up(words[half] & 0xF, 8 - 4 * unit);
      use(unit, Ints(words[0] >> 4), Ints(words[1] >> 4));
    }
    use(3, Ints(spread[0]), Ints(spread[1]));
  }
};

template <class Format>
constexpr int kGroupBytes = 2 * Format::kGroupUnits * kVectorBytes;

template <class Format>
constexpr size_t kBlockBytes = kVectorBytes + kBlockGroups * kGroupBytes<Format>;

template <class Body>
auto with_format(int bits, Body body) {
  if (bits == 12) return body(TwelveBit{});
  if constexpr (kHasByteDot)
    return body(EightBitBytes{});
  else
    return body(EightBitWords{});
}

size_t matrix_bytes(int outputs, int inputs, int bits) {
  const size_t blocks = size_t(ceil_div(outputs, kPanelOutputs)) * ceil_div(inputs, kBlockInputs);
  return with_format(bits, [&](auto format) { return blocks * kBlockBytes<decltype(format)>; });
}

// One block of a row. The largest magnitude is found among the bit patterns, so that NaN wins.
struct BlockValues {
  static constexpr int kVectors = kBlockInputs / kLanes;
  Floats values[kVectors];
  float largest;

  OUTLAST_INLINE BlockValues(const float* row, int width, int block) {
    Ints magnitudes{};
    OUTLAST_UNROLL
    for (int i = 0; i < kVectors; i++) {
      const int at = min(block * kBlockInputs + i * kLanes, width);
      values[i] = load_first(row + at, width - at);
      magnitudes = max(magnitudes, Ints(values[i]) & 0x7FFFFFFF);
    }
    const int32_t bits = max_lanes(magnitudes);
    largest = load<float>(&bits);
  }

  // All zeros where the scale has no inverse. The scale itself still carries a NaN on.
  OUTLAST_INLINE Ints quantize(int i, float scale) const {
    return scale > 1e-37f && scale < kInfinity ? round_to_ints(values[i] * (1 / scale)) : Ints{};
  }
};

// Where one output's share of a block lies.
template <class Format>
struct Column {
  uint8_t *scale, *units;

  Column(const Matrix& matrix, int output, int block) {
    const size_t index = size_t(output / kPanelOutputs) * ceil_div(matrix.inputs, kBlockInputs) + block;
    uint8_t* start = matrix.data + index * kBlockBytes<Format>;
    const int place = output % kPanelOutputs;
    scale = start + place % kLanes * 4 + place / kLanes * 2;
    units = start + kVectorBytes + place * 4;
  }

  uint8_t* unit(int group, int index) const { return units + group * kGroupBytes<Format> + index * 2 * kVectorBytes; }
};

template <class Format>
void pack_block(const Column<Format>& column, const BlockValues& block) {
  // Rounded up to bfloat16, so that no integer passes the limit.
  const float exact = block.largest / Format::kLimit;
  const uint32_t scale_bits = min(load<uint32_t>(&exact) + 0xFFFF, 0x7FC00000u) & 0xFFFF0000;
  store(column.scale, uint16_t(scale_bits >> 16));
  int32_t values[kBlockInputs];
  for (int i = 0; i < block.kVectors; i++) store(values + i * kLanes, block.quantize(i, load<float>(&scale_bits)));
  for (int group = 0; group < kBlockGroups; group++) {
    uint32_t units[Format::kGroupUnits] = {};
    Format::encode(values + group * kGroupInputs, units);
    for (int i = 0; i < Format::kGroupUnits; i++) store(column.unit(group, i), units[i]);
  }
}

template <class Format>
void unpack_block(const Column<Format>& column, float* out, int count) {
  const uint32_t scale_bits = uint32_t(load<uint16_t>(column.scale)) << 16;
  int32_t values[kBlockInputs];
  for (int group = 0; group < kBlockGroups; group++) {
    uint32_t units[Format::kGroupUnits];
    for (int i = 0; i < Format::kGroupUnits; i++) units[i] = load<uint32_t>(column.unit(group, i));
    Format::decode(units, values + group * kGroupInputs);
  }
  for (int i = 0; i < min(count, kBlockInputs); i++) out[i] = float(values[i]) * load<float>(&scale_bits);
}

void pack(ThreadPool& pool, const Matrix& matrix, int first_row, int rows, const float* source) {
  const int first_panel = first_row / kPanelOutputs, end_row = first_row + rows;
  with_format(matrix.bits, [&](auto format) {
    parallel_for(pool, ceil_div(end_row, kPanelOutputs) - first_panel, [&](int task, int) {
      const int start = (first_panel + task) * kPanelOutputs;
      for (int block = 0; block < ceil_div(matrix.inputs, kBlockInputs); block++)
        for (int row = max(start, first_row); row < min(start + kPanelOutputs, end_row); row++)
          pack_block(Column<decltype(format)>(matrix, row, block),
                     BlockValues(source + size_t(row - first_row) * matrix.inputs, matrix.inputs, block));
    });
  });
}

void embed(ThreadPool& pool, int rows, const Matrix& matrix, const int32_t* token_ids, float* out) {
  with_format(matrix.bits, [&](auto format) {
    parallel_rows(pool, rows, matrix.inputs, [&](size_t row) {
      for (int at = 0; at < matrix.inputs; at += kBlockInputs)
        unpack_block(Column<decltype(format)>(matrix, token_ids[row], at / kBlockInputs),
                     out + row * matrix.inputs + at, matrix.inputs - at);
    });
  });
}

}  // namespace
}  // namespace outlast
