// How weights that are read as blocks lie in shared memory: GGUF's types, int8 and MXFP8.
//
// A chunk is some steps of a row. Copies take aligned pieces of 16 bytes and blocks need not be
// aligned, so a chunk starts some way into its row there. That skew is the sum of two remainders:
// of the chunk's address in the panel's first row, and of the row's distance from that one.
#pragma once

#include "kernels/formats/table.h"

namespace moekern::cuda {

constexpr int kBlockPieceBytes = 16;
constexpr int kLongestBlockSteps = 4;

// MXFP8's are those of int8.
constexpr IntegerBlocks blocks_of(const LayoutRow &row) {
  return row.blocks.present() ? row.blocks : IntegerBlocks{.cols = 32, .bytes = 32};
}

constexpr IntegerBlocks blocks_of(Layout layout) { return blocks_of(row_of(layout)); }

constexpr int row_bytes_of(const IntegerBlocks &blocks, int cols) {
  return cols * blocks.bytes / blocks.cols;
}

struct Chunks {
  int steps = 0;
  int bytes = 0;
  int pitch = 0; // between rows; an odd number of pieces, which spreads the banks

  constexpr int panel_bytes() const { return packing::kPanelRows * pitch; }
};

constexpr Chunks chunks_of(const IntegerBlocks &blocks, int steps = kLongestBlockSteps) {
  const int bytes = row_bytes_of(blocks, steps * packing::kStepCols);
  const int most_skew = 2 * (kBlockPieceBytes - blocks.alignment());
  return {steps, bytes, (ceil_div(bytes + most_skew, kBlockPieceBytes) | 1) * kBlockPieceBytes};
}

constexpr int kMostPitch = 304;

// A GEMM has less room for each row.
constexpr int kMostGemmPitch = 240;

constexpr Chunks gemm_chunks_of(const IntegerBlocks &blocks) {
  const Chunks whole = chunks_of(blocks);
  return whole.pitch <= kMostGemmPitch ? whole : chunks_of(blocks, kLongestBlockSteps / 2);
}

} // namespace moekern::cuda
