// The dequantiser of e4m3, for activations of 16 bits.
#pragma once

#include "kernels/cuda/formats/dequantizer.cuh"

namespace moekern::cuda {

// e4m3 is not packed. A kernel reads its values where they lie, four at a time.
template <bool kIsF16> struct E4m3 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = 1.0F;

  __device__ static constexpr Format known(const Format &) { return {layouts::kE4m3}; }

  __device__ static uint2 dequantize(uint32_t values, float scale) {
    const auto scaled = [&](uint32_t pair) {
      constexpr Half kWidened{true};
      return Half{kF16}.pack(__fmul_rn(kWidened.low(pair), scale),
                             __fmul_rn(kWidened.high(pair), scale));
    };
    const uint2 pairs = widen_e4m3(values);
    return {scaled(pairs.x), scaled(pairs.y)};
  }
};

template <> struct Dequantizers<layouts::kE4m3> : OnlyDequantizer<E4m3> {};

} // namespace moekern::cuda
