// Activates many values in registers, with one branch for all.
#pragma once

#include "kernels/cuda/experts/row_terms.cuh"

namespace moekern::cuda {

template <int kCount> __device__ void apply_swiglu(float *gates, const float *ups) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    gates[i] = swiglu(gates[i], ups[i]);
  }
}

template <int kCount>
__device__ void apply_recipe(const Activator activator, bool gated, float *values,
                             const float *ups) {
  const auto for_each = [&](auto step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = step(values[i], ups[i]);
    }
  };
  if (activator.rectifies) {
    for_each([&](float value, float) { return activator.rectified(value); });
  } else {
    for_each([&](float value, float) { return activator.smooth(value); });
  }
  if (gated) {
    for_each([&](float value, float up) { return activator.times_up(value, up); });
  }
}

template <int kCount>
__device__ __forceinline__ void activate_values(const Activator &activator, bool gated,
                                                float *values, const float *ups) {
  if (gated && activator.is_silu) {
    apply_swiglu<kCount>(values, ups);
  } else {
    apply_recipe<kCount>(activator, gated, values, ups);
  }
}

} // namespace moekern::cuda
