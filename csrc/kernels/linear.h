// out = x * weights^T + bias, as block-scaled integer dot products.
//
// Activations are quantized per row and block. Sums inside a block are exact in int32, and blocks are
// added in float32 in input order, so no tiling can change a row's bits.
#pragma once

#include <new>

#include "matmul_patch.h"
#include "rowwise.h"

namespace outlast {
namespace {

static_assert(kGatedMultiple % kPanelOutputs == 0);
constexpr int kTasksPerThread = 4;  // so that fast cores can take work from slow ones

// A patch's results, before they are written. They start from the matmul's `start`.
class PatchSums {
 public:
  PatchSums(const Matmul& matmul, const Patch& patch, int first_row)
      : row_stride_(patch.rows <= kFewRows ? 2 : 2 * kTilePanels),
        panel_stride_(patch.rows <= kFewRows ? 2 * patch.rows : 2) {
    const Columns& out = matmul.out;
    const int panels = patch.rows <= kFewRows ? patch.panels : kTilePanels, first = patch.first_panel * kPanelOutputs;
    for (int at = 0; at < patch.rows * panels * 2; at++) vectors[at] = Floats{};
    const int count = min(patch.panels * kPanelOutputs, matmul.matrix->outputs - first);
    for (int row = 0; out.start && row < patch.rows; row++)
      for (int column = 0; column < count; column += kLanes)
        at(row, column) = load_first(out.start + (first_row + row) * out.start_stride + first + column, count - column);
  }

  OUTLAST_INLINE Floats& at(size_t row, size_t column) {
    return vectors[row * row_stride_ + column / kPanelOutputs * panel_stride_ + column / kLanes % 2];
  }

  Floats vectors[kBandRows * 2 * kTilePanels];

 private:
  size_t row_stride_, panel_stride_;
};

MatmulKernel kernel_of(const Matmul& matmul) {
  return with_layout(*matmul.matrix, [](const auto& layout) { return MatmulKernel(layout); });
}

// If a gate's values follow its gates, a task takes the same panels of both, and only the gates' panels are counted.
int panels_of(const Matmul& matmul) {
  return ceil_div(matmul.matrix->outputs, kPanelOutputs) / (matmul.gate && !matmul.gate->clamped.limit ? 2 : 1);
}

// One matmul, cut into tasks. A task is a band of rows times a strip of panels.
class MatmulTasks {
 public:
  // `quantized` is for the activations, as [band][block][row]: the order in which a panel reads them.
  MatmulTasks(const Matmul& matmul, char* quantized, int few_rows_strips)
      : matmul_(matmul), kernel_(kernel_of(matmul)), quantized_(quantized), panels_(panels_of(matmul)) {
    const int rows = matmul.rows, bands = rows <= kBandRows ? 1 : round_up(ceil_div(rows, kBandRows), 2);
    band_rows_ = round_up(ceil_div(rows, bands), kTileRows);
    strips_ = rows <= kFewRows ? min(few_rows_strips, panels_) : ceil_div(panels_, kTilePanels);
  }

  int count() const { return ceil_div(matmul_.rows, band_rows_) * strips_; }
  char* quantized_end() const { return band_at(matmul_.rows); }
  const uint8_t* weights_of(int task) const { return weights_at(panel_at(task % strips_)); }

  void quantize(int row) const {
    const int first = row / band_rows_ * band_rows_;
    const float* x = matmul_.x + size_t(matmul_.sources ? matmul_.sources[row] : row) * matmul_.matrix->inputs;
    kernel_.quantize(*matmul_.matrix, x, band_at(first) + (row - first) * kernel_.block_bytes,
                     min(band_rows_, matmul_.rows - first));
  }

  void multiply(int task, const uint8_t* next_weights) const {
    const Matrix& matrix = *matmul_.matrix;
    const Gate* gate = matmul_.gate;
    const int first_row = task / strips_ * band_rows_, rows = min(band_rows_, matmul_.rows - first_row);
    const int panel = panel_at(task % strips_), panels = panel_at(task % strips_ + 1) - panel;
    const int halving = gate && gate->clamped.limit ? 2 : 1;
    const int columns = min(panels * kPanelOutputs, matrix.outputs - panel * kPanelOutputs) / halving;
    const size_t stride = matmul_.out.row_stride;
    float* const out = matmul_.out.first + first_row * stride + panel * kPanelOutputs / halving;
    const auto write = [=](auto result_at) {
      for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += kLanes)
          store_first(out + row * stride + column, result_at(row, column), columns - column);
    };
    for (int row = 0; row < rows; row++)  // rows lie far apart, and should be here before they are written
      for (int at = 0; at < 4 * columns; at += kCacheLine) prefetch_l2(out + row * stride, at);

    const Patch patch{band_at(first_row), rows, panel, panels,
                      gate && halving == 1 ? weights_at(panels_ + panel) : next_weights};
    PatchSums sums(matmul_, patch, first_row);
    compute(patch, sums);
    if (matmul_.activation)
      return with_activation(*matmul_.activation, [&](auto activation) {
        write([&](int row, int column) { return activation(sums.at(row, column)); });
      });
    if (!gate) return write([&](int row, int column) { return sums.at(row, column); });
    if (halving == 2)
      return write([&, rule = gate->clamped](int row, int column) {
        return clamped_gate(sums.at(row, 2 * column), sums.at(row, 2 * column + kLanes), rule);
      });
    const Patch of_values{patch.x, rows, panels_ + panel, panels, next_weights};
    PatchSums values(matmul_, of_values, first_row);
    compute(of_values, values);
    with_activation(gate->activation, [&](auto activation) {
      write([&](int row, int column) { return activation(sums.at(row, column)) * values.at(row, column); });
    });
  }

  int first_row = 0, first_task = 0;  // among those of all the matmuls of a call

 private:
  void compute(const Patch& patch, PatchSums& sums) const {
    if (patch.rows > kFewRows || !reads_one_stream()) return kernel_.multiply(*matmul_.matrix, patch, sums.vectors);
    for (int at = 0, panel = patch.first_panel; at < patch.panels; at++, panel++) {
      const uint8_t* next = at + 1 < patch.panels ? weights_at(panel + 1) : patch.next;
      kernel_.multiply(*matmul_.matrix, {patch.x, patch.rows, panel, 1, next, 2 * kPrefetchBytes},
                       &sums.at(0, at * kPanelOutputs));
    }
  }

  char* band_at(int row) const { return quantized_ + row * kernel_.row_bytes; }
  const uint8_t* weights_at(int panel) const { return matmul_.matrix->data + panel * kernel_.panel_bytes; }
  int panel_at(int64_t strip) const {
    return matmul_.rows <= kFewRows ? int(strip * panels_ / strips_) : min(int(strip) * kTilePanels, panels_);
  }

  const Matmul& matmul_;
  MatmulKernel kernel_;
  char* quantized_;
  int panels_, band_rows_, strips_;
};

OUTLAST_INLINE const MatmulTasks& holder_of(const MatmulTasks* all, int count, int MatmulTasks::* first, int index) {
  for (; count > 1; count -= count / 2)
    if (all[count / 2].*first <= index) all += count / 2;
  return *all;
}

// The tasks of all the matmuls are dispatched together, so that the threads synchronize once.
void matmuls(ThreadPool& pool, int count, const Matmul* matmuls) {
  const size_t list_bytes = round_up(count * sizeof(MatmulTasks), kCacheLine);
  size_t bytes = list_bytes;
  int panels = 0, rows = 0, tasks = 0;
  for (int at = 0; at < count; at++)
    bytes += matmuls[at].rows * kernel_of(matmuls[at]).row_bytes, panels += panels_of(matmuls[at]);
  MatmulTasks* all = static_cast<MatmulTasks*>(pool.shared_scratch(bytes));
  const int strip_panels = min(max(panels / (kTasksPerThread * pool.threads()), 1), kFewRowsPanels);
  for (int at = 0; at < count; rows += matmuls[at].rows, tasks += all[at++].count()) {
    char* quantized = at ? all[at - 1].quantized_end() : reinterpret_cast<char*>(all) + list_bytes;
    const int strips = round_up(ceil_div(panels_of(matmuls[at]), strip_panels), count == 1 ? pool.threads() : 1);
    new (all + at) MatmulTasks(matmuls[at], quantized, strips);
    all[at].first_row = rows, all[at].first_task = tasks;
  }

  const auto quantize = [&](size_t row) {
    const MatmulTasks& holder = holder_of(all, count, &MatmulTasks::first_row, int(row));
    holder.quantize(int(row) - holder.first_row);
  };
  const int task_values = rows > kFewRows ? 4096 : 16384;  // one token's experts are not worth a barrier
  parallel_rows(pool, rows, matmuls->matrix->inputs, quantize, task_values);
  parallel_for(pool, tasks, [&](int task, int) {
    const int next = min(task + 1, tasks - 1);
    const MatmulTasks& holder = holder_of(all, count, &MatmulTasks::first_task, task);
    const MatmulTasks& following = next - holder.first_task < holder.count() ? holder : (&holder)[1];
    holder.multiply(task - holder.first_task, following.weights_of(next - following.first_task));
  });
}

}  // namespace
}  // namespace outlast
