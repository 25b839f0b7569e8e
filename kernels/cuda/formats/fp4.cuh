// The dequantisers of MXFP4 and NVFP4.
#pragma once

#include "kernels/cuda/formats/dequantizer.cuh"

namespace moekern::cuda {

// As bf16 they are 2^126 times too small, and as f16 2^14 times.
template <bool kF16> __device__ uint32_t small_fp4(uint32_t word, int pair) {
  const uint32_t values = packing::fp4_as_small_bf16(word, pair);
  return kF16 ? values * 9 & 0x8E008E00U : values;
}

constexpr float make_up(int shortfall) { return static_cast<float>(int64_t{1} << shortfall); }

template <bool kIsF16> struct Mxfp4 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = kF16 ? 1.0F : make_up(packing::kMxfp4Shortfall);

  struct Scales {
    uint32_t words[2];
  };

  __device__ static constexpr Format known(const Format &) { return {layouts::kMxfp4}; }

  __device__ static Scales read(const Format &, const char *record) {
    const auto scale = [word = read_field(record, 0)](int index) {
      constexpr float kRestore = make_up(packing::kMxfp4Shortfall) * 0x1p-126F;
      const uint32_t pair = bytes_at<7>(word, index);
      return kF16 ? pack_f16(Half{}.low(pair) * kRestore, Half{}.high(pair) * kRestore) : pair;
    };
    return {{scale(0), scale(1)}};
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int slice) {
    return make_fragment([&](int pair) {
      constexpr uint32_t kTwice16384 = 0x74007400;
      const uint32_t small = small_fp4<kF16>(word, pair);
      return multiply_pairs<kF16>(kF16 ? multiply_pairs<true>(small, kTwice16384) : small,
                                  for_row(scales.words[slice / 2], pair));
    });
  }
};

template <bool kIsF16> struct Nvfp4 {
  static constexpr bool kF16 = kIsF16;
  static constexpr float kMakeUp = make_up(packing::kNvfp4Shortfall);

  struct Scales {
    uint32_t words[2];
  };

  __device__ static constexpr Format known(const Format &) { return {layouts::kNvfp4}; }

  __device__ static Scales read(const Format &, const char *record) {
    return {{read_field(record, 0), read_field(record, 1)}};
  }

  __device__ static Fragment dequantize(uint32_t word, const Scales &scales, int slice) {
    const uint32_t bytes = scales.words[slice / 2];
    const uint32_t scale =
        kF16 ? bytes_at<7>(bytes, slice % 2) : bytes_at<4>(bytes, slice % 2) | 0x70007000U;
    return make_fragment([&](int pair) {
      return multiply_pairs<kF16>(small_fp4<kF16>(word, pair), for_row(scale, pair));
    });
  }
};

template <> struct Dequantizers<layouts::kMxfp4> : OnlyDequantizer<Mxfp4> {};
template <> struct Dequantizers<layouts::kNvfp4> : OnlyDequantizer<Nvfp4> {};

} // namespace moekern::cuda
