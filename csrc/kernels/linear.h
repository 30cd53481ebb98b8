// out = x * weights^T + bias, as block-scaled integer dot products.
//
// Activations are quantized per row and block. Sums inside a block are exact in int32, and blocks are
// added in float32 in input order, so no tiling can change a row's bits.
#pragma once

#include "matmul_patch.h"
#include "rowwise.h"

namespace outlast {
namespace {

static_assert(kGatedMultiple % kPanelOutputs == 0);
constexpr int kTasksPerThread = 4;  // so that fast cores can take work from slow ones

// How one matmul is cut into tasks, and the offsets of its rows and tasks among those of all the matmuls. A task is a
// band of rows times a strip of panels. If gates and values lie apart, it has the same strip of each.
struct Share {
  int first_row, first_task, band_rows, strips, tasks;

  Share(int first_row, int first_task, int rows, int panels, int few_rows_strips)
      : first_row(first_row), first_task(first_task) {
    const int bands = rows <= kBandRows ? 1 : round_up(ceil_div(rows, kBandRows), 2);
    band_rows = round_up(ceil_div(rows, bands), kTileRows);
    strips = rows <= kFewRows ? few_rows_strips : ceil_div(panels, kTilePanels);
    tasks = ceil_div(rows, band_rows) * strips;
  }
};

OUTLAST_INLINE int share_holding(const Share* shares, int count, int Share::* first, int index) {
  int low = 0;
  while (count > 1) {
    if (shares[low + count / 2].*first <= index) low += count / 2;
    count -= count / 2;
  }
  return low;
}

// A patch's results, before they are written.
class PatchSums {
 public:
  // Starts from the matmul's `start`.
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

// Matmuls of one shape, format and gate. Their tasks are dispatched together, so that the threads synchronize once.
class Matmuls {
 public:
  Matmuls(int count, const Matmul* matmuls, const MatmulKernel& kernel)
      : count_(count), matmuls_(matmuls), kernel_(kernel), gate_(matmuls->gate) {
    panels_ = ceil_div(matmuls->matrix->outputs, kPanelOutputs) / (gate_ && !gate_->clamped.limit ? 2 : 1);
  }

  void run(ThreadPool& pool) {
    const int inputs = matmuls_->matrix->inputs, threads = pool.threads();
    const size_t row_bytes = kernel_.blocks * kernel_.block_bytes;
    int all_rows = 0;
    for (int at = 0; at < count_; at++) all_rows += matmuls_[at].rows;
    // Laid out [matmul][band][block][row], the order in which a panel reads it.
    quantized_ = static_cast<char*>(pool.shared_scratch(all_rows * row_bytes + sizeof(Share) * count_));
    shares_ = reinterpret_cast<Share*>(quantized_ + all_rows * row_bytes);
    const int strips = max(ceil_div(panels_, kFewRowsPanels), ceil_div(kTasksPerThread * threads, count_));
    const int even_strips = min(count_ > 1 ? strips : round_up(strips, threads), panels_);
    for (int at = 0, row = 0; at < count_; row += matmuls_[at].rows, tasks_ += shares_[at++].tasks)
      shares_[at] = Share(row, tasks_, matmuls_[at].rows, panels_, even_strips);

    // The rows of one token's narrow experts are not worth a barrier.
    parallel_rows(pool, all_rows, inputs, [&](size_t row) { quantize(int(row)); }, all_rows > kFewRows ? 4096 : 8192);
    parallel_for(pool, tasks_, [&](int task, int) { multiply(task); });
  }

 private:
  struct Task {
    const Matmul& matmul;
    int first_row;
    Patch patch;
  };

  char* band_of(const Share& share, int first_row) const {
    return quantized_ + size_t(share.first_row + first_row) * kernel_.blocks * kernel_.block_bytes;
  }

  void quantize(int among_all) const {
    const int at = share_holding(shares_, count_, &Share::first_row, among_all);
    const Matmul& matmul = matmuls_[at];
    const int row = among_all - shares_[at].first_row, band_rows = shares_[at].band_rows;
    const int first = row / band_rows * band_rows;
    const float* x = matmul.x + size_t(matmul.sources ? matmul.sources[row] : row) * matmul.matrix->inputs;
    kernel_.quantize(*matmul.matrix, x, band_of(shares_[at], first) + (row - first) * kernel_.block_bytes,
                     min(band_rows, matmul.rows - first));
  }

  Task task_at(int among_all) const {
    const int at = share_holding(shares_, count_, &Share::first_task, among_all);
    const Share& share = shares_[at];
    const int rows = matmuls_[at].rows, task = among_all - share.first_task,
              first_row = task / share.strips * share.band_rows;
    const auto panel_at = [&](int64_t strip) {
      return rows <= kFewRows ? int(strip * panels_ / share.strips) : min(int(strip) * kTilePanels, panels_);
    };
    const int first = panel_at(task % share.strips), end = panel_at(task % share.strips + 1);
    return {matmuls_[at],
            first_row,
            {band_of(share, first_row), min(share.band_rows, rows - first_row), first, end - first, nullptr}};
  }

  void multiply(int index) const {
    auto [matmul, first_row, patch] = task_at(index);
    const Matrix& matrix = *matmul.matrix;
    const Task next = task_at(index + 1 < tasks_ ? index + 1 : index);
    patch.next = next.matmul.matrix->data + next.patch.first_panel * kernel_.panel_bytes;
    const int first = patch.first_panel * kPanelOutputs,
              count = min(patch.panels * kPanelOutputs, matrix.outputs - first);
    const int shrink = gate_ && gate_->clamped.limit ? 2 : 1;
    const size_t stride = matmul.out.row_stride;
    float* const out = matmul.out.first + first_row * stride + first / shrink;
    const auto write = [&](auto result_at) {
      for (int row = 0, rows = patch.rows; row < rows; row++)
        for (int column = 0; column < count / shrink; column += kLanes)
          store_first(out + row * stride + column, result_at(row, column), count / shrink - column);
    };
    for (int row = 0; row < patch.rows; row++)  // rows lie far apart, and should be here before they are written
      for (int at = 0; at < count / shrink * 4; at += kCacheLine) prefetch_l2(out + row * stride, at);

    PatchSums sums(matmul, patch, first_row);
    if (!gate_ || gate_->clamped.limit) {
      kernel_.multiply(matrix, patch, sums.vectors);
      if (!gate_) return write([&](int row, int column) { return sums.at(row, column); });
      return write([&, rule = gate_->clamped](int row, int column) {
        return clamped_gate(sums.at(row, 2 * column), sums.at(row, 2 * column + kLanes), rule);
      });
    }
    Patch of_values = patch;
    of_values.first_panel += panels_, patch.next = matrix.data + of_values.first_panel * kernel_.panel_bytes;
    kernel_.multiply(matrix, patch, sums.vectors);
    PatchSums values(matmul, of_values, first_row);
    kernel_.multiply(matrix, of_values, values.vectors);
    with_activation(gate_->activation, [&](auto activation) {
      write([&](int row, int column) { return activation(sums.at(row, column)) * values.at(row, column); });
    });
  }

  int count_;
  const Matmul* matmuls_;
  const MatmulKernel& kernel_;
  const Gate* gate_;
  int panels_, tasks_ = 0;  // the panels leave out those of values that lie apart
  char* quantized_;
  Share* shares_;
};

// Not operator==, which would be shared with code that other processors run.
bool is_same(const WeightFormat& a, const WeightFormat& b) { return std::memcmp(&a, &b, sizeof a) == 0; }

void matmuls(ThreadPool& pool, int count, const Matmul* matmuls) {
  for (int first = 0, end = 0; first < count; first = end) {
    const Matrix& matrix = *matmuls[first].matrix;
    for (; end < count; end++) {
      const Matrix& next = *matmuls[end].matrix;
      if (next.outputs != matrix.outputs || next.inputs != matrix.inputs || !is_same(next.format, matrix.format)) break;
    }
    const auto kernel = with_layout(matrix, [](const auto& layout) { return MatmulKernel(layout); });
    Matmuls(end - first, matmuls + first, kernel).run(pool);
  }
}

}  // namespace
}  // namespace outlast
