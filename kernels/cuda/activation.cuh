// What becomes of a GEMM's sums: biases, and the activations of moekern_activation.
#pragma once

#include "kernels/cuda/activator.h"
#include "kernels/cuda/arithmetic.cuh"

namespace moekern::cuda {

constexpr float kNoBias = -0.0F; // adding it changes no bit

__device__ inline float load_bias(const Bias &bias, int expert, int row) {
  if (!bias.present()) {
    return kNoBias;
  }
  const int64_t index = expert * bias.expert_stride + row * bias.row_stride;
  return bias.dtype == DType::f32 ? static_cast<const float *>(bias.data)[index]
                                  : low_bf16(static_cast<const uint16_t *>(bias.data)[index]);
}

__device__ inline float weigh_and_bias(float sum, float weight, float bias) {
  return __fmaf_rn(sum, weight, bias);
}

__device__ inline float Activator::smooth(float value) const {
  value = min_or_nan(value, limit);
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
  value = max_or_nan(min_or_nan(value, limit), 0.0F);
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

} // namespace moekern::cuda
