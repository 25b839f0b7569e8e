// What becomes of a GEMM's sums: factors, biases, and the activations of moekern_activation.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/job.h"

namespace moekern::cuda {

constexpr float kNoBias = -0.0F; // adding it changes no bit

// What a weight row's sums are adjusted by. The defaults change no bit.
struct RowTerms {
  float factor = 1.0F;
  float bias = kNoBias;

  __device__ float adjust(float sum, float route_weight) const {
    return __fmaf_rn(__fmul_rn(sum, factor), route_weight, bias);
  }
};

// The same while their loads are under way.
class RawTerms {
public:
  RawTerms() = default;
  __device__ RawTerms(const Weights &weights, int expert, int row)
      : factor_(weights.factors.data, weights.factors.dtype, weights.factors.index(expert, row)),
        bias_(weights.bias.data, weights.bias.dtype, weights.bias.index(expert, row)) {}

  __device__ RowTerms decode(const Weights &weights) const {
    return {weights.factors.present() ? factor_.decode(weights.factors.dtype) : 1.0F,
            weights.bias.present() ? bias_.decode(weights.bias.dtype) : kNoBias};
  }

private:
  RawValue factor_;
  RawValue bias_;
};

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
