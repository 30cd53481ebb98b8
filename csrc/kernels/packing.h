// Writes a checkpoint's rows into a matrix, and reads rows back for an embedding.
#pragma once

#include "weight_layout.h"

namespace outlast {
namespace {

size_t matrix_bytes(const Matrix& matrix) {
  return with_layout(matrix, [](const auto& layout) { return layout.panels * layout.panel_bytes; });
}

// `fill(row of the source, block, header index, values)` writes a block's integers, and returns their Scaling.
struct Scaling {
  float scale;
  int zero;
};

template <class Layout, class Fill>
void pack_rows(ThreadPool& pool, const Layout& layout, int first_row, int rows, Fill fill) {
  const int first_panel = first_row / kPanelOutputs, end_row = first_row + rows;
  parallel_for(pool, ceil_div(end_row, kPanelOutputs) - first_panel, [&](int task, int) {
    const int start = (first_panel + task) * kPanelOutputs;
    layout.walk(first_panel + task, [&](int block, int index, uint8_t* header, uint8_t* integers) {
      for (int row = max(start, first_row); row < min(start + kPanelOutputs, end_row); row++) {
        int32_t values[Layout::kBlockInputs];
        const Scaling scaling = fill(size_t(row - first_row), block, index, values);
        Layout::Scales::write(header, row - start, scaling.scale, scaling.zero);
        Layout::encode(values, integers, row - start);
      }
    });
  });
}

void pack(ThreadPool& pool, const Matrix& matrix, int first_row, int rows, const float* source) {
  with_float_layout(matrix, [&]<class Layout>(const Layout& layout) {
    pack_rows(pool, layout, first_row, rows, [&](size_t row, int block, int, int32_t* values) {
      const int first = block * Layout::kBlockInputs;
      BlockValues<Layout::kBlockInputs> floats(source + row * matrix.inputs + first, matrix.inputs - first);
      if constexpr (Layout::kRotates) floats.rotate();
      // Rounded up to bfloat16, so that no integer passes the limit.
      const float exact = floats.largest() / Layout::Format::kLimit;
      const float step = __builtin_bit_cast(float, min(load<uint32_t>(&exact) + 0xFFFF, 0x7FC00000u) & 0xFFFF0000);
      const float inverse = inverse_of(step);
      for (int i = 0; i < floats.kVectors; i++)
        store(values + i * kLanes, inverse ? round_to_ints(floats.values[i] * inverse) : Ints{});
      return Scaling{Layout::kRotates ? step / Layout::kBlockInputs : step, 0};
    });
  });
}

void pack_integers(ThreadPool& pool, const Matrix& matrix, int first_row, int rows, const IntegerRows& source) {
  const int middle = 1 << (matrix.bits - 1);
  with_integer_layout(matrix, [&]<class Layout>(const Layout& layout) {
    pack_rows(pool, layout, first_row, rows, [&](size_t row, int block, int group, int32_t* values) {
      const uint8_t* given = source.values + row * source.row_stride;
      for (int i = 0, at = block * Layout::kBlockInputs; i < Layout::kBlockInputs; i++, at++)
        values[i] =
            at < matrix.inputs ? given[(matrix.order ? matrix.order[at] : at) * source.input_stride] - middle : 0;
      const size_t index = row * layout.headers + group;
      return Scaling{source.scales[index], source.zeros[index] - middle};
    });
  });
}

void embed(ThreadPool& pool, int rows, const Matrix& matrix, const int32_t* token_ids, float scale, float* out) {
  with_layout(matrix, [&]<class Layout>(const Layout& layout) {
    parallel_rows(pool, rows, matrix.inputs, [&](size_t row) {
      const int output = token_ids[row] % kPanelOutputs, half = output / kLanes, lane = output % kLanes;
      layout.walk(token_ids[row] / kPanelOutputs, [&](int block, int, const uint8_t* header, const uint8_t* integers) {
        int32_t values[Layout::kBlockInputs];
        Layout::decode(integers, output, values);
        const float step = Layout::Scales::scales(header, half)[lane], zero = Layout::Scales::zeros(header, half)[lane];
        float weights[Layout::kBlockInputs];
        for (int i = 0; i < Layout::kBlockInputs; i++) weights[i] = (float(values[i]) - zero) * step * scale;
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
