// Shared memory of the dequantising decode kernel, and the work that its loaders and its MMA warps
// all walk.
#pragma once

#include "kernels/cuda/experts/sm90/decode_dequant/decode_dequant.h"
#include "kernels/cuda/experts/sm90/ring.cuh"

namespace moekern::cuda::sm90 {

constexpr int kDequantThreads = 512;
constexpr int kDequantMmaThreads = kDequantMmaWarps * kWarpSize;
constexpr int kLoaderWarps = kDequantThreads / kWarpSize - kDequantMmaWarps;
constexpr int kDequantShareSlots = 16; // more than the first loader can get ahead of the MMAs

enum DequantBarrier : int { kAmongDequantWarps = 1, kRoutesReady, kFirstPairBarrier };

// A block's units of one pass.
struct alignas(16) DequantShare {
  UnitRange units;
  int16_t part;
  int16_t pass;

  __device__ bool is_long_down(int steps) const { return pass == kDown && is_long(units, steps); }
};

struct alignas(1024) DequantShared {
  float4 ups[2][kDequantMmaWarps / 2][kWarpSize]; // on their way to the gate's warp, by round
  DequantShare shares[kDequantShareSlots];
  Barrier posted[kDequantShareSlots]; // the first loader
  Barrier routed;                     // the first warp
  Barrier some_arrived;               // the warp that speaks, after a quarter of gate/up's shares
  Barrier full[kMostDequantStages];   // each loader, with bytes
  Barrier empty[kMostDequantStages];  // each MMA warp
  float weights[kMostDequantRoutes];
  float shared_weights[kMostDequantTokens]; // if the shared expert's down applies them
  int16_t experts[kMostDequantRoutes];      // negative if there is nothing to multiply
  uint8_t tokens[kMostDequantRoutes];
  uint8_t leaders[kMostDequantRoutes];                              // each visit's first route
  alignas(8) uint8_t columns[kMostDequantRoutes][kMostVisitRoutes]; // the leader fills the gaps
  int warp_visits[kMostDequantRoutes / kWarpSize];

  __device__ char *at(int offset) { return reinterpret_cast<char *>(this) + offset; }
  __device__ uint32_t *mask(const DequantPlan &plan, int expert) {
    return reinterpret_cast<uint32_t *>(at(plan.masks_offset)) + expert * plan.mask_words;
  }

  // Whole warps call it.
  __device__ DequantShare await_share(unsigned number) {
    posted[number % kDequantShareSlots].wait(static_cast<int>(number / kDequantShareSlots));
    const DequantShare share = shares[number % kDequantShareSlots];
    return {{uniform(share.units.first), uniform(share.units.end)},
            static_cast<int16_t>(uniform(share.part)),
            static_cast<int16_t>(uniform(share.pass))};
  }

  // The shared expert's routes are the tokens.
  __device__ int expert_of(int part, int visit) const {
    return part == kRoutedPart ? experts[leaders[visit]] : 0;
  }
  __device__ int token_of(int part, int route) const {
    return part == kRoutedPart ? tokens[route] : route;
  }
};
static_assert(sizeof(DequantShared) <= kDequantFixedBytes);

// Which of a round's units is that of MMA warp `warp`.
__device__ inline int place_in_round(int warp, bool gated) { return gated ? warp / 2 : warp; }

__device__ inline int matrix_for(const DequantShare &share, int warp) {
  return share.pass == kDown ? kDownMatrix : warp % 2;
}

} // namespace moekern::cuda::sm90
