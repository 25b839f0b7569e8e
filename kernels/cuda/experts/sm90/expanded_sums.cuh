// How Hopper scales the sums of expanded weights. The GEMM and the decode kernel share it, and so
// give the same bits.
#pragma once

#include "kernels/cuda/formats/expand.cuh"

namespace moekern::cuda::sm90 {

template <class Expander> struct SumScaling {
  using Scales = typename Expander::Scales;

  // An MXFP4 row has one scale as a rule. So its sums count in units of the latest, and are
  // converted where that changes.
  static constexpr bool kHasUnits = std::is_same_v<Expander, Mxfp4Expander>;

  template <int kCount>
  __device__ static void convert(float (&sums)[kCount], const Scales &units, const Scales &scales) {
    multiply_rows(sums, Expander::ratio(units, scales, 0), Expander::ratio(units, scales, 1));
  }

  // Before the tokens' scales add it to the sums.
  template <int kCount>
  __device__ static void scale_product(float (&product)[kCount], const Format &format,
                                       const Scales &scales, int group) {
    if constexpr (!kHasUnits) {
      multiply_rows(product, Expander::scale(format, scales, group, 0),
                    Expander::scale(format, scales, group, 1));
    }
  }

  // For the finished sums of the upper or the lower row.
  __device__ static float factor(const Format &format, const Scales &units, int half) {
    return (kHasUnits ? Expander::scale(format, units, 0, half) : 1.0F) * Expander::kMakeUp;
  }
};

} // namespace moekern::cuda::sm90
