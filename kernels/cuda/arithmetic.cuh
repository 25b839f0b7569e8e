// The one copy of each rounding step on the GPU. Every operation names its rounding, so that the
// compiler cannot fuse it differently in two kernels and give a token different bits.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/calls.h"
#include "kernels/cuda/ptx.cuh"

namespace moekern::cuda {

__device__ inline float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }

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

// A static scale, or none.
struct StaticScale {
  bool present = false;
  float value = 0.0F;

  StaticScale() = default;
  __device__ explicit StaticScale(const float *scale)
      : present(scale != nullptr), value(present ? *scale : 0.0F) {}
};

struct Quantizer {
  float scale;
  float inverse;

  __device__ Quantizer(float largest_magnitude, const StaticScale &fixed)
      : scale(fixed.present ? fixed.value : scale_for(largest_magnitude)),
        inverse(approximate_reciprocal(scale)) {}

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

__device__ inline float4 unpack_bf16(uint32_t first, uint32_t second) {
  return {low_bf16(first), high_bf16(first), low_bf16(second), high_bf16(second)};
}

__device__ inline float4 as_floats(const uint4 &bits) {
  return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
          __uint_as_float(bits.w)};
}

// Quantises a scale block that 16 lanes hold as 8 values each. The whole warp calls it.
__device__ inline uint2 quantize_block(const float4 &low, const float4 &high,
                                       const StaticScale &fixed, float &scale) {
  const Quantizer quantize(
      largest_over_lanes<kScaleBlock / 8>(largest_magnitude(high, largest_magnitude(low))), fixed);
  scale = quantize.scale;
  return {quantize(low), quantize(high)};
}

__device__ inline uint2 quantize_block(const uint4 &bf16, const StaticScale &fixed, float &scale) {
  return quantize_block(unpack_bf16(bf16.x, bf16.y), unpack_bf16(bf16.z, bf16.w), fixed, scale);
}

// One step of the weighted sum over a token's routes.
__device__ inline float add_route(float total, float weight, float route_output) {
  return __fmaf_rn(weight, route_output, total);
}

// The same for eight channels in bf16.
__device__ inline void add_row(float (&sums)[8], float weight, const uint4 &row) {
  const uint32_t pairs[] = {row.x, row.y, row.z, row.w};
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    sums[2 * pair] = add_route(sums[2 * pair], weight, low_bf16(pairs[pair]));
    sums[2 * pair + 1] = add_route(sums[2 * pair + 1], weight, high_bf16(pairs[pair]));
  }
}

} // namespace moekern::cuda
