// Shared memory of the fused decode kernel, and the work lists that its loader and its MMA warps
// both walk.
#pragma once

#include "kernels/cuda/experts/sm90/decode_fused/decode_fused.h"
#include "kernels/cuda/experts/sm90/ring.cuh"
#include "kernels/cuda/experts/sm90/types.cuh"
#include "kernels/cuda/experts/sm90/wgmma.cuh"

namespace moekern::cuda::sm90 {

constexpr int kDecodeThreads = 512;
constexpr int kLoaderWarp = 4;
constexpr int kFirstRoutingWarp = 5;
constexpr int kShareSlots = 8; // more than the loader can get ahead of the MMAs
constexpr int kNoMoreShares = -1;

enum DecodeBarrier : int { kRouted = 1, kInputReady, kAmongMmaWarps, kAmongWorkers };

struct alignas(1024) DecodeShared {
  float weight_scales[kMostDecodeStages][kStackSubtiles][kStageSteps];
  int experts[kMostDecodeRoutes]; // within the bank, or kNoExpert or kIdentityExpert
  float weights[kMostDecodeRoutes];
  float shared_weights[kMostDecodeTokens];
  float largest[kMostDecodeTokens]; // magnitude in the input, for scales by token
  int shares[kShareSlots];
  Barrier full[kMostDecodeStages];  // the loader with its bytes, and each lane for a scale
  Barrier empty[kMostDecodeStages]; // each MMA warp
  Barrier posted[kShareSlots];      // the loader
  Barrier down_may_load;            // the thread that waits for the other blocks

  __device__ char *at(int offset) { return reinterpret_cast<char *>(this) + offset; }
  __device__ char *stage(int slot) { return at(kDecodeFixedBytes + slot * kDecodeStageBytes); }
  __device__ float *scales(const OperandPlan &operand) {
    return reinterpret_cast<float *>(at(operand.scales_offset));
  }
  __device__ uint16_t *results(const PartPlan &part) {
    return reinterpret_cast<uint16_t *>(at(part.results_offset));
  }
  // Negative if there is nothing to multiply.
  __device__ int expert_of(int part, int route) const {
    return route < 0 ? kNoExpert : part == kSharedPart ? 0 : experts[route];
  }
};
static_assert(sizeof(DecodeShared) <= kDecodeFixedBytes);

template <class Params> constexpr bool kDecodesRecipes = std::is_base_of_v<DecodeParams, Params>;
template <class Params> constexpr bool kDecodesFormats = std::is_same_v<Params, DecodeParams>;

template <DType kType, class Params> __device__ Half half_in(const Params &params) {
  return half_for<kType, kDecodesFormats<Params>>(params.output.dtype == DType::f16);
}

// Each part has code of its own. With a run-time index, every stack would wait on loads of its
// plan.
template <int kIndex> using Part = std::integral_constant<int, kIndex>;

template <class Params, class Visit>
__device__ __forceinline__ void for_each_part(int count, Visit visit) {
  visit(Part<kRoutedPart>());
  if constexpr (kDecodesRecipes<Params>) {
    if (count > kSharedPart) {
      visit(Part<kSharedPart>());
    }
  }
}

template <class Params, class Visit>
__device__ __forceinline__ void visit_part_of(const DecodePlan &plan, int share, Visit visit) {
  if constexpr (kDecodesRecipes<Params>) {
    if (plan.is_shared(share)) {
      visit(Part<kSharedPart>());
      return;
    }
  }
  visit(Part<kRoutedPart>());
}

// Eight rows of one route's expert.
struct Subtile {
  int route; // -1 past the end of the list
  int row;
};

// The pairs of a share.
struct PairRange {
  int first;
  int end;

  __device__ PairRange(const PartPlan &part, int share)
      : first((share - part.first_share) * part.pairs_per_share),
        end(min(first + part.pairs_per_share, part.pairs())) {}

  // The first subtile of a pair.
  __device__ Subtile subtile(const PartPlan &part, int pair) const {
    const int route = part.route_of_pair(pair);
    return {pair < end ? route : -1, (pair - route * part.pairs_per_route) * part.pair_rows};
  }
};

// This block's part of the down GEMM.
struct OwnRuns {
  int first;
  int count;

  __device__ explicit OwnRuns(const DecodePlan &plan)
      : first(static_cast<int>(blockIdx.x) * plan.runs),
        count(min(plan.runs, plan.hidden() / kSubtileRows - first)) {}

  __device__ int places(const PartPlan &part) const { return count * part.places; }
  __device__ Subtile subtile(const PartPlan &part, int place) const {
    const int run = part.run_of_place(place);
    const int route = place - run * part.places;
    return {run < count && route < part.routes ? route : -1, (first + run) * kSubtileRows};
  }
};

} // namespace moekern::cuda::sm90
