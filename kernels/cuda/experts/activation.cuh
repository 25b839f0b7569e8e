// The activations of moekern_activation, on values in registers.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/activator.h"

namespace moekern::cuda {

__device__ inline float Activator::smooth(float value) const {
  value = min_or_nan(value, gate_limit);
  const float square = fminf(__fmul_rn(value, value), kLargestSquare);
  float slope = slopes[kTerms - 1];
#pragma unroll
  for (int term = kTerms - 2; term >= 0; --term) {
    slope = __fmaf_rn(slope, square, slopes[term]);
  }
  const float odds_against = approximate_exp2(__fmul_rn(value, slope));
  return __fmul_rn(value, approximate_reciprocal(__fadd_rn(1.0F, odds_against)));
}

__device__ inline float Activator::rectified(float value) const {
  value = max_or_nan(min_or_nan(value, gate_limit), 0.0F);
  return __fmul_rn(value, squares ? value : 1.0F);
}

__device__ inline float Activator::times_up(float value, float up) const {
  return __fmul_rn(value, __fadd_rn(max_or_nan(min_or_nan(up, limit), -limit), up_offset));
}

__device__ inline float Activator::ungated(float value) const {
  return rectifies ? rectified(value) : smooth(value);
}

__device__ inline float Activator::gated(float gate, float up) const {
  return times_up(ungated(gate), up);
}

template <int kCount> __device__ void apply_swiglu(float *gates, const float *ups) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    gates[i] = swiglu(gates[i], ups[i]);
  }
}

// Branches once for all the values.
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
