// The K loops of the grouped GEMM. Both orientations add the same products in the same order, and
// the tensor cores give equal bits for either, so the choice of tile never shows in a result.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/sm90/gemm/shared.cuh"

namespace moekern::cuda::sm90 {

// An MMA warp's side of the ring of stages.
struct StageReader {
  GemmShared &shared;
  int group; // this warp's warp group, 0 or 1
  bool signals;
  int lent = -1; // a stage that still holds output
  StageCursor cursor;

  __device__ StageReader(GemmShared &shared, bool paired, int group)
      : shared(shared), group(group), signals(lane_index() < (paired ? 2 : 1)) {}

  // Returns the slot of the next stage, once it is full.
  __device__ int acquire() {
    const int slot = cursor.slot();
    shared.full[slot].wait(cursor.phase());
    fence_async_shared(); // the tokens came by cp.async
    cursor.advance();
    return slot;
  }

  __device__ void release(int slot) const {
    __syncwarp();
    if (signals) {
      shared.empty[slot].arrive_in(lane_index());
    }
  }

  // Keeps a stage until TMA has read all but this warp's latest stores.
  __device__ void release_once_stored(int slot) { lent = slot; }

  // Every K loop calls this in its first step, as late as it can.
  __device__ void return_lent() {
    if (lent >= 0) {
      wait_for_store_sources<1>();
      release(lent);
      lent = -1;
    }
  }

  __device__ Operand weights(int slot, int box) const {
    return Operand(shared.stages) + slot * sizeof(Stage) + box * kBoxBytes;
  }
  __device__ Operand tokens(int slot) const { return weights(slot, 2); }
  __device__ unsigned own_rows() const { return group * kMmaRows * kStepBytes; }
};

// Wide tiles: a warp group multiplies 64 tokens by both boxes. sums[64 * box + i] is element i.
// Returns the last stage's slot, which is not yet released.
template <DType kType>
__device__ int multiply_wide(StageReader &reader, int steps, float (&sums)[kBoxRows]) {
  int slot = 0;
  if constexpr (kType != DType::e4m3) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int previous = slot;
      slot = reader.acquire();
      pin(sums);
      begin_mmas();
      multiply_step<kType>(sums, reader.tokens(slot) + reader.own_rows(), reader.weights(slot, 0),
                           true);
      commit_mmas();
      wait_for_mmas<1>();
      if (step > 0) {
        reader.release(previous);
      }
      reader.return_lent();
    }
    wait_for_mmas<0>();
    pin(sums);
  } else {
    constexpr int kCount = kBoxRows / 2;
    const unsigned token = opaque(threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4);
    float product[kCount] = {};
    slot = reader.acquire();
    Operand weights = reader.weights(slot, 0);
    Operand tokens = reader.tokens(slot) + reader.own_rows();
    const auto start = [&](int box) {
      pin(product);
      begin_mmas();
      multiply_step<kType>(product, tokens, weights + box * kBoxBytes, false);
      commit_mmas();
    };
    const auto finish = [&](int box, const float(&token_scales)[2], float weight_scale) {
      wait_for_mmas<0>();
      pin(product);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float &sum = sums[box * kCount + i];
        sum = promote(sum, product[i], token_scales[i / 2 % 2], weight_scale);
      }
    };
    // The other warp group covers for this one only as long as a promotion takes. So barriers and
    // scales are dealt with while this group's own MMAs run.
    int previous = -1;
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      start(0);
      const StageScales &scales = reader.shared.scales[slot];
      const float token_scales[2] = {scales.tokens[token], scales.tokens[token + 8]};
      const float weight_scales[2] = {scales.weights[0], scales.weights[1]};
      if (previous >= 0) {
        reader.release(previous);
      }
      finish(0, token_scales, weight_scales[0]);
      start(1);
      previous = slot;
      reader.return_lent();
      if (left > 1) {
        slot = reader.acquire();
        const int moved = (slot - previous) * int{sizeof(Stage) / 16};
        weights = weights.advanced(moved);
        tokens = tokens.advanced(moved);
      }
      finish(1, token_scales, weight_scales[1]);
    }
  }
  return slot;
}

// Narrow tiles swap the operands, so that no MMA is spent on absent tokens: a warp group multiplies
// twice 64 weight rows by 2 * kCount tokens. In gate/up, these are matching rows of both
// boxes; plain, the halves of one box.
template <DType kType, int kCount>
__device__ void multiply_narrow(StageReader &reader, bool gate_up, int steps,
                                float (&sums)[2][kCount]) {
  const unsigned first_rows = gate_up ? reader.own_rows() : 2 * reader.own_rows();
  const unsigned next_rows = gate_up ? kBoxBytes : kBoxBytes / 2;
  // Both boxes go to the tensor cores at once if there are registers for both products.
  constexpr int kAtOnce = kCount <= 32 ? 2 : 1;
  [[maybe_unused]] float products[kAtOnce][kCount] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int slot = reader.acquire();
    const auto multiply = [&](float(&into)[kCount], int box) {
      multiply_step<kType>(into, reader.weights(slot, 0) + (first_rows + box * next_rows),
                           reader.tokens(slot), kType != DType::e4m3);
    };
    if constexpr (kType != DType::e4m3) {
      pin(sums[0]);
      pin(sums[1]);
      begin_mmas();
      multiply(sums[0], 0);
      multiply(sums[1], 1);
      commit_mmas();
      reader.return_lent();
      wait_for_mmas<0>();
      pin(sums[0]);
      pin(sums[1]);
      reader.release(slot);
    } else {
      const StageScales &scales = reader.shared.scales[slot];
      float token_scales[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        token_scales[i] = scales.tokens[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
      }
      const float weight_scales[2] = {scales.weights[gate_up ? 0 : reader.group],
                                      scales.weights[gate_up ? 1 : reader.group]};
#pragma unroll
      for (int first = 0; first < 2; first += kAtOnce) {
#pragma unroll
        for (auto &product : products) {
          pin(product);
        }
        begin_mmas();
#pragma unroll
        for (int box = first; box < first + kAtOnce; ++box) {
          multiply(products[box - first], box);
        }
        commit_mmas();
        wait_for_mmas<0>();
        if (first + kAtOnce == 2) {
          reader.release(slot);
        }
#pragma unroll
        for (int box = first; box < first + kAtOnce; ++box) {
          pin(products[box - first]);
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            sums[box][i] = promote(sums[box][i], products[box - first][i],
                                   token_scales[i / 4 * 2 + i % 2], weight_scales[box]);
          }
        }
      }
      reader.return_lent();
    }
  }
}

} // namespace moekern::cuda::sm90
