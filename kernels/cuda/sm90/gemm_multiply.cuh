// The K loops of the grouped GEMM. Both orientations add the same products in the same order, and
// the tensor cores give equal bits for either, so the choice of tile never shows in a result.
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/sm90/gemm_shared.cuh"

namespace moekern::cuda::sm90 {

// An MMA warp's side of the ring of stages.
struct StageReader {
  GemmShared &shared;
  bool paired;
  int group; // this warp's warp group, 0 or 1
  StageCursor cursor;

  // Returns the slot of the next stage, once it is full.
  __device__ int acquire() {
    const int slot = cursor.slot();
    shared.full[slot].wait(cursor.phase());
#ifndef LAB_NO_FENCE
    fence_async_shared(); // the tokens came by cp.async
#endif
    cursor.advance();
    return slot;
  }
  __device__ void release(int slot) const {
    __syncwarp();
    if (lane_index() < (paired ? 2 : 1)) {
      shared.empty[slot].arrive_in(lane_index());
    }
  }
};

// Wide tiles: a warp group multiplies 64 tokens by both boxes. sums[64 * box + i] is element i.
template <DType kType>
__device__ void multiply_wide(StageReader &reader, int steps, float (&sums)[kBoxRows]) {
  const int token_offset = reader.group * kMmaRows * kStepBytes;
  if constexpr (kType == DType::bf16) {
    int previous = 0;
    for (int step = 0; step < steps; ++step) {
      const int slot = reader.acquire();
      const Stage &stage = reader.shared.stages[slot];
      pin(sums);
      begin_mmas();
      multiply_step<kType>(sums, stage.tokens + token_offset, stage.weights, true);
      commit_mmas();
      wait_for_mmas<1>();
      if (step > 0) {
        reader.release(previous);
      }
      previous = slot;
    }
    wait_for_mmas<0>();
    pin(sums);
    reader.release(previous);
  } else {
    constexpr int kCount = kBoxRows / 2;
    const int token = static_cast<int>(threadIdx.x) / kWarpSize * 16 + lane_index() / 4;
    float product[kCount] = {};
    for (int step = 0; step < steps; ++step) {
      const int slot = reader.acquire();
      const Stage &stage = reader.shared.stages[slot];
      const StageScales &scales = reader.shared.scales[slot];
      const float token_scales[2] = {scales.tokens[token], scales.tokens[token + 8]};
      const float weight_scales[2] = {scales.weights[0], scales.weights[1]};
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        pin(product);
        begin_mmas();
        multiply_step<kType>(product, stage.tokens + token_offset, stage.weights[box], false);
        commit_mmas();
        wait_for_mmas<0>();
        pin(product);
        if (box == 1) {
          reader.release(slot);
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          float &sum = sums[box * kCount + i];
          sum = promote(sum, product[i], token_scales[i / 2 % 2], weight_scales[box]);
        }
      }
    }
  }
}

// Narrow tiles swap the operands, so that no MMA is spent on absent tokens: a warp group multiplies
// 64 rows of each box by 2 * kCount tokens.
template <DType kType, int kCount>
__device__ void multiply_narrow(StageReader &reader, int steps, float (&sums)[2][kCount]) {
  const int row_offset = reader.group * kMmaRows * kStepBytes;
  [[maybe_unused]] float product[kCount] = {};
  for (int step = 0; step < steps; ++step) {
    const int slot = reader.acquire();
    const Stage &stage = reader.shared.stages[slot];
    if constexpr (kType == DType::bf16) {
      pin(sums[0]);
      pin(sums[1]);
      begin_mmas();
      multiply_step<kType>(sums[0], stage.weights[0] + row_offset, stage.tokens, true);
      multiply_step<kType>(sums[1], stage.weights[1] + row_offset, stage.tokens, true);
      commit_mmas();
      wait_for_mmas<0>();
      pin(sums[0]);
      pin(sums[1]);
      reader.release(slot);
    } else {
      const StageScales &scales = reader.shared.scales[slot];
      float token_scales[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        token_scales[i] = scales.tokens[i / 2 * 8 + lane_index() % 4 * 2 + i % 2];
      }
      const float weight_scales[2] = {scales.weights[0], scales.weights[1]};
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        pin(product);
        begin_mmas();
        multiply_step<kType>(product, stage.weights[box] + row_offset, stage.tokens, false);
        commit_mmas();
        wait_for_mmas<0>();
        pin(product);
        if (box == 1) {
          reader.release(slot);
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          sums[box][i] = promote(sums[box][i], product[i], token_scales[i / 4 * 2 + i % 2],
                                 weight_scales[box]);
        }
      }
    }
  }
}

} // namespace moekern::cuda::sm90
