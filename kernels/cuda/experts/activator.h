#pragma once

#include "kernels/activations.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace moekern::cuda {

// Above zero SiLU only rises, so a cap on it is a limit on its argument, and costs kernels nothing.
inline float inverse_silu(double value) {
  double x = value;
  for (int step = 0; step < 16; ++step) { // each leaves under 0.3 of the error
    x = value * (1 + std::exp(-x));
  }
  return static_cast<float>(x);
}

// cap * tanh(x / cap), or x if the cap is 0.
struct Softcap {
  float inverse;
  float bound; // past which the result stays the same

  constexpr explicit Softcap(float cap)
      : inverse(cap != 0.0F ? 1 / cap : 0.0F), bound(cap != 0.0F ? 0x1p20F : Activation{}.limit) {}
};

// An activation as kernels take it. SiLU and both GELUs are x * sigmoid(x * p(x^2)). For GELU's
// exact form p is a minimax fit, which gives the normal distribution function to 4e-7.
struct Activator {
  static constexpr float kLargestSquare = 30.0F; // past it the fit would turn
  static constexpr int kTerms = 6;

  float slopes[kTerms] = {}; // p's coefficients, times -log2(e)
  float gate_limit;
  float limit; // of up
  float up_offset;
  Softcap gate_softcap, up_softcap;
  bool softcaps; // either of those; it is then SwiGLU of what apply_softcaps leaves
  bool rectifies = false;
  bool squares = false;
  bool is_silu = false; // with no limit, slope or offset: the expert GEMMs then gate by `swiglu`

  constexpr Activator() : Activator(Activation{}) {}
  constexpr explicit Activator(const Activation &activation)
      : gate_limit(activation.limit), limit(activation.limit), up_offset(activation.up_offset),
        gate_softcap(activation.softcap), up_softcap(activation.up_softcap),
        softcaps(activation.has_softcap()) {
    std::array<double, kTerms> p = {activation.alpha};
    switch (activation.function) {
    case Function::none:
      break;
    case Function::silu:
      is_silu = activation.alpha == 1.0F && up_offset == 0.0F && limit == Activation{}.limit;
      break;
    case Function::gelu_tanh:
      p = {1.5957691216, 1.5957691216 * 0.044715};
      break;
    case Function::gelu:
      p = {1.59576197, 0.0726987645, -9.6908735e-5, -9.89330216e-5, 6.03318023e-6, -1.28295546e-7};
      break;
    case Function::relu:
      rectifies = true;
      break;
    case Function::relu2:
      rectifies = squares = true;
      break;
    case Function::capped_silu:
      gate_limit = inverse_silu(limit);
      break;
    }
    for (int term = 0; term < kTerms; ++term) {
      slopes[term] = static_cast<float>(std::max(p[term] * -std::numbers::log2e, -double{FLT_MAX}));
    }
  }

  constexpr bool is_plain() const { return is_silu && !softcaps; }

#ifdef __CUDACC__
  // Defined in activation.cuh.
  __device__ float ungated(float value) const;
  __device__ float gated(float gate, float up) const;
  // Comes before `gated`, if there are any.
  __device__ void apply_softcaps(float &gate, float &up) const;
  // Their parts, for loops that branch once for many values. The first two follow gate_limit.
  __device__ float smooth(float value) const;
  __device__ float rectified(float value) const;
  __device__ float times_up(float value, float up) const;
#endif
};

} // namespace moekern::cuda
