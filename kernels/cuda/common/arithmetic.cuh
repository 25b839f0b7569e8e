// The one copy of each rounding step on the GPU. Every operation names its rounding, so that the
// compiler cannot fuse it differently in two kernels and give a token different bits.
#pragma once

#include "kernels/cuda/common/half.cuh"

namespace moekern::cuda {

// silu(g) = g/2 * (1 + tanh(g/2)) takes one special-function operation, where exp takes two.
__device__ inline float swiglu(float gate, float up) {
  const float half = __fmul_rn(gate, 0.5F);
  return __fmul_rn(__fmaf_rn(half, approximate_tanh(half), half), up);
}

// Adds the product over one scale block to its running total.
__device__ inline float promote(float total, float product, float token_scale, float weight_scale) {
  return __fmaf_rn(product, __fmul_rn(token_scale, weight_scale), total);
}

// Ignores a NaN, so that the order of comparisons cannot matter.
__device__ inline float larger_magnitude(float largest, float value) {
  return fmaxf(largest, fabsf(value));
}

// The largest of `magnitude` over each aligned run of kLanes lanes.
template <int kLanes> __device__ float largest_over_lanes(float magnitude) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
  }
  return magnitude;
}

// Of each kLanes neighbouring lanes.
template <int kLanes = kWarpSize> __device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// How values get their scale: a static one, or one that follows from the largest of them.
struct ScaleRule {
  bool is_static = false;
  bool power_of_two = false;
  float value = 0.0F;

  ScaleRule() = default;
  __device__ ScaleRule(const float *static_scale, Quantization quantization)
      : is_static(static_scale != nullptr),
        power_of_two(quantization == Quantization::power_of_two),
        value(is_static ? *static_scale : 0.0F) {}

  __device__ float scale(float largest_magnitude) const {
    const float least = scale_for(largest_magnitude);
    return is_static ? usable_scale(value) : power_of_two ? power_of_two_above(least) : least;
  }
};

struct Quantizer {
  float scale;
  float inverse;

  __device__ Quantizer(float largest_magnitude, const ScaleRule &rule)
      : scale(rule.scale(largest_magnitude)), inverse(approximate_reciprocal(scale)) {}

  __device__ uint16_t operator()(float low, float high) const {
    return pack_e4m3(__fmul_rn(low, inverse), __fmul_rn(high, inverse));
  }
  __device__ uint32_t operator()(const float4 &values) const {
    return (*this)(values.x, values.y) | static_cast<uint32_t>((*this)(values.z, values.w)) << 16;
  }
};

__device__ inline float largest_magnitude(const float4 &values, float largest = 0.0F) {
  return larger_magnitude(
      larger_magnitude(larger_magnitude(larger_magnitude(largest, values.x), values.y), values.z),
      values.w);
}

__device__ inline float4 as_floats(const uint4 &bits) {
  return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
          __uint_as_float(bits.w)};
}

// Quantises a scale block that 16 lanes hold as 8 values each. The whole warp calls it.
__device__ inline uint2 quantize_block(const float4 &low, const float4 &high, const ScaleRule &rule,
                                       float &scale) {
  const Quantizer quantize(
      largest_over_lanes<kScaleBlock / 8>(largest_magnitude(high, largest_magnitude(low))), rule);
  scale = quantize.scale;
  return {quantize(low), quantize(high)};
}

__device__ inline uint2 quantize_block(const uint4 &values, Half half, const ScaleRule &rule,
                                       float &scale) {
  return quantize_block(half.unpack(values.x, values.y), half.unpack(values.z, values.w), rule,
                        scale);
}

// A route's output times its weight, where that comes before the rounding to 16 bits.
__device__ inline float weigh_output(float output, float weight) {
  return __fmul_rn(output, weight);
}

// One step of the weighted sum over a token's routes.
__device__ inline float add_route(float total, float weight, float route_output) {
  return __fmaf_rn(weight, route_output, total);
}

// The same for eight channels of 16 bits.
__device__ inline void add_row(float (&sums)[8], float weight, const uint4 &row, Half half) {
  const uint32_t pairs[] = {row.x, row.y, row.z, row.w};
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    sums[2 * pair] = add_route(sums[2 * pair], weight, half.low(pairs[pair]));
    sums[2 * pair + 1] = add_route(sums[2 * pair + 1], weight, half.high(pairs[pair]));
  }
}

} // namespace moekern::cuda
