// One task of the expert GEMM: its cache blocking. tile.h has the arithmetic.
//
// The task's input rows are widened to fp32 for as long a span of K as the L2 cache holds. The
// weights then pass by once, micropanel by micropanel, each being fetched while an earlier one is
// multiplied. Where N or K ends inside a micropanel, both operands are padded with zeros.
#pragma once

#include "kernels/cpu/gemm/dequantize.h"
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/tile.h"
#include "kernels/cpu/kernels.h"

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

// The factor of each segment from column `begin` to `end`, less the scales that belong to an input
// row. They may be written to `scales`.
static inline const float *segment_scales(const GemmCall &call, const Matrix &matrix,
                                          const Task &task, int begin, int end, RowScales &scales) {
  if (scales_whole_sums(call, matrix) || matrix.group != 0) {
    return kUnitScales.data();
  }
  const float input_scale = call.input_scale != nullptr ? *call.input_scale : 1.0F;
  const int blocks = ceil_div(matrix.first_col + end, kScaleBlock);
  for (int block = (matrix.first_col + begin) / kScaleBlock; block < blocks; ++block) {
    scales[block] = input_scale * scale_of(matrix, task, block);
  }
  return scales.data();
}

// T is the format of the weights, or of what they are dequantised to. Expanded weights are floats,
// which Weight then says, and T is that of the inputs alone.
template <class Isa, class T, class Weight> class Multiplication {
public:
  Multiplication(const GemmCall &call, const Task &task, const TaskMemory &memory,
                 Dequantize<Weight> dequantize)
      : call_(call), task_(task), memory_(memory), dequantize_(dequantize),
        packed_(is_packed(call.matrix.format.layout)),
        micropanels_(ceil_div(task.columns, kMicropanelRows)),
        own_micropanel_(reinterpret_cast<Weight *>(memory.own_micropanel)) {}

  void run() {
    clear_sums(call_, task_, memory_.sums);
    for (int row = 0; row < task_.rows; ++row) {
      if constexpr (kScaled<T>) {
        input_scales_[row] = call_.input_scale != nullptr
                                 ? kUnitScales.data()
                                 : call_.input_scales.row<const float>(input_row(row));
      }
    }
    const int span = memory_.input_limit / (task_.rows * kMicropanelDepth) * kMicropanelDepth;
    for (begin_ = 0; begin_ < call_.matrix.cols; begin_ += span) {
      end_ = std::min(call_.matrix.cols, begin_ + span);
      widen_inputs();
      multiply_span(call_.matrix, call_.up.present() ? &call_.up : nullptr, sums(0));
      if (call_.up.present()) {
        multiply_span(call_.up, nullptr, sums(0) + kTaskColumns);
      }
    }
    for (int row = 0; row < task_.rows; ++row) {
      put_in_order(sums(row));
      if (call_.up.present()) {
        put_in_order(sums(row) + kTaskColumns);
      }
    }
  }

private:
  static constexpr bool kExpands = !std::is_same_v<T, Weight>;
  static constexpr int kChannels = kStepOf<Isa>;

  int input_row(int row) const { return task_.routes[row] / call_.routes_per_row; }
  int input_scale_stride() const { return call_.input_scales.cols > 1 ? 1 : 0; }
  float *sums(int row) const { return memory_.sums + int64_t{row} * kSumStride; }
  int channels_from(int channel) const { return std::min(kMicropanelDepth, end_ - channel); }
  int depth_from(int channel) const {
    return (channels_from(channel) + kChannels - 1) & -kChannels;
  }

  // Inputs lie in the order they are read: by micropanel of channels, then by tile of rows.
  float *tile_inputs(int first_row, int channel) const {
    return memory_.inputs + int64_t{channel - begin_} * task_.rows +
           int64_t{first_row} * depth_from(channel) / (kChannels / kStep);
  }

  // A micropanel takes one row from each quarter of the task's, so the weights are read as four
  // long streams. Neighbouring rows would make many short ones, which hardware prefetchers lose.
  StoredMicropanel<T> micropanel_at(const Matrix &matrix, int index) const {
    return {static_cast<const T *>(matrix.data) + task_.expert * matrix.expert_stride +
                (task_.first_column + index) * matrix.row_stride + begin_,
            micropanels_ * matrix.row_stride};
  }

  // The columns are one band, or if packed a band for each panel. Micropanel p of a band holds its
  // columns p, p + band_micropanels() and so on, and its sums lie side by side.
  int band_micropanels() const { return packed_ ? kPanelMicropanels : micropanels_; }

  void put_in_order(float *row_sums) const {
    TaskRow by_micropanel;
    std::copy_n(row_sums, kTaskColumns, by_micropanel.begin());
    const int apart = band_micropanels();
    for (int band = 0; band < task_.columns; band += apart * kMicropanelRows) {
      for (int index = 0; index < apart; ++index) {
        for (int n = 0; n < kMicropanelRows; ++n) {
          row_sums[band + n * apart + index] = by_micropanel[band + index * kMicropanelRows + n];
        }
      }
    }
  }

  // A copy of a micropanel that N or K cuts short.
  StoredMicropanel<T> padded(const StoredMicropanel<T> &micropanel, int index, int channel) {
    const int depth = depth_from(channel);
    std::fill_n(own_micropanel_, kMicropanelRows * depth, T{});
    for (int n = 0; n < kMicropanelRows && index + n * micropanels_ < task_.columns; ++n) {
      std::copy_n(micropanel.row(n), channels_from(channel),
                  own_micropanel_ + ptrdiff_t{n} * depth);
    }
    return {own_micropanel_, depth};
  }

  // Calls widen_one(step, destination) for each step of the span.
  template <class Input, class Widen> void for_each_input_step(const Widen &widen_one) const {
    for (int row = 0; row < task_.rows; ++row) {
      const Input *input = call_.input.row<const Input>(input_row(row));
      const int first_row = row - row % kTileRows;
      for (int channel = begin_; channel < end_; channel += kMicropanelDepth) {
        Widened tile{tile_inputs(first_row, channel), std::min(kTileRows, task_.rows - first_row)};
        const int end = channel + channels_from(channel);
        int step = channel;
        for (; step + kChannels <= end; step += kChannels) {
          widen_one(input + step, tile.row(row - first_row));
          tile.advance();
        }
        if (step < end) {
          std::array<Input, kChannels> last{};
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
    if constexpr (!kScaled<T> && kChannels == kStep) {
      if (call_.input.dtype != call_.matrix.dtype && dequantize_ == nullptr) {
        return visit_float(call_.input.dtype, [&]<class Input>(Input) {
          if constexpr (!std::is_same_v<Input, T>) {
            widen_other_inputs<Input>();
          }
        });
      }
    }
    for_each_input_step<T>([](const T *step, float *destination) {
      // The inputs make up for the gain of both operands, which is exact.
      constexpr float kFactor =
          1.0F / ((kScaled<T> ? Isa::kE4m3Gain : 1.0F) * (kScaled<Weight> ? Isa::kE4m3Gain : 1.0F));
      widen_step<Isa>(step, destination, kFactor);
    });
  }

  const float *span_scales(const Matrix &matrix) {
    return segment_scales(call_, matrix, task_, begin_, end_, segment_scales_);
  }

  // One tile of rows waits for memory, and is fastest with a short lead on its own micropanel. More
  // tiles have time to fetch the next micropanel, and spread that over their steps.
  Fetcher fetcher(const StoredMicropanel<T> &micropanel,
                  const StoredMicropanel<T> &upcoming) const {
    constexpr int kLeadBytes = 384;
    constexpr int kElementBytes = sizeof(T);
    const int tiles = std::min(ceil_div(task_.rows, kTileRows), kFetchingTiles);
    const StoredMicropanel<T> &target = tiles == 1 ? micropanel : upcoming;
    return {reinterpret_cast<const char *>(target.data) + (tiles == 1 ? kLeadBytes : 0),
            target.stride * kElementBytes, ceil_div(kChannels * kElementBytes, tiles)};
  }

  // The micropanels of a panel take turns, so that it is read as one stream.
  void multiply_dequantized_span(const Matrix &matrix, float *matrix_sums) {
    const int together = packed_ ? kPanelMicropanels : 1;
    Tile tile{};
    tile.input_scales = input_scales_.data();
    tile.input_scale_stride = input_scale_stride();
    tile.weight_scales = packed_ && !kExpands ? nullptr : span_scales(matrix);
    tile.fetcher.data = reinterpret_cast<const char *>(own_micropanel_); // dequantising fetches
    for (int first = 0; first < micropanels_; first += together) {
      for (int channel = begin_; channel < end_; channel += kMicropanelDepth) {
        tile.inputs = tile_inputs(0, channel);
        tile.first_channel = matrix.first_col + channel;
        for (int index = first; index < first + together; ++index) {
          const int column = packed_ ? first * kMicropanelRows + index - first : index;
          tile.depth = channels_from(channel);
          dequantize_(source_at(matrix, task_, column, band_micropanels(), channel, tile),
                      own_micropanel_);
          if (kChannels > kStep && tile.depth % kChannels != 0) {
            for (ptrdiff_t n = 0; n < kMicropanelRows; ++n) {
              std::fill_n(own_micropanel_ + n * kMicropanelDepth + tile.depth, kStep, Weight{});
            }
            tile.depth += kStep;
          }
          tile.sums = matrix_sums + ptrdiff_t{index} * kMicropanelRows;
          multiply_micropanel<Isa, kExpands>(
              StoredMicropanel<Weight>{own_micropanel_, kMicropanelDepth}, tile, task_.rows,
              memory_.micropanel);
        }
      }
    }
  }

  void multiply_span(const Matrix &matrix, const Matrix *next_matrix, float *matrix_sums) {
    if constexpr (kExpands || sizeof(T) == 2) {
      if (kExpands || dequantize_ != nullptr) {
        return multiply_dequantized_span(matrix, matrix_sums);
      }
    }
    if constexpr (!kExpands) {
      multiply_stored_span(matrix, next_matrix, matrix_sums);
    }
  }

  void multiply_stored_span(const Matrix &matrix, const Matrix *next_matrix, float *matrix_sums) {
    const int whole_micropanels = task_.columns - (kMicropanelRows - 1) * micropanels_;
    Tile tile{};
    tile.input_scales = input_scales_.data();
    tile.input_scale_stride = input_scale_stride();
    tile.weight_scales = kScaled<T> ? span_scales(matrix) : nullptr;
    for (int index = 0; index < micropanels_; ++index) {
      StoredMicropanel<T> micropanel = micropanel_at(matrix, index);
      StoredMicropanel<T> upcoming = micropanel;
      if (index + 1 < micropanels_) {
        upcoming = micropanel_at(matrix, index + 1);
      } else if (next_matrix != nullptr) {
        upcoming = micropanel_at(*next_matrix, 0);
      }
      tile.inputs = memory_.inputs;
      tile.sums = matrix_sums + ptrdiff_t{index} * kMicropanelRows;
      tile.fetcher = fetcher(micropanel, upcoming);
      for (int channel = begin_; channel < end_; channel += kMicropanelDepth) {
        tile.depth = depth_from(channel);
        tile.first_channel = matrix.first_col + channel;
        const bool whole = index < whole_micropanels && channels_from(channel) == tile.depth;
        multiply_micropanel<Isa, kScaled<T>>(whole ? micropanel
                                                   : padded(micropanel, index, channel),
                                             tile, task_.rows, memory_.micropanel);
        micropanel.data += kMicropanelDepth;
        tile.fetcher.data += kMicropanelDepth * sizeof(T);
        tile.inputs += ptrdiff_t{kMicropanelDepth} * task_.rows;
      }
    }
  }

  const GemmCall &call_;
  Task task_;
  TaskMemory memory_;
  Dequantize<Weight> dequantize_; // null if the weights are T already
  bool packed_;
  int micropanels_;
  Weight *own_micropanel_;
  std::array<const float *, kTaskRows> input_scales_{};
  RowScales segment_scales_;
  int begin_ = 0; // the span of channels whose inputs are widened
  int end_ = 0;
};

// Out of line, so that all layouts share one copy.
template <class Isa, class T, class Weight = T>
[[gnu::noinline, gnu::flatten]] void multiply_as(const GemmCall &call, const Task &task,
                                                 const TaskMemory &memory,
                                                 Dequantize<Weight> dequantize = nullptr) {
  Multiplication<Isa, T, Weight>(call, task, memory, dequantize).run();
}

} // namespace moekern::cpu
