// The activations of moekern_activation, on values in registers.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/activator.h"

namespace moekern::cuda {

// `slope` is times -log2(e).
__device__ inline float times_sigmoid(float value, float slope) {
  const float odds_against = approximate_exp2(__fmul_rn(value, slope));
  return __fmul_rn(value, approximate_reciprocal(__fadd_rn(1.0F, odds_against)));
}

__device__ inline float Activator::smooth(float value) const {
  const float square = fminf(__fmul_rn(value, value), kLargestSquare);
  float slope = slopes[kTerms - 1];
#pragma unroll
  for (int term = kTerms - 2; term >= 0; --term) {
    slope = __fmaf_rn(slope, square, slopes[term]);
  }
  return times_sigmoid(value, slope);
}

__device__ inline float Activator::rectified(float value) const {
  value = max_or_nan(value, 0.0F);
  return __fmul_rn(value, squares ? value : 1.0F);
}

__device__ inline float Activator::times_up(float value, float up) const {
  return __fmul_rn(value, __fadd_rn(max_or_nan(min_or_nan(up, limit), -limit), up_offset));
}

__device__ inline float Activator::ungated(float value) const {
  value = min_or_nan(value, gate_limit);
  return rectifies ? rectified(value) : smooth(value);
}

__device__ inline float Activator::gated(float gate, float up) const {
  return times_up(ungated(gate), up);
}

// tanh(x) / x. The hardware's tanh has only 11 bits, and near zero exponentials cancel.
__device__ inline float tanh_ratio(float x) {
  const float size = fmaxf(fabsf(x), 0.0F); // not NaN, as for an infinite value with no cap
  const float square = __fmul_rn(size, size);
  const float series = __fmaf_rn(
      __fmaf_rn(__fmaf_rn(-17.0F / 315, square, 2.0F / 15), square, -1.0F / 3), square, 1.0F);
  const float decay = approximate_exp2(__fmul_rn(size, -2 * std::numbers::log2e_v<float>));
  const float ratio =
      __fmul_rn(__fsub_rn(1.0F, decay), approximate_reciprocal(__fmaf_rn(decay, size, size)));
  return size < 0.25F ? series : ratio;
}

// Both caps become factors of up, so that all that follows is the same with them as without.
__device__ inline void Activator::apply_softcaps(float &gate, float &up) const {
  gate = min_or_nan(gate, gate_softcap.bound);
  up = max_or_nan(min_or_nan(up, up_softcap.bound), -up_softcap.bound);
  up = __fmul_rn(up, tanh_ratio(__fmul_rn(up, up_softcap.inverse)));
  up = __fmul_rn(up, tanh_ratio(__fmul_rn(gate, gate_softcap.inverse)));
}

template <int kCount> __device__ void apply_swiglu(float *gates, const float *ups) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    gates[i] = swiglu(gates[i], ups[i]);
  }
}

template <int kCount>
__device__ __forceinline__ void apply_softcaps(const Activator &activator, float *gates,
                                               float *ups) {
  constexpr int kAtOnce = kCount <= 8 ? 8 : 4;
#pragma unroll
  for (unsigned first = 0; first < kCount; first += kAtOnce) {
    // Always true. Without a branch, ptxas starts on all values at once and runs out of registers.
    if (blockIdx.y <= first) {
#pragma unroll
      for (unsigned i = first; i < first + kAtOnce && i < kCount; ++i) {
        activator.apply_softcaps(gates[i], ups[i]);
      }
    }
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
  for_each([&](float value, float) { return min_or_nan(value, activator.gate_limit); });
  if (activator.rectifies) {
    for_each([&](float value, float) { return activator.rectified(value); });
  } else if (kCount > 8 && activator.slopes[1] == 0.0F) { // a SiLU: the same bits, in half the code
    for_each([&](float value, float) { return times_sigmoid(value, activator.slopes[0]); });
  } else {
    for_each([&](float value, float) { return activator.smooth(value); });
  }
  if (gated) {
    for_each([&](float value, float up) { return activator.times_up(value, up); });
  }
}

template <int kCount>
__device__ __forceinline__ void activate_values(const Activator &activator, bool gated,
                                                float *values, float *ups) {
  if (activator.softcaps) {
    apply_softcaps<kCount>(activator, values, ups);
  }
  if (gated && activator.is_silu) {
    apply_swiglu<kCount>(values, ups);
  } else {
    apply_recipe<kCount>(activator, gated, values, ups);
  }
}

} // namespace moekern::cuda
