// What the Hopper kernels are built for: the dtype of their weights, with or without recipes.
#pragma once

#include "kernels/cuda/common/half.cuh"
#include "kernels/cuda/experts/sm90/ptx.cuh"

namespace moekern::cuda::sm90 {

constexpr DType kDequantized = DType::u8; // stands for all weights of Mainloop::dequantize
constexpr DType kExpanded = DType::e8m0;  // and for those of Mainloop::expand

constexpr bool has_e4m3_tokens(DType type) { return type == DType::e4m3 || type == kExpanded; }

// Of a kernel's 16-bit values, where the call's are `f16` or not. Without recipes they never are.
template <DType kType, bool kRecipes> __device__ Half half_for(bool f16) {
  return {kType == DType::f16 || (kType != DType::bf16 && kRecipes && f16)};
}

// Brings a weight scale to shared memory. For f32 that does not hold up the thread.
template <bool kRecipes>
__device__ void fetch_scale_if(bool wanted, float *destination, const void *source, DType dtype) {
  if (!kRecipes || dtype == DType::f32) {
    copy_4_if(wanted, destination, source);
  } else if (wanted) {
    *destination = dtype == DType::none ? 1.0F : load_value(source, dtype, 0);
    __threadfence_block();
  }
}

} // namespace moekern::cuda::sm90
