// Transposes each expert's matrix, a square at a time.
#include "kernels/cpu/stages.h"

#include <algorithm>
#include <array>
#include <cstdint>

namespace moekern::cpu {
namespace {

constexpr int kSide = 64; // a row of a square is at least a cache line

// Writes the destination's rows from `first` on. Squares pass through a buffer: a matrix's rows are
// often a power of two apart, and a walk down a column would keep evicting its own lines.
template <class Bits> void transpose_band(const RepackCall &call, int expert, int first) {
  const int rows = std::min(kSide, call.destination.rows - first);
  std::array<std::array<Bits, kSide>, kSide> square;
  for (int left = 0; left < call.destination.cols; left += kSide) {
    const int cols = std::min(kSide, call.destination.cols - left);
    for (int col = 0; col < cols; ++col) {
      const Bits *source = call.source.row<const Bits>(left + col);
      std::copy_n(source + expert * call.source_expert_stride + first, rows, square[col].begin());
    }
    for (int row = 0; row < rows; ++row) {
      Bits *destination =
          call.destination.row<Bits>(first + row) + expert * call.destination_expert_stride + left;
      for (int col = 0; col < cols; ++col) {
        destination[col] = square[col][row];
      }
    }
  }
}

} // namespace

void repack(const Machine &machine, const RepackCall &call) {
  const int bytes = size_of(call.source.dtype);
  const auto transpose = bytes == 1   ? &transpose_band<uint8_t>
                         : bytes == 2 ? &transpose_band<uint16_t>
                                      : &transpose_band<uint32_t>;
  const int bands = ceil_div(call.destination.rows, kSide);
  machine.pool.for_each_row(
      call.experts * bands, int64_t{kSide} * call.destination.cols,
      [&](int index) { transpose(call, index / bands, index % bands * kSide); });
}

} // namespace moekern::cpu
