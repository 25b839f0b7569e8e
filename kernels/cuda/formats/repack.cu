// Transposes each expert's matrix, a square tile at a time through shared memory.
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/formats/formats.h"

#include <algorithm>

namespace moekern::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kLinesAtOnce = kThreads / kSide;
constexpr int64_t kMostBlocks = 1 << 20; // each takes more tiles past that

struct RepackParams : RepackCall {
  int row_tiles; // of the source
  int col_tiles;
  int64_t tiles;
};

template <class Element>
__global__ void __launch_bounds__(kThreads) repack(const __grid_constant__ RepackParams params) {
  // An odd number of words to a row puts a column in different banks.
  __shared__ Element tile[kSide][kSide + sizeof(uint32_t) / sizeof(Element)];
  allow_next_kernel();
  const int own_line = threadIdx.x / kSide;
  const int along = threadIdx.x % kSide;
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < params.tiles; index += gridDim.x) {
    const int first_col = static_cast<int>(index % params.col_tiles) * kSide;
    const int first_row = static_cast<int>(index / params.col_tiles % params.row_tiles) * kSide;
    const int64_t expert = index / params.col_tiles / params.row_tiles;
    const int rows = params.source.rows - first_row;
    const int cols = params.source.cols - first_col;
    const Element *source = params.source.row<Element>(first_row + own_line) +
                            expert * params.source_expert_stride + first_col + along;
    Element *destination = params.destination.row<Element>(first_col + own_line) +
                           expert * params.destination_expert_stride + first_row + along;
#pragma unroll
    for (int line = 0; line < kSide; line += kLinesAtOnce) {
      const bool inside = own_line + line < rows && along < cols;
      tile[own_line + line][along] = inside ? source[line * params.source.stride] : Element{};
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < kSide; line += kLinesAtOnce) {
      if (own_line + line < cols && along < rows) {
        destination[line * params.destination.stride] = tile[along][own_line + line];
      }
    }
    __syncthreads();
  }
}

} // namespace

void load_repack_kernels(Kernels &kernels) {
  kernels.load(repack<uint8_t>);
  kernels.load(repack<uint16_t>);
  kernels.load(repack<uint32_t>);
}

void launch_repack(const RepackCall &call, const Stream &stream) {
  const int row_tiles = ceil_div(call.source.rows, kSide);
  const int col_tiles = ceil_div(call.source.cols, kSide);
  const int64_t tiles = int64_t{call.experts} * row_tiles * col_tiles;
  if (tiles == 0) {
    return;
  }
  const int bytes = size_of(call.source.dtype);
  const auto kernel = bytes == 1   ? repack<uint8_t>
                      : bytes == 2 ? repack<uint16_t>
                                   : repack<uint32_t>;
  launch(kernel, {.blocks = static_cast<int>(std::min(tiles, kMostBlocks)), .threads = kThreads},
         stream, {call, row_tiles, col_tiles, tiles});
}

} // namespace moekern::cuda
