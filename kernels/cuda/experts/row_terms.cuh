// The factors and biases that a GEMM's sums are adjusted by.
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

} // namespace moekern::cuda
