// out = x * weights^T + bias, as block-scaled integer dot products.
//
// Activations are quantized per row and block. Sums inside a block are exact in int32, and blocks are
// added in float32 in input order, so no tiling can change a row's bits.
#pragma once

#include "matmul_tile.h"

namespace outlast {
namespace {

// Up to kFewRows a matmul is memory-bound: weights are unpacked in registers, from several streams at once for speed.
constexpr int kFewRows = kRegisters / 4, kFewRowsPanels = 4;
// Above that it is compute-bound. Of the tiles that fit the registers, this one has the fewest loads per multiply.
constexpr int kTileRows = 6, kTilePanels = kRegisters / 16, kFetchingTiles = 6;
// Rows that share one pass over the weights. Their float32 sums stay in the first-level cache.
constexpr int kBandRows = 66;
constexpr size_t kPrefetchBytes = 3072;

// Some rows and some neighbouring panels: one task's share of the output.
template <class Layout>
struct Patch {
  static constexpr int kBlockStride = Layout::kBlockBytes + Layout::kHeaderShare;

  const Layout& layout;
  const ActivationBlock<Layout>* x;  // as [block][row]
  int rows, first_panel, panels;
  Columns out;  // from its first row on

  template <int Rows>
  void multiply_few() const {
    constexpr int kRunAhead = kBlockStride / Layout::kBlockRuns;
    const Table table = layout.table;
    Floats sums[kFewRowsPanels][2 * Rows];
    for (int panel = 0; panel < panels; panel++) begin<2>(sums[panel], first_panel + panel);
    layout.walk(first_panel, [&](int block, const uint8_t* header, const uint8_t* integers) OUTLAST_INLINED {
      for (int panel = 0; panel < panels; panel++, header += layout.panel_bytes, integers += layout.panel_bytes) {
        // Near its end, a panel fetches the beginning of its successor in the next patch.
        const bool ends = (layout.blocks - block) * size_t(kBlockStride) <= kPrefetchBytes;
        const size_t ahead = kPrefetchBytes + Layout::drift(block) + (ends ? (panels - 1) * layout.panel_bytes : 0);
        MatmulTile<Layout, 1, Rows> tile(x + block * Rows);
        tile.multiply_packed(integers, table, [&](int run) OUTLAST_INLINED {
          OUTLAST_UNROLL
          for (int at = 0; at < kRunAhead; at += kCacheLine) prefetch(integers, ahead + run * kRunAhead + at);
        });
        tile.add_to(sums[panel], {Layout::scales(header, block, 0), Layout::scales(header, block, 1)});
      }
    });
    for (int panel = 0; panel < panels; panel++) finish<2>(sums[panel], first_panel + panel);
  }

  // Each block is unpacked once, and its first tiles prefetch a later block. A missing panel repeats the first.
  OUTLAST_NOINLINE void multiply_many() const {
    using Format = typename Layout::Format;
    constexpr int kVectors = 2 * kTilePanels, kRunOperands = Format::kRunInputs / Format::Dot::kOperandInputs;
    using FullTile = MatmulTile<Layout, kTilePanels, kTileRows>;
    const size_t stride = ceil_div(kBlockStride, min(ceil_div(rows, kTileRows), kFetchingTiles) * FullTile::kOperands);
    alignas(kCacheLine) uint8_t unpacked[kTilePanels][FullTile::kOperands * 2 * kVectorBytes];
    Floats sums[kVectors * kBandRows];
    begin<kVectors>(sums, first_panel);
    layout.walk(first_panel, [&](int block, const uint8_t* header, const uint8_t* integers) OUTLAST_INLINED {
      ScaleVectors scales[kVectors];
      const uint8_t *packed[kTilePanels], *plain[kTilePanels];
      OUTLAST_UNROLL
      for (int panel = 0; panel < kTilePanels; panel++) {
        const size_t offset = panel < panels ? panel * layout.panel_bytes : 0;
        for (int half = 0; half < 2; half++) scales[2 * panel + half] = Layout::scales(header + offset, block, half);
        packed[panel] = integers + offset;
        plain[panel] = Format::kPlain ? packed[panel] : unpacked[panel];
        if constexpr (!Format::kPlain)
          for (int run = 0; run < Layout::kBlockRuns; run++)
            Format::read(packed[panel] + run * Format::kRunBytes, layout.table, [&](int operand, Ints low, Ints high) {
              uint8_t* to = unpacked[panel] + (run * kRunOperands + operand) * 2 * kVectorBytes;
              store(to, low), store(to + kVectorBytes, high);
            });
      }
      const bool ends = (layout.blocks - block) * size_t(kBlockStride) <= kPrefetchBytes;
      size_t ahead = kPrefetchBytes + Layout::drift(block) + (ends ? (kTilePanels - 1) * layout.panel_bytes : 0);
      for (int row = 0; row < rows; row += kTileRows) {
        if (block < kTileRows)  // the rows of the output lie far apart, and must be here before they are written
          for (int at = 0; at < kVectors * kVectorBytes; at += kCacheLine)
            prefetch_l2(out.first + first_panel * kPanelOutputs, (row + block) * out.row_stride * sizeof(float) + at);
        if (row >= kFetchingTiles * kTileRows && row + kTileRows <= rows) {
          FullTile tile(x + block * rows + row);
          tile.multiply_plain(plain, [] {});
          tile.add_to(sums + row * kVectors, scales);
          continue;
        }
        with_constant<kTileRows>(rows - row, [&](auto count) OUTLAST_INLINED {
          MatmulTile<Layout, kTilePanels, count.value> tile(x + block * rows + row);
          tile.multiply_plain(plain, [&]() OUTLAST_INLINED {
            OUTLAST_UNROLL
            for (const uint8_t* panel : packed) prefetch(panel, ahead);
            ahead += stride;
          });
          tile.add_to(sums + row * kVectors, scales);
        });
      }
    });
    finish<kVectors>(sums, first_panel);
  }

 private:
  template <int Vectors>
  OUTLAST_INLINE void begin(Floats* sums, int panel) const {
    const int outputs = layout.matrix.outputs;
    for (int row = 0; row < rows; row++)
      for (int v = 0, column = panel * kPanelOutputs; v < Vectors; v++, column += kLanes)
        *sums++ = out.start && column < outputs
                      ? load_first(out.start + row * out.start_stride + column, outputs - column)
                      : Floats{};
  }

  template <int Vectors>
  OUTLAST_INLINE void finish(const Floats* sums, int panel) const {
    const int count = layout.matrix.outputs - panel * kPanelOutputs;
    const size_t stride = out.row_stride;
    float* to = out.first + panel * kPanelOutputs;
    for (int row = 0, end = rows; row < end; row++, to += stride, sums += Vectors)
      for (int v = 0; v < Vectors && v * kLanes < count; v++) store_first(to + v * kLanes, sums[v], count - v * kLanes);
  }
};

// How one matmul is cut into tasks, and the offsets of its rows and tasks among those of all the matmuls.
struct Share {
  int first_row, first_task, band_rows, tasks;

  Share(int first_row, int first_task, int rows, int panels, int threads)
      : first_row(first_row), first_task(first_task) {
    const int bands = rows <= kBandRows ? 1 : round_up(ceil_div(rows, kBandRows), 2);
    band_rows = round_up(ceil_div(rows, bands), kTileRows);
    tasks = rows <= kFewRows ? min(round_up(ceil_div(panels, kFewRowsPanels), threads), panels)
                             : ceil_div(rows, band_rows) * ceil_div(panels, kTilePanels);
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

// Runs matmuls of one shape and format. Their tasks are dispatched together, so that the threads synchronize once.
template <class Layout>
void multiply_alike(ThreadPool& pool, int count, const Matmul* matmuls, const Layout& alike) {
  using Block = ActivationBlock<Layout>;
  const int inputs = alike.matrix.inputs, blocks = alike.blocks, panels = alike.panels;
  int all_rows = 0, all_tasks = 0;
  for (int at = 0; at < count; at++) all_rows += matmuls[at].rows;
  // Laid out [matmul][band][block][row], the order in which a panel reads it.
  Block* quantized =
      static_cast<Block*>(pool.shared_scratch(sizeof(Block) * all_rows * blocks + sizeof(Share) * count));
  Share* shares = reinterpret_cast<Share*>(quantized + size_t(all_rows) * blocks);
  for (int at = 0, row = 0; at < count; row += matmuls[at].rows, all_tasks += shares[at++].tasks)
    shares[at] = Share(row, all_tasks, matmuls[at].rows, panels, pool.threads());

  parallel_rows(pool, all_rows, inputs, [&](size_t among_all) {
    const int at = share_holding(shares, count, &Share::first_row, int(among_all));
    const Matmul& matmul = matmuls[at];
    const int row = int(among_all) - shares[at].first_row, band_rows = shares[at].band_rows;
    const int first = row / band_rows * band_rows, rows = min(band_rows, matmul.rows - first);
    const float* x = matmul.x + size_t(matmul.sources ? matmul.sources[row] : row) * inputs;
    Block* band = quantized + size_t(shares[at].first_row + first) * blocks;
    for (int block = 0; block < blocks; block++) band[block * rows + row - first].quantize(x, *matmul.matrix, block);
  });

  parallel_for(pool, all_tasks, [&](int among_all, int) {
    const int at = share_holding(shares, count, &Share::first_task, among_all);
    const Share share = shares[at];
    const int rows = matmuls[at].rows, task = among_all - share.first_task;
    const Columns& out = matmuls[at].out;
    const Layout layout{*matmuls[at].matrix, blocks, alike.header_blocks, alike.headers, panels, alike.panel_bytes};
    const Block* x = quantized + size_t(share.first_row) * blocks;
    if (rows <= kFewRows) {
      const int first = int(int64_t(task) * panels / share.tasks), end = int(int64_t(task + 1) * panels / share.tasks);
      const Patch<Layout> patch{layout, x, rows, first, end - first, out};
      return with_constant<kFewRows>(rows, [&](auto few) { patch.template multiply_few<few.value>(); });
    }
    const int across = ceil_div(panels, kTilePanels);
    const int first = task / across * share.band_rows, panel = task % across * kTilePanels;
    const Columns band{out.first + first * out.row_stride, out.row_stride, out.start + first * out.start_stride,
                       out.start_stride};
    Patch<Layout>{layout, x + size_t(first) * blocks,       min(share.band_rows, rows - first),
                  panel,  min(kTilePanels, panels - panel), band}
        .multiply_many();
  });
}

// Not operator==, which would be shared with code that other processors run.
bool is_same(const WeightFormat& a, const WeightFormat& b) { return std::memcmp(&a, &b, sizeof a) == 0; }

void matmuls(ThreadPool& pool, int count, const Matmul* matmuls) {
  for (int first = 0, end = 0; first < count; first = end) {
    const Matrix& matrix = *matmuls[first].matrix;
    for (; end < count; end++) {
      const Matrix& next = *matmuls[end].matrix;
      if (next.outputs != matrix.outputs || next.inputs != matrix.inputs || !is_same(next.format, matrix.format)) break;
    }
    with_layout(matrix, [&](const auto& layout) { multiply_alike(pool, end - first, matmuls + first, layout); });
  }
}

}  // namespace
}  // namespace outlast
