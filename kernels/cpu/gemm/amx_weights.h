// The ways in which weights reach AMX's tiles as bf16, 32 rows at a time. Each class supplies:
//   kDepth               the columns that prepare() works out, a multiple of a tile's
//   start(matrix, column, rows)
//   prepare(col)         before the first use of the columns from `col` on
//   load<tile>(row, col) loads the 16 rows from `row` on
//   row_at(index)        which of those lies at this place
#pragma once

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/gemm/fetch.h"
#include "kernels/cpu/gemm/multiply.h"

namespace moekern::cpu {

constexpr int kTileSide = amx::kTileRows;
constexpr int kTileCols = amx::kTileBytes / sizeof(Bf16);

// A tile's row. K may end half way through it.
template <class Isa> typename Isa::Words padded_step(const Bf16 *values, int cols_left) {
  typename Isa::Words words{};
  if (cols_left >= kTileCols) {
    std::memcpy(&words, values, sizeof words);
  } else {
    std::memcpy(&words, values, sizeof words / 2);
  }
  return words;
}

template <class Isa, int kTile>
void load_rows(const Bf16 *rows, ptrdiff_t stride, int cols_left, const TaskMemory &memory) {
  if (cols_left >= kTileCols) [[likely]] {
    return amx::load<kTile>(rows, stride * ptrdiff_t{sizeof(Bf16)});
  }
  auto *padded = reinterpret_cast<typename Isa::Words *>(memory.own_micropanel);
  for (int row = 0; row < kTileSide; ++row) {
    padded[row] = padded_step<Isa>(rows + row * stride, cols_left);
  }
  amx::load<kTile>(padded);
}

// Where the dequantised columns from `col` on go. If no more routes will need them, the next ones
// take their place, which is in L1.
static inline Bf16 *dequantized_at(const Task &task, const TaskMemory &memory, ptrdiff_t col) {
  return reinterpret_cast<Bf16 *>(memory.dequantized) +
         (task.rows > 2 * kTileSide ? col * 2 * kTileSide : 0);
}

// Read where they lie.
template <class Isa> class PlainWeights {
public:
  static constexpr int kDepth = MOEKERN_MAX_WIDTH;

  PlainWeights(const GemmCall & /*call*/, const Task &task, const TaskMemory &memory)
      : task_(task), memory_(memory),
        fetched_bytes_(ceil_div(kTileSide, ceil_div(task.rows, 2 * kTileSide)) * amx::kTileBytes) {}

  void start(const Matrix &matrix, int column, int /*rows*/) {
    stride_ = matrix.row_stride;
    cols_ = matrix.cols;
    data_ = static_cast<const Bf16 *>(matrix.data) + task_.expert * matrix.expert_stride +
            (task_.first_column + column) * stride_;
    constexpr ptrdiff_t kSize = sizeof(Bf16);
    fetcher_ = {data_, stride_ * kSize, cols_ * kSize, 2 * kTileSide};
  }

  void prepare(int /*col*/) {}

  // Between them, the loads for all routes fetch the next rows.
  template <int kTile> void load(int row, int col) {
    load_rows<Isa, kTile>(data_ + row * stride_ + col, stride_, cols_ - col, memory_);
    fetcher_.fetch(fetched_bytes_);
  }

  static constexpr int row_at(int index) { return index; }

private:
  const Task &task_;
  const TaskMemory &memory_;
  int fetched_bytes_;
  const Bf16 *data_ = nullptr;
  ptrdiff_t stride_ = 0;
  int cols_ = 0;
  RowFetcher<Isa> fetcher_;
};

// Worked out by dequantize.h, in micropanels.
template <class Isa> class DequantizedWeights {
public:
  static constexpr int kDepth = kMicropanelDepth;

  DequantizedWeights(const GemmCall &call, const Task &task, const TaskMemory &memory,
                     Dequantize<Bf16> dequantize)
      : call_(call), task_(task), memory_(memory), dequantize_(dequantize) {}

  void start(const Matrix &matrix, int column, int rows) {
    matrix_ = &matrix;
    column_ = column;
    rows_ = rows;
    tile_.weight_scales = segment_scales(call_, matrix, task_, 0, matrix.cols, scales_);
  }

  void prepare(int col) {
    tile_.depth = std::min(kDepth, matrix_->cols - col);
    tile_.first_channel = matrix_->first_col + col;
    for (int row = 0; row < rows_; row += kMicropanelRows) {
      const int column = column_ + row / kTileSide * kTileSide + row_at(row % kTileSide);
      dequantize_(source_at(*matrix_, task_, column, kPanelMicropanels, col, tile_),
                  dequantized_at(task_, memory_, col) + ptrdiff_t{row} * kDepth);
    }
  }

  template <int kTile> void load(ptrdiff_t row, int col) {
    const Bf16 *rows = dequantized_at(task_, memory_, col & -kDepth) + row * kDepth;
    load_rows<Isa, kTile>(rows + (col & (kDepth - 1)), kDepth, matrix_->cols - col, memory_);
  }

  static constexpr int row_at(int index) { return index % 4 * 4 + index / 4; }

private:
  const GemmCall &call_;
  const Task &task_;
  const TaskMemory &memory_;
  Dequantize<Bf16> dequantize_;
  const Matrix *matrix_ = nullptr;
  int column_ = 0;
  int rows_ = 0;
  Tile tile_{};
  RowScales scales_;
};

} // namespace moekern::cpu
