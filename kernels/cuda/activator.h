#pragma once

#include "kernels/calls.h"

namespace moekern::cuda {

// An activation as kernels take it. SiLU and both GELUs are x/2 * (1 + tanh(x * p(x^2))), with p of
// degree 2. For GELU's exact form p is a minimax fit, which is within 3e-5 of it.
struct Activator {
  static constexpr float kLargestSquare = 36.0F; // past it the fit would turn, and tanh is 1

  float slopes[3] = {0.5F, 0.0F, 0.0F}; // p's coefficients
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = -0.0F;
  bool rectifies = false;
  bool squares = false;
  bool is_silu = true; // with no limit, slope or offset: `gated` then gives the bits of swiglu

  constexpr Activator() = default;
  constexpr explicit Activator(const Activation &activation)
      : limit(activation.limit),
        up_offset(activation.up_offset == 0.0F ? -0.0F : activation.up_offset),
        rectifies(activation.function == Function::relu || activation.function == Function::relu2),
        squares(activation.function == Function::relu2),
        is_silu(activation.function == Function::silu && activation.alpha == 1.0F &&
                activation.up_offset == 0.0F && activation.limit == Activation{}.limit) {
    if (activation.function == Function::gelu_tanh) {
      slopes[0] = 0.7978845608F;
      slopes[1] = 0.7978845608F * 0.044715F;
    } else if (activation.function == Function::gelu) {
      slopes[0] = 0.797598269F;
      slopes[1] = 0.0369053946F;
      slopes[2] = -0.000331613884F;
    } else {
      slopes[0] = 0.5F * activation.alpha;
    }
  }

#ifdef __CUDACC__
  // Defined in activation.cuh.
  __device__ float ungated(float value) const;
  __device__ float gated(float gate, float up) const;
  // Their parts, for loops that branch once for many values.
  __device__ float smooth(float value) const;
  __device__ float rectified(float value) const;
  __device__ float times_up(float value, float up) const;
#endif
};

} // namespace moekern::cuda
