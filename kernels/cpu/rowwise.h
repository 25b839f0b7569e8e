// Element-wise work on one row: plain loops that the compiler vectorises. The functions are static
// so that each instruction set keeps its own copy.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cpu/dtypes.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace moekern::cpu {

// A `cap` of 0 is none.
static inline float softcapped(float x, float cap) {
  return cap != 0 ? cap * std::tanh(x / cap) : x;
}

template <class T> static void narrow_all(const float *values, int count, T *output) {
  for (int i = 0; i < count; ++i) {
    output[i] = narrow<T>(values[i]);
  }
}

template <class T>
static void quantize_with(float scale, const T *values, int count, E4m3 *output) {
  for (int i = 0; i < count; ++i) {
    output[i] = narrow<E4m3>(widen(values[i]) / scale);
  }
}

// Returns the group's scale. A NaN stays one, and has no say in the scale.
template <class T>
static float quantize_group(Quantization rule, const T *values, int count, E4m3 *output) {
  int32_t largest = 0; // magnitudes order as their bits do, and an integer maximum vectorises
  for (int i = 0; i < count; ++i) {
    const float magnitude = std::fabs(widen(values[i]));
    largest = std::max(largest, std::bit_cast<int32_t>(magnitude > 0 ? magnitude : 0.0F));
  }
  const float tight = scale_for(std::bit_cast<float>(largest));
  const float scale = rule == Quantization::power_of_two ? power_of_two_above(tight) : tight;
  quantize_with(scale, values, count, output);
  return scale;
}

template <class T> static void quantize_row_of(const QuantizeCall &call, int row) {
  const T *input = call.input.row<const T>(row);
  E4m3 *output = call.output.row<E4m3>(row);
  const int cols = call.input.cols;
  if (call.scale != nullptr) {
    quantize_with(usable_scale(*call.scale), input, cols, output);
    return;
  }
  const int group = call.quantization == Quantization::tokens ? cols : kScaleBlock;
  float *scale = call.scales.row<float>(row);
  for (int first = 0; first < cols; first += group) {
    *scale++ = quantize_group(call.quantization, input + first, std::min(group, cols - first),
                              output + first);
  }
}

[[gnu::flatten]] static inline void quantize_row(const QuantizeCall &call, int row) {
  visit_float(call.input.dtype, [&]<class T>(T) { quantize_row_of<T>(call, row); });
}

// T is the format of the experts' rows, and Outer that of the caller's.
template <class T, class Outer> static void combine_token_of(const CombineCall &call, int token) {
  constexpr int kPiece = 1024;
  const int top_k = call.weights.cols;
  for (int first = 0; first < call.output.cols; first += kPiece) {
    const int count = std::min(kPiece, call.output.cols - first);
    std::array<float, kPiece> sums{};
    const auto add = [&](float weight, const auto *row) {
      for (int i = 0; i < count; ++i) {
        sums[i] += weight * widen(row[first + i]);
      }
    };
    for (int slot = 0; slot < top_k; ++slot) {
      const int expert = call.ids.present() ? call.meaning.resolve(call.ids.index(token, slot)) : 0;
      const float weight = call.weighs_term(expert) ? call.weights.row<float>(token)[slot] : 1.0F;
      if (expert == kIdentityExpert) {
        add(weight, call.identity_input.row<const Outer>(token));
      } else if (expert != kNoExpert) {
        add(weight, call.input.row<const T>(int64_t{token} * top_k + slot));
      }
    }
    if (call.shared.present()) {
      add(call.shared_weights.present() ? *call.shared_weights.row<float>(token) : 1.0F,
          call.shared.row<const T>(token));
    }
    narrow_all(sums.data(), count, call.output.row<Outer>(token) + first);
  }
}

[[gnu::flatten]] static inline void combine_token(const CombineCall &call, int token) {
  visit_float(call.input.dtype, [&]<class T>(T) {
    if (call.output.dtype == DType::f32) {
      combine_token_of<T, float>(call, token);
    } else {
      combine_token_of<T, T>(call, token);
    }
  });
}

} // namespace moekern::cpu
