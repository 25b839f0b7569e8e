// Element-wise work on one row: plain loops that the compiler vectorises. The functions are static
// so that each instruction set keeps its own copy.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cpu/formats.h"

#include <algorithm>
#include <array>

namespace moekern::cpu {

// e^x = 2^n * e^r, within 2 units in the last place; infinite from x = 88.4 up. Unlike std::exp it
// vectorises, and gives the same bits in every lane.
static inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F; // adding it leaves the nearest integer in the low bits
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0x1.62ep-1F; // short enough that n times it is exact
  constexpr float kLn2Low = 3.19461849e-5F;
  const float above = x > -87.0F ? x : -87.0F;
  const float clamped = above < 89.0F ? above : 89.0F;
  const float rounded = clamped * kLog2E + kRounder;
  const float n = rounded - kRounder;
  const float r = clamped - n * kLn2High - n * kLn2Low;
  float series = 1.0F / 5040;
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * r + coefficient;
  }
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127U) << 23U);
}

static inline void swiglu_in_place(float *gate, const float *up, int count) {
  for (int i = 0; i < count; ++i) {
    gate[i] = gate[i] / (1.0F + exponential(-gate[i])) * up[i];
  }
}

template <class T> static void narrow_all(const float *values, int count, T *output) {
  for (int i = 0; i < count; ++i) {
    output[i] = narrow<T>(values[i]);
  }
}

// Returns the group's scale. A NaN stays one, and has no say in the scale.
template <class T> static float quantize_group(const T *values, int count, E4m3 *output) {
  int32_t largest = 0; // magnitudes order as their bits do, and an integer maximum vectorises
  for (int i = 0; i < count; ++i) {
    const float magnitude = std::fabs(widen(values[i]));
    largest = std::max(largest, std::bit_cast<int32_t>(magnitude > 0 ? magnitude : 0.0F));
  }
  const float scale = scale_for(std::bit_cast<float>(largest));
  for (int i = 0; i < count; ++i) {
    output[i] = narrow<E4m3>(widen(values[i]) / scale);
  }
  return scale;
}

template <class T> static void quantize_row_of(const QuantizeCall &call, int row) {
  for (int first = 0; first < call.input.cols; first += kScaleBlock) {
    call.scales.row<float>(row)[first / kScaleBlock] = quantize_group(
        call.input.row<const T>(row) + first, std::min(kScaleBlock, call.input.cols - first),
        call.output.row<E4m3>(row) + first);
  }
}

[[gnu::flatten]] static inline void quantize_row(const QuantizeCall &call, int row) {
  if (call.input.dtype == DType::f32) {
    quantize_row_of<float>(call, row);
  } else {
    quantize_row_of<Bf16>(call, row);
  }
}

template <class T> static void combine_token_of(const CombineCall &call, int token) {
  constexpr int kPiece = 1024;
  const int top_k = call.weights.cols;
  for (int first = 0; first < call.output.cols; first += kPiece) {
    const int count = std::min(kPiece, call.output.cols - first);
    std::array<float, kPiece> sums{};
    for (int slot = 0; slot < top_k; ++slot) {
      if (call.ids.present() && !is_expert(id_at(call.ids, token, slot), call.meaning.experts)) {
        continue;
      }
      const float weight = call.weights.row<float>(token)[slot];
      const T *values = call.input.row<const T>(int64_t{token} * top_k + slot) + first;
      for (int i = 0; i < count; ++i) {
        sums[i] += weight * widen(values[i]);
      }
    }
    narrow_all(sums.data(), count, call.output.row<T>(token) + first);
  }
}

[[gnu::flatten]] static inline void combine_token(const CombineCall &call, int token) {
  if (call.input.dtype == DType::f32) {
    combine_token_of<float>(call, token);
  } else {
    combine_token_of<Bf16>(call, token);
  }
}

} // namespace moekern::cpu
