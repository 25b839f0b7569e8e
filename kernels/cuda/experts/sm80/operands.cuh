// How weights that are not dequantised meet the tensor cores. Each type here takes a slice of 32
// bytes of K, of which a lane holds word l % 4 of both pieces, makes an Operand of it once, and
// multiplies those.
#pragma once

#include "kernels/cuda/common/mma.cuh"

namespace moekern::cuda::sm80 {

template <bool kF16> struct HalfOperands {
  using Operand = uint2;

  __device__ static Operand weights(const uint2 &words) { return words; }
  __device__ static Operand tokens(const uint2 &words) { return words; }
  __device__ static void multiply(float (&sums)[4], const Operand &upper, const Operand &lower,
                                  const Operand &tokens) {
    mma<kF16>(sums, upper, lower, tokens);
  }
};

struct E4m3Operands {
  static constexpr bool kWidens = !multiplies_e4m3(kArchitecture);
  static constexpr float kMakeUp = kWideningShortfall * kWideningShortfall; // for the products

  struct Operand {
    uint2 first, second; // the second only if widened
  };

  __device__ static Operand weights(const uint2 &words) {
    return kWidens ? Operand{widen_e4m3_small(words.x), widen_e4m3_small(words.y)}
                   : Operand{words, {}};
  }
  __device__ static Operand tokens(const uint2 &words) { return weights(words); }
  __device__ static void multiply(float (&sums)[4], const Operand &upper, const Operand &lower,
                                  const Operand &tokens) {
    if constexpr (kWidens) {
      mma<true>(sums, upper.first, lower.first, tokens.first);
      mma<true>(sums, upper.second, lower.second, tokens.second);
    } else {
      mma_e4m3(sums, upper.first, lower.first, tokens.first);
    }
  }
};

} // namespace moekern::cuda::sm80
