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

// Both forms are computed and one is kept, so that a run of calls has no branch.
__device__ inline float Activator::ungated(float value) const {
  value = min_or_nan(value, limit);
  const float square = fminf(__fmul_rn(value, value), kLargestSquare);
  const float slope = __fmaf_rn(__fmaf_rn(slopes[2], square, slopes[1]), square, slopes[0]);
  const float half = __fmul_rn(value, 0.5F);
  const float smooth = __fmaf_rn(half, approximate_tanh(__fmul_rn(value, slope)), half);
  const float positive = max_or_nan(value, 0.0F);
  return rectifies ? __fmul_rn(positive, squares ? positive : 1.0F) : smooth;
}

__device__ inline float Activator::gated(float gate, float up) const {
  return __fmul_rn(ungated(gate), __fadd_rn(max_or_nan(min_or_nan(up, limit), -limit), up_offset));
}

} // namespace moekern::cuda
