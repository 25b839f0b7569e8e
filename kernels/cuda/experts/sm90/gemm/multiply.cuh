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

  __device__ void release(int slot, bool wanted = true) const {
    __syncwarp();
    if (signals && wanted) {
      shared.empty[slot].arrive_in(lane_index());
    }
  }

  // A K loop does not release its last stage, which may have to hold output.
  __device__ int last_slot() const { return StageCursor{cursor.count - 1}.slot(); }

  __device__ Operand weights(int slot, int box) const {
    return Operand(shared.stages) + slot * sizeof(Stage) + box * kBoxBytes;
  }
  __device__ Operand tokens(int slot) const { return weights(slot, 2); }
  __device__ unsigned own_rows() const { return group * kMmaRows * kStepBytes; }
};

// Wide tiles: a warp group multiplies 64 tokens by both boxes. sums[64 * box + i] is element i.
// The first step stands outside the loop, so that no MMA waits for sums to be cleared.
template <DType kType>
__device__ void multiply_wide(StageReader &reader, int steps, float (&sums)[kBoxRows]) {
  int slot = reader.acquire();
  Operand weights = reader.weights(slot, 0);
  Operand tokens = reader.tokens(slot) + reader.own_rows();
  const auto advance = [&] {
    const int previous = slot;
    slot = reader.acquire();
    const int moved = (slot - previous) * int{sizeof(Stage) / 16};
    weights = weights.advanced(moved);
    tokens = tokens.advanced(moved);
    return previous;
  };
  if constexpr (kType != DType::e4m3) {
    const auto start = [&](bool adds) {
      begin_mmas();
      multiply_step<kType>(sums, tokens, weights, adds);
      commit_mmas();
    };
    start(false);
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      const int previous = advance();
      pin(sums);
      start(true);
      wait_for_mmas<1>();
      reader.release(previous);
    }
    wait_for_mmas<0>();
    pin(sums);
  } else {
    constexpr int kCount = kBoxRows / 2;
    const unsigned token = opaque(threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4);
    float product[kCount] = {};
    float token_scales[2];
    float weight_scales[2];
    const auto start = [&](int box) {
      pin(product);
      begin_mmas();
      multiply_step<kType>(product, tokens, weights + box * kBoxBytes, false);
      commit_mmas();
    };
    const auto read_scales = [&] {
      const StageScales &scales = reader.shared.scales[slot];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        token_scales[i] = scales.tokens[token + 8 * i];
        weight_scales[i] = scales.weights[i];
      }
    };
    const auto finish = [&](int box) {
      wait_for_mmas<0>();
      pin(product);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float &sum = sums[box * kCount + i];
        sum = promote(sum, product[i], token_scales[i / 2 % 2], weight_scales[box]);
      }
    };
    // The other warp group covers for this one only as long as a promotion takes. So barriers and
    // scales are dealt with while this group's own MMAs run.
    start(0);
    read_scales();
#pragma unroll
    for (int i = kCount; i < 2 * kCount; ++i) {
      asm volatile("mov.b32 %0, 0;" : "=f"(sums[i]));
    }
    finish(0);
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      start(1);
      const int previous = advance();
      finish(1);
      start(0);
      read_scales();
      reader.release(previous);
      finish(0);
    }
    start(1);
    finish(1);
  }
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
      wait_for_mmas<0>();
      pin(sums[0]);
      pin(sums[1]);
      reader.release(slot, step + 1 < steps);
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
          reader.release(slot, step + 1 < steps);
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
    }
  }
}

} // namespace moekern::cuda::sm90
