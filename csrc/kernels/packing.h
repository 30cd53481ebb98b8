// Writes a checkpoint's rows into a matrix, and reads rows back for an embedding.
#pragma once

#include "weight_layout.h"

namespace outlast {
namespace {

size_t matrix_bytes(const Matrix& matrix) {
  return with_layout(matrix, [](const auto& layout) { return layout.panels * layout.panel_bytes; });
}

// `fill(row of the source, block, values)` writes a block's integers, and returns their Scaling.
template <class Layout, class Fill>
void pack_rows(ThreadPool& pool, const Layout& layout, int first_row, int rows, Fill fill) {
  using Format = typename Layout::Format;
  const int first_panel = first_row / kPanelOutputs, end_row = first_row + rows;
  parallel_for(pool, ceil_div(end_row, kPanelOutputs) - first_panel, [&](int task, int) {
    const int start = (first_panel + task) * kPanelOutputs;
    layout.walk(first_panel + task, [&](int block, uint8_t* header, uint8_t* integers) {
      for (int row = max(start, first_row); row < min(start + kPanelOutputs, end_row); row++) {
        typename Format::Value values[Layout::kBlockInputs];
        Layout::Scales::write(header, block, row - start, fill(size_t(row - first_row), block, values));
        OUTLAST_UNROLL
        for (int run = 0; run < Layout::kBlockRuns; run++)
          Format::write(values + run * Format::kRunInputs, integers + run * Format::kRunBytes, row - start);
      }
    });
  });
}

void pack(ThreadPool& pool, const Matrix& matrix, int first_row, int rows, const float* source) {
  with_float_layout(matrix, [&]<class Layout>(const Layout& layout) {
    pack_rows(pool, layout, first_row, rows, [&]<class Value>(size_t row, int block, Value* values) {
      const int first = block * Layout::kBlockInputs;
      BlockValues<Layout::kBlockInputs> floats(source + row * matrix.inputs + first, matrix.inputs - first);
      if constexpr (Layout::kRotates) floats.rotate();
      // Rounded up to bfloat16, so that no integer passes the limit.
      const float exact = floats.largest() / Layout::Format::kLimit;
      const float step = __builtin_bit_cast(float, min(load<uint32_t>(&exact) + 0xFFFF, 0x7FC00000u) & 0xFFFF0000);
      const float inverse = inverse_of(step);
      for (int i = 0; i < floats.kVectors; i++) {
        const Ints integers = inverse ? round_to_ints(floats.values[i] * inverse) : Ints{};
        if constexpr (sizeof(Value) == 1)
          store(values + i * kLanes, narrowed<int8_t>(integers) ^ int8_t(-128));
        else
          store(values + i * kLanes, integers);
      }
      return Scaling{Layout::kRotates ? step / Layout::kBlockInputs : step, 0, 0, 0};
    });
  });
}

void pack_integers(ThreadPool& pool, const Matrix& matrix, int first_row, int rows, const IntegerRows& source) {
  const WeightFormat& format = matrix.format;
  const int middle = 1 << (format.bits - 1), inputs = matrix.inputs;
  const int groups = ceil_div(inputs, format.group), super_blocks = ceil_div(inputs, kSuperBlock);
  const bool is_contiguous = !matrix.order && source.input_stride == 1;
  with_integer_layout(matrix, [&]<class Layout>(const Layout& layout) {
    constexpr int kInputs = Layout::kBlockInputs;
    pack_rows(pool, layout, first_row, rows, [&](size_t row, int block, uint8_t* values) {
      const uint8_t* given = source.values + row * source.row_stride;
      const int first = block * kInputs;
      if (is_contiguous && first + kInputs <= inputs)
        std::memcpy(values, given + first, kInputs);
      else
        for (int i = 0, at = first; i < kInputs; i++, at++)
          values[i] = at < inputs ? given[(matrix.order ? matrix.order[at] : at) * source.input_stride] : middle;
      const size_t group = row * groups + (format.group == kInputs ? block : first / format.group);
      const size_t super_block = row * super_blocks + first / kSuperBlock;
      Scaling scaling{source.scales[group], source.zeros ? float(source.zeros[group] - middle) : 0, 0, 0};
      if (source.minimums) scaling.offset = source.minimums[group];
      if (source.scale_factors) scaling.scale_factor = source.scale_factors[super_block];
      if (source.minimum_factors) scaling.minimum_factor = source.minimum_factors[super_block];
      if constexpr (requires { Layout::Format::from_e4m3(values); }) scaling.scale *= Layout::Format::from_e4m3(values);
      return scaling;
    });
  });
}

// Reads one output's integers from a block, centered on zero.
template <class Layout>
void read_levels(const Layout& layout, const uint8_t* integers, int output, float* levels) {
  using Format = typename Layout::Format;
  constexpr int kCount = Format::Dot::Instruction::kOperandInputs, kOffset = Format::Dot::kWeightOffset;
  for (int run = 0; run < Layout::kBlockRuns; run++, levels += Format::kRunInputs)
    Format::read(integers + run * Format::kRunBytes, layout.table, [&](int operand, Ints low, Ints high) {
      const Ints half = output < kLanes ? low : high;
      const uint32_t unit = half[output % kLanes];
      for (int i = 0; i < kCount; i++)
        levels[operand * kCount + i] = kCount == 2 ? int16_t(unit >> 16 * i) : int8_t((unit >> 8 * i) - kOffset);
    });
}

void embed(ThreadPool& pool, int rows, const Matrix& matrix, const int32_t* token_ids, float scale, float* out) {
  with_layout(matrix, [&]<class Layout>(const Layout& layout) {
    parallel_rows(pool, rows, matrix.inputs, [&](size_t row) {
      const int output = token_ids[row] % kPanelOutputs, lane = output % kLanes;
      layout.walk(token_ids[row] / kPanelOutputs, [&](int block, const uint8_t* header, const uint8_t* integers) {
        float weights[Layout::kBlockInputs];
        read_levels(layout, integers, output, weights);
        const ScaleVectors scales = Layout::scales(header, block, output / kLanes);
        const float step = scales.scale[lane], offset = scales.offset[lane];
        for (float& weight : weights)
          if constexpr (Layout::Scales::kOffset == Offset::kMinimum)
            weight = (weight * step + offset) * scale;
          else
            weight = (weight - offset) * step * scale;
        if constexpr (Layout::kRotates) {
          BlockValues<Layout::kBlockInputs> floats(weights, Layout::kBlockInputs);
          floats.rotate();
          std::memcpy(weights, floats.values, sizeof weights);
        }
        for (int i = 0, at = block * Layout::kBlockInputs; i < Layout::kBlockInputs && at < matrix.inputs; i++, at++)
          out[row * matrix.inputs + (matrix.order ? matrix.order[at] : at)] = weights[i];
      });
    });
  });
}

}  // namespace
}  // namespace outlast
