// Rounds a task's inputs to the 8-bit integers that multiply integer blocks.
//
// Each 128 values of a row share a scale. Unless the matrix asks for 8 bits, what that rounding
// leaves over becomes a second row of integers, with a scale 254 times as small.
#pragma once

#include "kernels/cpu/dtypes.h"
#include "kernels/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace moekern::cpu {

// Rounds one span of a row, and leaves in `values` what remains of them, in the new steps.
template <int kGroup>
static void round_span(std::array<float, kScaleBlock> &values, float factor,
                       const IntegerBlocks &blocks, int span, InputChunk &chunk) {
  constexpr float kRounder = 0x1.8p23F; // adding it leaves the nearest integer in the low bits
  std::array<int32_t, kScaleBlock> integers;
  int8_t *codes = &chunk.codes[size_t{kScaleBlock} * span];
  for (int i = 0; i < kScaleBlock; ++i) {
    const float exact = values[i] * factor;
    const float rounded = exact + kRounder;
    values[i] = exact - (rounded - kRounder);
    integers[i] = static_cast<int32_t>(std::bit_cast<uint32_t>(rounded) << 24U) >> 24;
    codes[i] = static_cast<int8_t>(integers[i]);
  }
  for (int group = 0; group < kScaleBlock / kGroup; ++group) {
    int32_t sum = 0;
#pragma GCC unroll 1 // or GCC adds one by one
    for (int i = 0; i < kGroup; ++i) {
      sum += integers[group * kGroup + i];
    }
    chunk.sums[span * (kScaleBlock / kGroup) + group] =
        blocks.minimums ? std::bit_cast<int32_t>(static_cast<float>(sum)) : -blocks.zero * sum;
  }
}

// Infinite if any value is not finite.
static inline float largest_magnitude(const std::array<float, kScaleBlock> &values) {
  auto largest = std::bit_cast<int32_t>(0x1p-100F); // whose reciprocal is finite
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(std::fabs(value)));
  }
  return std::bit_cast<float>(std::min(largest, std::bit_cast<int32_t>(kInfinity)));
}

// Chunks lie by columns, and then by rows of integers.
[[gnu::noinline, gnu::flatten]] static inline void round_inputs(const GemmCall &call,
                                                                const Task &task,
                                                                const IntegerBlocks &blocks,
                                                                InputChunk *chunks) {
  const int terms = integer_terms(call.matrix);
  for (int row = 0; row < task.rows; ++row) {
    for (int first = 0; first < call.matrix.cols; first += kScaleBlock) {
      std::array<float, kScaleBlock> values{};
      visit_float(call.input.dtype, [&]<class T>(T) {
        const T *input = call.input.row<const T>(task.routes[row] / call.routes_per_row) + first;
        std::transform(input, input + std::min(kScaleBlock, call.matrix.cols - first),
                       values.begin(), [](T value) { return widen(value); });
      });
      const float largest = largest_magnitude(values);
      const int span = first % kChunkCols / kScaleBlock;
      InputChunk *chunk = chunks + (ptrdiff_t{first} / kChunkCols * task.rows + row) * terms;
      float factor = 127 / largest;
      float scale = largest == kInfinity ? kNan : largest / 127;
      for (int term = 0; term < terms; ++term, factor = 254, scale /= 254) {
        chunk[term].scales[span] = scale;
        if (blocks.group == 16) {
          round_span<16>(values, factor, blocks, span, chunk[term]);
        } else {
          round_span<32>(values, factor, blocks, span, chunk[term]);
        }
      }
    }
  }
}

} // namespace moekern::cpu
