// Thin wrappers of the PTX that only the dense GEMM uses.
#pragma once

#include "kernels/cuda/mma.cuh"

namespace moekern::cuda::linear {

// Gives zeros if not wanted.
__device__ inline uint4 load_if(bool wanted, const void *address) {
  uint4 value = {};
  int flag = wanted;
  asm volatile(MOEKERN_IF "ld.global.L2::256B.v4.b32 {%1, %2, %3, %4}, [%5];\n}"
               : "+r"(flag), "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

__device__ inline void prefetch_value(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

} // namespace moekern::cuda::linear
