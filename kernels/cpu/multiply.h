// One task of the expert GEMM: its cache blocking and its epilogue. tile.h has the arithmetic.
//
// The task's input rows are widened to fp32 for as long a span of K as the L2 cache holds. The
// weights then pass by once, panel by panel, each being fetched while an earlier one is multiplied.
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/tile.h"

#include <algorithm>
#include <array>

namespace moekern::cpu {

template <class Isa, class T> class Multiplication {
public:
  Multiplication(const GemmCall &call, const Task &task, const TaskMemory &memory)
      : call_(call), task_(task), memory_(memory) {}

  void run() {
    for (int row = 0; row < task_.rows; ++row) {
      std::fill_n(sums(row), call_.up.present() ? 2 * kTaskColumns : kTaskColumns, 0.0F);
      if constexpr (kScaled<T>) {
        input_scales_[row] = call_.input_scales.row<const float>(input_row(row));
      }
    }
    const int span = kWidenedInputs / (task_.rows * kPanelDepth) * kPanelDepth;
    for (begin_ = 0; begin_ < call_.matrix.cols; begin_ += span) {
      end_ = std::min(call_.matrix.cols, begin_ + span);
      widen_inputs();
      multiply_span(call_.matrix, call_.up.present() ? &call_.up : nullptr, sums(0));
      if (call_.up.present()) {
        multiply_span(call_.up, nullptr, sums(0) + kTaskColumns);
      }
    }
    for (int row = 0; row < task_.rows; ++row) {
      finish_row(row);
    }
  }

private:
  int input_row(int row) const { return task_.routes[row] / call_.routes_per_row; }
  float *sums(int row) const { return memory_.sums + int64_t{row} * kSumStride; }
  int panels() const { return task_.columns / kPanelRows; }
  int depth_from(int channel) const { return std::min(kPanelDepth, end_ - channel); }

  // Inputs lie in the order they are read: by panel of channels, then by tile of rows.
  float *tile_inputs(int first_row, int channel) const {
    return memory_.inputs + int64_t{channel - begin_} * task_.rows +
           int64_t{first_row} * depth_from(channel);
  }

  // A panel takes one row from each quarter of the task's, so the weights are read as four long
  // streams. Neighbouring rows would make many short ones, which hardware prefetchers lose.
  StoredPanel<T> panel_at(const Matrix &matrix, int index, int channel) const {
    return {static_cast<const T *>(matrix.data) + task_.expert * matrix.expert_stride +
                (task_.first_column + index) * matrix.row_stride + channel,
            panels() * matrix.row_stride};
  }

  void widen_inputs() const {
    // The inputs make up for the gain of both operands, which is exact.
    constexpr float kFactor = kScaled<T> ? 1.0F / (Isa::kE4m3Gain * Isa::kE4m3Gain) : 1.0F;
    for (int row = 0; row < task_.rows; ++row) {
      const T *input = call_.input.row<const T>(input_row(row));
      const int first_row = row - row % kTileRows;
      for (int channel = begin_; channel < end_; channel += kPanelDepth) {
        Widened tile{tile_inputs(first_row, channel), std::min(kTileRows, task_.rows - first_row)};
        const int depth = depth_from(channel);
        for (int step = 0; step < depth; step += kStep) {
          widen_step<Isa>(input + channel + step, tile.row(row - first_row), kFactor);
          tile.advance();
        }
      }
    }
  }

  // One tile of rows waits for memory, and is fastest with a short lead on its own panel. More
  // tiles have time to fetch the next panel, and spread that over their steps.
  Fetcher fetcher(const StoredPanel<T> &panel, const StoredPanel<T> &upcoming) const {
    constexpr int kLeadBytes = 384;
    constexpr int kElementBytes = sizeof(T);
    const int tiles = std::min(ceil_div(task_.rows, kTileRows), kFetchingTiles);
    const StoredPanel<T> &target = tiles == 1 ? panel : upcoming;
    return {reinterpret_cast<const char *>(target.data) + (tiles == 1 ? kLeadBytes : 0),
            target.stride * kElementBytes, ceil_div(kStep * kElementBytes, tiles)};
  }

  void multiply_span(const Matrix &matrix, const Matrix *next_matrix, float *matrix_sums) const {
    const float *weight_scales = nullptr;
    if constexpr (kScaled<T>) {
      weight_scales = matrix.scales + task_.expert * matrix.scale_expert_stride +
                      task_.first_column / kScaleBlock * matrix.scale_row_stride;
    }
    for (int index = 0; index < panels(); ++index) {
      for (int channel = begin_; channel < end_; channel += kPanelDepth) {
        const StoredPanel<T> panel = panel_at(matrix, index, channel);
        StoredPanel<T> upcoming = panel;
        if (index + 1 < panels()) {
          upcoming = panel_at(matrix, index + 1, channel);
        } else if (next_matrix != nullptr) {
          upcoming = panel_at(*next_matrix, 0, channel);
        }
        const Tile tile{.inputs = tile_inputs(0, channel),
                        .sums = matrix_sums + ptrdiff_t{index} * kPanelRows,
                        .depth = depth_from(channel),
                        .input_scales = input_scales_.data(),
                        .weight_scales = weight_scales,
                        .first_scale = channel / kScaleBlock,
                        .fetcher = fetcher(panel, upcoming)};
        multiply_panel<Isa>(panel, tile, task_.rows, memory_.panel);
      }
    }
  }

  void finish_row(int row) const {
    float *by_panel = sums(row);
    if (call_.up.present()) {
      swiglu_in_place(by_panel, by_panel + kTaskColumns, task_.columns);
    }
    std::array<float, kTaskColumns> by_column;
    for (int index = 0; index < panels(); ++index) {
      for (int n = 0; n < kPanelRows; ++n) {
        by_column[n * panels() + index] = by_panel[index * kPanelRows + n];
      }
    }
    const float *values = by_column.data();
    const int route = task_.routes[row];
    const int first = task_.first_column;
    if (call_.output.dtype == DType::e4m3) {
      call_.output_scales.row<float>(route)[first / kScaleBlock] =
          quantize_group(values, task_.columns, call_.output.row<E4m3>(route) + first);
    } else if (call_.output.dtype == DType::bf16) {
      narrow_all(values, task_.columns, call_.output.row<Bf16>(route) + first);
    } else {
      narrow_all(values, task_.columns, call_.output.row<float>(route) + first);
    }
  }

  const GemmCall &call_;
  Task task_;
  TaskMemory memory_;
  std::array<const float *, kTaskRows> input_scales_{};
  int begin_ = 0; // the span of channels whose inputs are widened
  int end_ = 0;
};

template <class Isa>
[[gnu::flatten]] void multiply(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  if (call.matrix.dtype == DType::e4m3) {
    Multiplication<Isa, E4m3>(call, task, memory).run();
  } else if (call.matrix.dtype == DType::bf16) {
    Multiplication<Isa, Bf16>(call, task, memory).run();
  } else {
    Multiplication<Isa, float>(call, task, memory).run();
  }
}

} // namespace moekern::cpu
