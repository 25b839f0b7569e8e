// Thin wrappers of the PTX that only the dense GEMM uses.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace moekern::cuda::linear {

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest kPending of this thread's commits have landed.
template <int kPending> __device__ void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four e4m3 values as f16, exactly.
__device__ inline uint2 widen_e4m3(uint32_t values) {
  uint2 pairs;
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(values));
  return pairs;
}

// Adds the product of 16 rows and 8 columns, over 16 values of f16 or bf16. Lane l brings the same
// four values of row l / 4 (`upper`), row l / 4 + 8 (`lower`) and column l / 4. Its sums are those
// of its upper and then its lower row, with columns l % 4 * 2 and the next.
template <bool kF16>
__device__ void mma(float (&sums)[4], const uint2 &upper, const uint2 &lower, const uint2 &column) {
#define MOEKERN_MMA(type)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
               : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x),            \
                 "r"(column.y))
  if constexpr (kF16) {
    MOEKERN_MMA("f16");
  } else {
    MOEKERN_MMA("bf16");
  }
#undef MOEKERN_MMA
}

} // namespace moekern::cuda::linear
