// How Hopper's builds of the decode kernel multiply. Their e4m3 goes through wgmma, whose sums have
// fewer bits than those of mma.sync.
#pragma once

#include "kernels/cuda/experts/decode/kernel.cuh"
#include "kernels/cuda/experts/sm90/wgmma.cuh"

namespace moekern::cuda::sm90 {

struct HopperSums {
  static constexpr int kColumns = decode::Room{}.columns;
  static constexpr Mainloop kMainloop = Mainloop::dequantize;
  static constexpr bool kCopiesInBulk = true;
  static constexpr bool kConverts = true;
  static constexpr int kPanelsAtOnce = kMmaRows / packing::kPanelRows;
  static constexpr int kStepsAtOnce = decode::Room{}.steps_at_once;
  static constexpr float kMakeUp = 1.0F;

  __device__ static void begin_stage() { fence_async_shared(); }

  template <int kSteps, int kCount>
  __device__ __forceinline__ static void multiply_e4m3(float (&products)[kSteps][kCount],
                                                       const char *weights, int line_bytes,
                                                       const char *input) {
#pragma unroll
    for (auto &product : products) {
      pin(product);
    }
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply_step<DType::e4m3>(products[step], Operand(weights + step * line_bytes),
                                 Operand(input) + step * 2 * kCount * kStepBytes, false);
    }
    commit_mmas();
    wait_for_mmas<0>();
#pragma unroll
    for (auto &product : products) {
      pin(product);
    }
  }
};

} // namespace moekern::cuda::sm90
