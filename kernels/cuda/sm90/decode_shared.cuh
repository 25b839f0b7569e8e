// Shared memory of the decode kernel, and the work lists that its loader and its MMA warps both
// walk.
#pragma once

#include "kernels/cuda/sm90/decode.h"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace moekern::cuda::sm90 {

constexpr int kDecodeThreads = 512;
constexpr int kLoaderWarp = 4;
constexpr int kFirstRoutingWarp = 5;
constexpr int kShareSlots = 8; // more than the loader can get ahead of the MMAs
constexpr int kNoMoreShares = -1;

enum DecodeBarrier : int { kRouted = 1, kInputReady, kAmongMmaWarps, kAmongWorkers };

struct alignas(1024) DecodeShared {
  float weight_scales[kMostDecodeStages][kStackStrips][kStageSteps];
  int experts[kMostDecodeRoutes]; // -1 where a route has none
  float weights[kMostDecodeRoutes];
  int shares[kShareSlots];
  Barrier full[kMostDecodeStages];  // the loader with its bytes, and each lane for a scale
  Barrier empty[kMostDecodeStages]; // each MMA warp
  Barrier posted[kShareSlots];      // the loader
  Barrier down_may_load;            // the thread that waits for the other blocks

  __device__ char *at(int offset) { return reinterpret_cast<char *>(this) + offset; }
  __device__ char *stage(int slot) { return at(kDecodeFixedBytes + slot * kDecodeStageBytes); }
  __device__ char *operand(const DecodePlan &plan) { return stage(plan.ring_stages); }
  // [row][step]
  __device__ float *operand_scales(const DecodePlan &plan) {
    return reinterpret_cast<float *>(at(plan.scales_offset));
  }
  // [place][8 channels], in bf16
  __device__ uint16_t *results(const DecodePlan &plan) {
    return reinterpret_cast<uint16_t *>(at(plan.results_offset));
  }
};
static_assert(sizeof(DecodeShared) <= kDecodeFixedBytes);

// A position in the ring, whose size the plan chooses.
struct RingCursor {
  int slot = 0;
  int phase = 0;

  __device__ void advance(int size) {
    if (++slot == size) {
      slot = 0;
      ++phase;
    }
  }
};

// Eight rows of one route's expert.
struct Strip {
  int route; // -1 past the end of the list
  int row;
};

struct StripShare {
  int first;
  int end;

  __device__ StripShare(const DecodePlan &plan, int index)
      : first(index * plan.strips_per_share),
        end(min(first + plan.strips_per_share, plan.activations.rows * plan.strips_per_route)) {}

  __device__ Strip strip(const DecodePlan &plan, int index) const {
    const int route = plan.route_of_strip(index);
    return {index < end ? route : -1, (index - route * plan.strips_per_route) * kStripRows};
  }
};

// This block's part of the down GEMM.
struct OwnRuns {
  int first;
  int count;

  __device__ explicit OwnRuns(const DecodeParams &params)
      : first(static_cast<int>(blockIdx.x) * params.plan.runs),
        count(min(params.plan.runs, params.shape.hidden / kStripRows - first)) {}

  __device__ int places(const DecodePlan &plan) const { return count * plan.places; }
  __device__ Strip strip(const DecodePlan &plan, int place) const {
    const int run = plan.run_of_place(place);
    const int route = place - run * plan.places;
    return {run < count && route < plan.activations.rows ? route : -1, (first + run) * kStripRows};
  }
};

} // namespace moekern::cuda::sm90
