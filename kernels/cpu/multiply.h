// One task of the expert GEMM: its cache blocking. tile.h has the arithmetic.
//
// The task's input rows are widened to fp32 for as long a span of K as the L2 cache holds. The
// weights then pass by once, panel by panel, each being fetched while an earlier one is multiplied.
// Where N or K ends inside a panel, both operands are padded with zeros.
#pragma once

#include "kernels/cpu/epilogue.h"
#include "kernels/cpu/expand.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

#include <algorithm>
#include <array>
#include <type_traits>

namespace moekern::cpu {

using RowScales = std::array<float, MOEKERN_MAX_WIDTH / kScaleBlock + 1>; // a shard may cut two

constexpr RowScales kUnitScales = [] {
  RowScales ones{};
  ones.fill(1.0F);
  return ones;
}();

static inline bool expands(const GemmCall &call) {
  return size_of(call.matrix.dtype) == 1 && call.input.dtype != DType::e4m3;
}

// T is the format of the weights, or of what they are expanded to.
template <class Isa, class T> class Multiplication {
public:
  Multiplication(const GemmCall &call, const Task &task, const TaskMemory &memory)
      : call_(call), task_(task), memory_(memory), panels_(task.panels()),
        own_panel_(reinterpret_cast<T *>(memory.own_panel)) {}

  void run() {
    for (int row = 0; row < task_.rows; ++row) {
      std::fill_n(sums(row), call_.up.present() ? 2 * kTaskColumns : kTaskColumns, 0.0F);
      if constexpr (kScaled<T>) {
        input_scales_[row] = call_.input_scale != nullptr
                                 ? kUnitScales.data()
                                 : call_.input_scales.row<const float>(input_row(row));
      }
    }
    const int span = memory_.input_limit / (task_.rows * kPanelDepth) * kPanelDepth;
    for (begin_ = 0; begin_ < call_.matrix.cols; begin_ += span) {
      end_ = std::min(call_.matrix.cols, begin_ + span);
      widen_inputs();
      multiply_span(call_.matrix, call_.up.present() ? &call_.up : nullptr, sums(0));
      if (call_.up.present()) {
        multiply_span(call_.up, nullptr, sums(0) + kTaskColumns);
      }
    }
  }

private:
  int input_row(int row) const { return task_.routes[row] / call_.routes_per_row; }
  float *sums(int row) const { return memory_.sums + int64_t{row} * kSumStride; }
  int channels_from(int channel) const { return std::min(kPanelDepth, end_ - channel); }
  int depth_from(int channel) const { return (channels_from(channel) + kStep - 1) & -kStep; }

  // Inputs lie in the order they are read: by panel of channels, then by tile of rows.
  float *tile_inputs(int first_row, int channel) const {
    return memory_.inputs + int64_t{channel - begin_} * task_.rows +
           int64_t{first_row} * depth_from(channel);
  }

  // A panel takes one row from each quarter of the task's, so the weights are read as four long
  // streams. Neighbouring rows would make many short ones, which hardware prefetchers lose.
  template <class Stored = T> StoredPanel<Stored> panel_at(const Matrix &matrix, int index) const {
    return {static_cast<const Stored *>(matrix.data) + task_.expert * matrix.expert_stride +
                (task_.first_column + index) * matrix.row_stride + begin_,
            panels_ * matrix.row_stride};
  }

  PackedPanel packed_at(const Matrix &matrix, int index, int channel) const {
    const int strip = task_.first_column / packing::kStripRows + index / kStripPanels;
    return {static_cast<const uint8_t *>(matrix.data) + task_.expert * matrix.expert_stride +
                strip * matrix.row_stride +
                packing::step_offset(matrix.format, channel / packing::kStepCols),
            matrix.format, index % kStripPanels, channels_from(channel)};
  }

  // A copy of a panel that N or K cuts short.
  StoredPanel<T> padded(const StoredPanel<T> &panel, int index, int channel) {
    const int depth = depth_from(channel);
    std::fill_n(own_panel_, kPanelRows * depth, T{});
    for (int n = 0; n < kPanelRows && index + n * panels_ < task_.columns; ++n) {
      std::copy_n(panel.row(n), channels_from(channel), own_panel_ + ptrdiff_t{n} * depth);
    }
    return {own_panel_, depth};
  }

  // Calls widen_one(step, destination) for each kStep inputs of the span.
  template <class Input, class Widen> void for_each_input_step(const Widen &widen_one) const {
    for (int row = 0; row < task_.rows; ++row) {
      const Input *input = call_.input.row<const Input>(input_row(row));
      const int first_row = row - row % kTileRows;
      for (int channel = begin_; channel < end_; channel += kPanelDepth) {
        Widened tile{tile_inputs(first_row, channel), std::min(kTileRows, task_.rows - first_row)};
        const int end = channel + channels_from(channel);
        int step = channel;
        for (; step + kStep <= end; step += kStep) {
          widen_one(input + step, tile.row(row - first_row));
          tile.advance();
        }
        if (step < end) {
          std::array<Input, kStep> last{};
          std::copy(input + step, input + end, last.begin());
          widen_one(last.data(), tile.row(row - first_row));
        }
      }
    }
  }

  // Inputs of another format must go to the lanes that the weights do. Widening weights that count
  // from 0 shows which those are.
  template <class Input> void widen_other_inputs() const {
    std::array<T, kStep> counting;
    for (int place = 0; place < kStep; ++place) {
      counting[place] = narrow<T>(place);
    }
    std::array<float, kStep> widened;
    widen_step<Isa>(counting.data(), widened.data());
    std::array<int, kStep> sources;
    std::copy(widened.begin(), widened.end(), sources.begin());
    for_each_input_step<Input>([&](const Input *step, float *destination) {
      for (int place = 0; place < kStep; ++place) {
        destination[place] = widen(step[sources[place]]);
      }
    });
  }

  void widen_inputs() const {
    if constexpr (!kScaled<T>) {
      if (call_.input.dtype != call_.matrix.dtype && !expands(call_)) {
        return visit_float(call_.input.dtype, [&]<class Input>(Input) {
          if constexpr (!std::is_same_v<Input, T>) {
            widen_other_inputs<Input>();
          }
        });
      }
    }
    for_each_input_step<T>([](const T *step, float *destination) {
      // The inputs make up for the gain of both operands, which is exact.
      constexpr float kFactor = kScaled<T> ? 1.0F / (Isa::kE4m3Gain * Isa::kE4m3Gain) : 1.0F;
      widen_step<Isa>(step, destination, kFactor);
    });
  }

  // The factor of each segment of the span, less the scales that belong to an input row.
  const float *segment_scales(const Matrix &matrix) {
    if (scales_whole_sums(call_, matrix)) {
      return kUnitScales.data();
    }
    const float input_scale = call_.input_scale != nullptr ? *call_.input_scale : 1.0F;
    const int end = ceil_div(matrix.first_col + end_, kScaleBlock);
    for (int block = (matrix.first_col + begin_) / kScaleBlock; block < end; ++block) {
      segment_scales_[block] = input_scale * scale_of(matrix, task_, block);
    }
    return segment_scales_.data();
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

  // The panels of a strip take turns, so that it is read as one stream.
  void multiply_expanded_span(const Matrix &matrix, float *matrix_sums) {
    const int together = task_.packed ? kStripPanels : 1;
    Tile tile{};
    tile.input_scales = input_scales_.data();
    tile.weight_scales = task_.packed ? nullptr : segment_scales(matrix);
    tile.fetcher.data = reinterpret_cast<const char *>(own_panel_); // expanding fetches
    for (int first = 0; first < panels_; first += together) {
      for (int channel = begin_; channel < end_; channel += kPanelDepth) {
        tile.inputs = tile_inputs(0, channel);
        tile.depth = channels_from(channel);
        tile.first_channel = matrix.first_col + channel;
        for (int index = first; index < first + together; ++index) {
          if (task_.packed) {
            expand_packed<Isa>(packed_at(matrix, index, channel), own_panel_);
          } else {
            StoredPanel<E4m3> stored = panel_at<E4m3>(matrix, index);
            stored.data += channel - begin_;
            expand_e4m3<Isa>(stored, tile, own_panel_);
          }
          tile.sums = matrix_sums + ptrdiff_t{index} * kPanelRows;
          multiply_panel<Isa>(StoredPanel<T>{own_panel_, kPanelDepth}, tile, task_.rows,
                              memory_.panel);
        }
      }
    }
  }

  void multiply_span(const Matrix &matrix, const Matrix *next_matrix, float *matrix_sums) {
    if constexpr (sizeof(T) == 2) {
      if (expands(call_)) {
        return multiply_expanded_span(matrix, matrix_sums);
      }
    }
    const int whole_panels = task_.columns - (kPanelRows - 1) * panels_;
    Tile tile{};
    tile.input_scales = input_scales_.data();
    tile.input_scale_stride = call_.input_scales.cols > 1 ? 1 : 0;
    tile.weight_scales = kScaled<T> ? segment_scales(matrix) : nullptr;
    for (int index = 0; index < panels_; ++index) {
      StoredPanel<T> panel = panel_at(matrix, index);
      StoredPanel<T> upcoming = panel;
      if (index + 1 < panels_) {
        upcoming = panel_at(matrix, index + 1);
      } else if (next_matrix != nullptr) {
        upcoming = panel_at(*next_matrix, 0);
      }
      tile.inputs = memory_.inputs;
      tile.sums = matrix_sums + ptrdiff_t{index} * kPanelRows;
      tile.fetcher = fetcher(panel, upcoming);
      for (int channel = begin_; channel < end_; channel += kPanelDepth) {
        tile.depth = depth_from(channel);
        tile.first_channel = matrix.first_col + channel;
        const bool whole = index < whole_panels && channels_from(channel) == tile.depth;
        multiply_panel<Isa>(whole ? panel : padded(panel, index, channel), tile, task_.rows,
                            memory_.panel);
        panel.data += kPanelDepth;
        tile.fetcher.data += kPanelDepth * sizeof(T);
        tile.inputs += ptrdiff_t{kPanelDepth} * task_.rows;
      }
    }
  }

  const GemmCall &call_;
  Task task_;
  TaskMemory memory_;
  int panels_;
  T *own_panel_;
  std::array<const float *, kTaskRows> input_scales_{};
  RowScales segment_scales_;
  int begin_ = 0; // the span of channels whose inputs are widened
  int end_ = 0;
};

template <class Isa>
[[gnu::flatten]] void multiply(const GemmCall &call, const Task &task, const TaskMemory &memory) {
  const auto run = [&]<class T>(T) { Multiplication<Isa, T>(call, task, memory).run(); };
  if (call.input.dtype == DType::e4m3) {
    run(E4m3{});
  } else {
    visit_float(expands(call) ? call.input.dtype : call.matrix.dtype, run);
  }
  finish_task(call, task, memory.sums);
}

} // namespace moekern::cpu
