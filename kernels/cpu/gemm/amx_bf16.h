// One task of the expert GEMM in bf16, on AMX.
//
// Two tiles of 16 rows of weights meet one or two tiles of 16 routes. Plain weights are read where
// they lie, and others are dequantised 32 whole rows at a time. Each sum stays in its tile for all
// of K, so it depends on nothing but its own row and route. Subnormal numbers count as zero.
#pragma once

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/gemm/fetch.h"
#include "kernels/cpu/gemm/multiply.h"

namespace moekern::cpu {

template <class Isa> class TileMultiplication {
public:
  [[gnu::noinline, gnu::flatten]] static void run(const GemmCall &call, const Task &task,
                                                  const TaskMemory &memory,
                                                  Dequantize<Bf16> dequantize) {
    const TileMultiplication self(call, task, memory);
    if (!task.repeats_routes) {
      self.keep_inputs();
    }
    const amx::Tiles tiles({});
    self.multiply(call.matrix, dequantize, memory.sums);
    if (call.up.present()) {
      self.multiply(call.up, dequantize, memory.sums + kTaskColumns);
    }
  }

private:
  using Words = typename Isa::Words;
  static constexpr int kSide = amx::kTileRows;
  static constexpr int kStepCols = amx::kTileBytes / sizeof(Bf16);
  using Square = std::array<Words, kSide>;

  // Up to 32 rows of weights.
  struct Weights {
    const Bf16 *data;
    ptrdiff_t row_stride;
    ptrdiff_t depth_stride; // between each kMicropanelDepth columns
    int rows;
    bool by_micropanel; // each 16 rows lie in the order 0, 4, 8, 12, 1 and so on

    const Bf16 *at(ptrdiff_t row, unsigned col) const {
      return data + row * row_stride + col / kMicropanelDepth * depth_stride +
             col % kMicropanelDepth;
    }
  };

  TileMultiplication(const GemmCall &call, const Task &task, const TaskMemory &memory)
      : call_(call), task_(task), memory_(memory), cols_(call.matrix.cols) {}

  // The tile of 16 routes and a step has a row for each pair of columns.
  Square *inputs(int first_row) const {
    return reinterpret_cast<Square *>(memory_.kept_inputs) +
           ptrdiff_t{first_row} / kSide * ceil_div(cols_, kStepCols);
  }

  // K may end half way through a step.
  Words step_of(const Bf16 *values, int col) const {
    Words words{};
    if (col + kStepCols <= cols_) {
      std::memcpy(&words, values, sizeof words);
    } else {
      std::memcpy(&words, values, sizeof words / 2);
    }
    return words;
  }

  void keep_inputs() const {
    for (int first = 0; first < task_.rows; first += kSide) {
      const int count = std::min(kSide, task_.rows - first);
      std::array<const Bf16 *, kSide> rows{};
      for (int row = 0; row < count; ++row) {
        rows[row] = call_.input.row<const Bf16>(task_.routes[first + row] / call_.routes_per_row);
      }
      for (int col = 0; col < cols_; col += kStepCols) {
        Square square;
#pragma GCC unroll 16
        for (int row = 0; row < kSide; ++row) {
          square[row] = row < count ? step_of(rows[row] + col, col) : Words{};
        }
        Isa::transpose(square, inputs(first)[col / kStepCols].data());
      }
    }
  }

  Weights dequantized(const Matrix &matrix, Dequantize<Bf16> dequantize, int column,
                      int rows) const {
    constexpr ptrdiff_t kDepthStride = ptrdiff_t{2} * kSide * kMicropanelDepth;
    auto *weights = reinterpret_cast<Bf16 *>(memory_.dequantized);
    RowScales scales;
    Tile tile{};
    tile.weight_scales = segment_scales(call_, matrix, task_, 0, cols_, scales);
    for (int first = 0; first < rows; first += kSide) {
      for (int col = 0; col < cols_; col += kMicropanelDepth) {
        tile.depth = std::min(kMicropanelDepth, cols_ - col);
        tile.first_channel = matrix.first_col + col;
        for (int index = 0; index < kPanelMicropanels; ++index) {
          dequantize(source_at(matrix, task_, column + first + index, kPanelMicropanels, col, tile),
                     weights + col / kMicropanelDepth * kDepthStride +
                         ptrdiff_t{first + index * kMicropanelRows} * kMicropanelDepth);
        }
      }
    }
    return {weights, kMicropanelDepth, kDepthStride, rows, true};
  }

  template <int kTile> void load_weights(const Weights &weights, int row, int col) const {
    if (col + kStepCols <= cols_) [[likely]] {
      return amx::load<kTile>(weights.at(row, col), weights.row_stride * sizeof(Bf16));
    }
    auto *padded = reinterpret_cast<Words *>(memory_.own_micropanel);
    for (int index = 0; index < kSide; ++index) {
      padded[index] = step_of(weights.at(row + index, col), col);
    }
    amx::load<kTile>(padded);
  }

  template <int kTile> void store_sums(const Weights &weights, int first_row, float *sums) const {
    auto *by_weights = reinterpret_cast<Words *>(memory_.own_micropanel);
    amx::store<kTile>(by_weights);
    Square square;
#pragma GCC unroll 16
    for (int row = 0; row < kSide; ++row) {
      square[row] = by_weights[weights.by_micropanel ? row % 4 * 4 + row / 4 : row];
    }
    Square by_routes;
    Isa::transpose(square, by_routes.data());
    const int count = task_.rows - first_row;
#pragma GCC unroll 16
    for (ptrdiff_t row = 0; row < kSide; ++row) {
      if (row < count) {
        std::memcpy(sums + (first_row + row) * kSumStride, &by_routes[row], sizeof(Words));
      }
    }
  }

  // With the routes from `first_row` on, of which there may be more than a tile's.
  void multiply_routes(const Weights &weights, int first_row, RowFetcher<Isa> &fetcher,
                       int fetched_bytes, float *sums) const {
    const bool more_weights = weights.rows > kSide;
    const bool more_routes = task_.rows > first_row + kSide;
    const Square *first_inputs = inputs(first_row);
    const Square *second_inputs = inputs(first_row + (more_routes ? kSide : 0));
    amx::clear<0>();
    amx::clear<1>();
    amx::clear<2>();
    amx::clear<3>();
    for (int col = 0; col < cols_; col += kStepCols) {
      load_weights<4>(weights, 0, col);
      amx::load<6>(first_inputs++);
      amx::multiply_bf16<0, 4, 6>();
      load_weights<5>(weights, more_weights ? kSide : 0, col);
      amx::multiply_bf16<1, 5, 6>();
      if (more_routes) {
        amx::load<7>(second_inputs++);
        amx::multiply_bf16<2, 4, 7>();
        amx::multiply_bf16<3, 5, 7>();
      }
      fetcher.fetch(fetched_bytes);
    }
    store_sums<0>(weights, first_row, sums);
    if (more_weights) {
      store_sums<1>(weights, first_row, sums + kSide);
    }
    if (more_routes) {
      store_sums<2>(weights, first_row + kSide, sums);
    }
    if (more_routes && more_weights) {
      store_sums<3>(weights, first_row + kSide, sums + kSide);
    }
  }

  void multiply(const Matrix &matrix, Dequantize<Bf16> dequantize, float *sums) const {
    const bool plain = dequantize == nullptr;
    const int turns = ceil_div(task_.rows, 2 * kSide);
    // Between them the turns fetch the next rows. Dequantising fetches for itself.
    const int fetched_bytes = plain ? ceil_div(2 * kSide, turns) * amx::kTileBytes : 0;
    for (int column = 0; column < task_.columns; column += 2 * kSide) {
      const int rows = std::min(2 * kSide, task_.columns - column);
      const Weights weights = plain ? Weights{static_cast<const Bf16 *>(matrix.data) +
                                                  task_.expert * matrix.expert_stride +
                                                  (task_.first_column + column) * matrix.row_stride,
                                              matrix.row_stride, kMicropanelDepth, rows, false}
                                    : dequantized(matrix, dequantize, column, rows);
      RowFetcher<Isa> fetcher(weights.data, weights.row_stride * sizeof(Bf16), cols_ * sizeof(Bf16),
                              2 * kSide);
      for (int first_row = 0; first_row < task_.rows; first_row += 2 * kSide) {
        multiply_routes(weights, first_row, fetcher, fetched_bytes, sums + column);
      }
    }
  }

  const GemmCall &call_;
  const Task &task_;
  const TaskMemory &memory_;
  int cols_;
};

} // namespace moekern::cpu
