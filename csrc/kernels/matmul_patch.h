// Some rows times some panels, over all the inputs: what one thread computes at a time.
#pragma once

#include "matmul_tile.h"

namespace outlast {
namespace {

// Up to kFewRows a matmul is memory-bound: weights are unpacked in registers.
constexpr int kFewRows = kRegisters / 4, kFewRowsPanels = 4;
// Above that it is compute-bound. These rows share one pass over the weights, and their sums fit the first-level cache.
constexpr int kBandRows = 66;
constexpr size_t kPrefetchBytes = 3072;

// An Intel core reads memory fastest from several places at once. An AMD core loses a sixth that way.
inline bool reads_one_stream() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

struct Patch {
  const void* x;  // activation blocks, as [block][row]
  int rows, first_panel, panels;
  const uint8_t* next;  // the weights that this thread will most likely read after these
  size_t prefetch_bytes = kPrefetchBytes;

  // Where to prefetch for a block of the first panel. Near its end, a panel fetches the start of its successor.
  template <class Layout>
  OUTLAST_INLINE ptrdiff_t ahead(const Layout& layout, int block) const {
    const bool ends = (layout.blocks - block) * size_t(Layout::kBlockStride) <= prefetch_bytes;
    const uint8_t* end = layout.matrix.data + (first_panel + 1) * layout.panel_bytes;
    return prefetch_bytes + Layout::drift(block) + (ends ? ptrdiff_t(uintptr_t(next) - uintptr_t(end)) : 0);
  }
};

// `sums` are laid out as [panel][row][half].
template <int Rows, class Layout>
OUTLAST_NOINLINE void multiply_few(const Layout& layout, const Patch patch, Floats* sums) {
  constexpr int kRunAhead = Layout::kBlockStride / Layout::kBlockRuns;
  const Table table = layout.table;
  const size_t panel_bytes = layout.panel_bytes;
  layout.walk(patch.first_panel, [&](int block, const uint8_t* header, const uint8_t* integers) OUTLAST_INLINED {
    const size_t ahead = patch.ahead(layout, block);
    _Pragma("GCC unroll 1") for (int panel = 0; panel < patch.panels; panel++) {
      MatmulTile<BlockOf<Layout>, 1, Rows> tile(static_cast<const BlockOf<Layout>*>(patch.x) + block * Rows);
      tile.template multiply_packed<typename Layout::Format>(integers, table, [&](int run) OUTLAST_INLINED {
        OUTLAST_UNROLL
        for (int at = 0; at < kRunAhead; at += kCacheLine) prefetch(integers, ahead + run * kRunAhead + at);
      });
      tile.add_to(sums + panel * 2 * Rows, {Layout::scales(header, block, 0), Layout::scales(header, block, 1)});
      header += panel_bytes, integers += panel_bytes;
    }
  });
}

// Each block is unpacked once for all the rows. A missing panel repeats the first. `sums` are [row][panel][half].
template <class Layout>
OUTLAST_NOINLINE void multiply_many(const Layout& layout, const Patch patch, Floats* sums) {
  using Format = typename Layout::Format;
  using Block = BlockOf<Layout>;
  constexpr int kRunOperands = Format::kRunInputs / Block::Instruction::kOperandInputs;
  alignas(kCacheLine) uint8_t unpacked[kTilePanels][Block::kOperands * 2 * kVectorBytes];
  UnpackedBlock weights;
  weights.stride =
      ceil_div(Layout::kBlockStride, min(ceil_div(patch.rows, kTileRows), kFetchingTiles) * Block::kOperands);
  layout.walk(patch.first_panel, [&](int block, const uint8_t* header, const uint8_t* integers) OUTLAST_INLINED {
    const size_t ahead = patch.ahead(layout, block);
    _Pragma("GCC unroll 1") for (int panel = 0; panel < kTilePanels; panel++) {
      const size_t offset = panel < patch.panels ? panel * layout.panel_bytes : 0;
      const uint8_t* packed = integers + offset;
      for (int half = 0; half < 2; half++)
        weights.scales[2 * panel + half] = Layout::scales(header + offset, block, half);
      weights.later[panel] = reinterpret_cast<const uint8_t*>(uintptr_t(packed) + ahead);
      weights.operands[panel] = Format::kPlain ? packed : unpacked[panel];
      if constexpr (!Format::kPlain)
        for (int run = 0; run < Layout::kBlockRuns; run++)
          Format::read(packed + run * Format::kRunBytes, layout.table, [&](int operand, Ints low, Ints high) {
            uint8_t* to = unpacked[panel] + (run * kRunOperands + operand) * 2 * kVectorBytes;
            store(to, low), store(to + kVectorBytes, high);
          });
    }
    multiply_block(static_cast<const Block*>(patch.x) + block * patch.rows, patch.rows, weights, sums);
  });
}

// All that a matmul needs of a layout. The rest of it is then compiled once.
struct MatmulKernel {
  size_t block_bytes, row_bytes;  // of quantized activations
  size_t panel_bytes;
  // Quantizes a row into every `stride`-th block from `to` on.
  void (*quantize)(const Matrix&, const float* row, void* to, int stride);
  void (*multiply)(const Matrix&, const Patch&, Floats* sums);

  template <class Layout>
  explicit MatmulKernel(const Layout& layout)
      : block_bytes(sizeof(BlockOf<Layout>)), row_bytes(layout.blocks * block_bytes), panel_bytes(layout.panel_bytes) {
    quantize = quantize_row<BlockOf<Layout>, typename Layout::Format::Dot, Layout::kRotates>;
    multiply = [](const Matrix& matrix, const Patch& patch, Floats* sums) {
      if (patch.rows > kFewRows) return multiply_many(Layout{matrix}, patch, sums);
      with_constant<kFewRows>(patch.rows, [&](auto few) { multiply_few<few.value>(Layout{matrix}, patch, sums); });
    };
  }

 private:
  template <class Block, class Dot, bool Rotates>
  static void quantize_row(const Matrix& matrix, const float* row, void* to, int stride) {
    for (int block = 0; block * Block::kInputs < matrix.inputs; block++)
      static_cast<Block*>(to)[block * stride].template quantize<Dot, Rotates>(row, matrix, block);
  }
};

}  // namespace
}  // namespace outlast
