// Shared memory of the strip kernel, and the work that its loaders and its MMA warps all walk.
#pragma once

#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/strips.h"

namespace moekern::cuda::sm90 {

constexpr int kStripThreads = 512;
constexpr int kStripMmaThreads = kStripMmaWarps * kWarpSize;
constexpr int kLoaderWarps = kStripThreads / kWarpSize - kStripMmaWarps;
constexpr int kStripShareSlots = 16; // more than the first loader can get ahead of the MMAs

enum StripBarrier : int { kAmongStripWarps = 1, kRoutesReady, kFirstPairBarrier };

// A block's units of one pass.
struct alignas(16) StripShare {
  UnitRange units;
  int16_t part;
  int16_t pass;
};

struct alignas(1024) StripShared {
  float4 ups[2][kStripMmaWarps / 2][kWarpSize]; // on their way to the gate's warp, by round
  StripShare shares[kStripShareSlots];
  Barrier posted[kStripShareSlots]; // the first loader
  Barrier routed;                   // the first warp
  Barrier half_met;                 // the warp that speaks, once half of gate/up's shares are done
  Barrier full[kMostStripStages];   // each loader, with bytes
  Barrier empty[kMostStripStages];  // each MMA warp
  float weights[kMostStripRoutes];
  float shared_weights[kMostStripTokens]; // if the shared expert's down applies them
  int16_t experts[kMostStripRoutes];      // negative if there is nothing to multiply
  uint8_t tokens[kMostStripRoutes];
  uint8_t leaders[kMostStripRoutes];                              // each visit's first route
  alignas(8) uint8_t columns[kMostStripRoutes][kMostVisitRoutes]; // the leader fills the gaps
  int warp_visits[kMostStripRoutes / kWarpSize];

  __device__ char *at(int offset) { return reinterpret_cast<char *>(this) + offset; }
  __device__ uint32_t *mask(const StripPlan &plan, int expert) {
    return reinterpret_cast<uint32_t *>(at(plan.masks_offset)) + expert * plan.mask_words;
  }

  // Whole warps call it.
  __device__ StripShare await_share(unsigned number) {
    posted[number % kStripShareSlots].wait(static_cast<int>(number / kStripShareSlots));
    const StripShare share = shares[number % kStripShareSlots];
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
static_assert(sizeof(StripShared) <= kStripFixedBytes);

// Which of a round's units is that of MMA warp `warp`.
__device__ inline int place_in_round(int warp, bool gated) { return gated ? warp / 2 : warp; }

__device__ inline int matrix_for(const StripShare &share, int warp) {
  return share.pass == kPlain ? kDown : warp % 2;
}

} // namespace moekern::cuda::sm90
