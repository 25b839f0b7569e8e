// What the warps of a block of the dense GEMM on wgmma have in common.
#pragma once

#include "kernels/cuda/experts/activator.h"
#include "kernels/cuda/experts/sm90/linear/plan.h"
#include "kernels/cuda/experts/sm90/ring.cuh"
#include "kernels/cuda/experts/sm90/wgmma.cuh"
#include "kernels/cuda/linear/multiply.cuh"

namespace moekern::cuda::sm90 {

struct LinearParams : LinearCall {
  Activator activator;
  LinearPlan plan;
  CUtensorMap maps[3]; // of the input, and of gate and up or twice the one matrix
};

struct LinearBarriers {
  Barrier full[kMostLinearStages];
  Barrier widened[kMostLinearStages];
  Barrier empty[kMostLinearStages];
  Barrier parts; // of a tile that is split
};

// A stage has the tokens and then two boxes of weights. A box of e4m3 lands in the second half of
// its room.
template <DType kOperands, int kIndex> struct LinearBlock {
  static constexpr DType kType = kOperands;
  static constexpr bool kWidens = kType == DType::e4m3;
  static constexpr int kTokens = kLinearVariants[kIndex].tokens;
  static constexpr int kRows = kLinearVariants[kIndex].rows;
  static constexpr bool kCanSplit = kLinearVariants[kIndex].can_split();
  static constexpr int kStageBytes = kLinearVariants[kIndex].stage_bytes(kType);
  static constexpr int kStepBytes = linear_step_bytes(kType);
  static constexpr int kWeights = kTokens * kStepBytes;
  static constexpr int kBoxRows = kRows / 2;
  static constexpr int kBoxBytes = kBoxRows * kLinearRowBytes;
  static constexpr int kLanding = kBoxBytes - kBoxRows * kStepBytes; // within a box's room
  static constexpr int kGroupWarps = kWarpGroupSize / kWarpSize;
  static constexpr int kMmaWarps = kTokens / kMmaRows * kGroupWarps;
  static constexpr int kThreads = kMmaWarps * kWarpSize + (kWidens ? 2 : 1) * kWarpGroupSize;

  const LinearParams &params;
  const LinearPlan &plan;
  LinearBarriers &barriers;
  char *ring;
  int rank = cluster_rank();
  int warp = warp_index();
  int first_segment = splits() ? rank * plan.block_segments : 0;
  int first_step = min(first_segment * plan.segment_steps, plan.steps);
  int end_step = min(first_step + plan.block_segments * plan.segment_steps, plan.steps);

  __device__ LinearBlock(const LinearParams &given, LinearBarriers &own, char *memory)
      : params(given), plan(given.plan), barriers(*held<LinearBarriers>(shared_address(&own))),
        ring(held<char>(round_up<uint32_t>(shared_address(memory), kLinearRingAlignment))) {}

  __device__ bool splits() const { return kCanSplit && plan.cluster.splits > 1; }

  // Where the lane's piece lies in a group of e4m3 rows, as TMA has swizzled them.
  __device__ static unsigned own_piece() {
    const unsigned row = linear::row_in_group();
    return row * kStepBytes + (linear::piece_in_ktile() ^ row / 2) * linear::kPieceBytes;
  }

  // Of all its tiles.
  __device__ int steps() const {
    return ceil_div(plan.works() - static_cast<int>(blockIdx.x), plan.blocks) *
           (end_step - first_step);
  }

  // By one warp. A stage is free once every block that it is loaded for has read it.
  __device__ void init_barriers() const {
    if (lane_index() < plan.stages) {
      barriers.full[lane_index()].init(1);
      barriers.widened[lane_index()].init(2);
      barriers.empty[lane_index()].init(kMmaWarps * plan.cluster.width);
    }
    if (lane_index() == 0) {
      barriers.parts.init(1);
    }
    fence_barrier_init();
  }

private:
  // ptxas would work such an address out anew at every step.
  template <class T> __device__ static T *held(uint32_t address) {
    return static_cast<T *>(__cvta_shared_to_generic(uniform(static_cast<int>(address))));
  }
};

} // namespace moekern::cuda::sm90
