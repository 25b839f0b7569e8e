// Which block owns which share of the decode kernel's work. As a rule each owns that of its own
// number. But it may not be resident, so after a while the others take its share over.
//
// A share is first prepared, which needs no other: its part of the blanks is written, that of
// the input is quantised, and its tokens get their shared gate. Nothing waits for a share before
// all are prepared, and so in running hands.
#pragma once

#include "kernels/cuda/common/grid_barrier.cuh"
#include "kernels/cuda/experts/decode/router.cuh"
#include "kernels/cuda/formats/quantize.cuh"
#include "kernels/cuda/route/shared_gate.cuh"

namespace moekern::cuda::decode {

// Part `part` of `parts`, by one warp.
__device__ __forceinline__ void prepare_part(const Job &job, int part, int parts) {
#pragma unroll 1
  for (int first = part * kWarpSize; first < job.blank_count; first += parts * kWarpSize) {
    store_if(first + lane_index() < job.blank_count, job.blanks + first + lane_index(),
             uint4{kBlank, kBlank, kBlank, kBlank});
  }
#pragma unroll 1
  for (int copy = 0; copy < job.copy_count; ++copy) {
    const int pieces = pieces_per_row(job.copies[copy]);
#pragma unroll 1
    for (int piece = part; piece < job.plan.tokens * pieces; piece += parts) {
      quantize_piece(job.copies[copy], piece);
    }
  }
#pragma unroll 1
  for (int token = parts - 1 - part; token < job.plan.tokens && job.shared_gate.gate != nullptr;
       token += parts) {
    weigh_shared_expert(job.shared_gate, token);
  }
}

// Run by the input loaders, before they load. The last of them, the watcher, does the claiming.
class ShareKeeper {
public:
  __device__ ShareKeeper(const Job &job, Shared &shared, int loader)
      : job_(job), plan_(job.plan), counters_(*job.counters), shared_(shared), loader_(loader) {}

  __device__ __forceinline__ void run() {
    const bool watches = loader_ == kInputLoaders - 1;
    if (watches) {
      int *counter = lane_index() == 0 ? &counters_.claims[blockIdx.x] : &counters_.first.claimed;
      const unsigned taken = __ballot_sync(kAllLanes, count_if(lane_index() < 2, counter) != 0);
      shared_.owns_its_share = (taken & 1) == 0;
      shared_.records = (taken & 2) == 0;
      shared_.share_count = 0;
      shared_.claimed.arrive_as_warp();
    }
    shared_.claimed.wait(0);
    const bool owns = uniform(shared_.owns_its_share) != 0;
    if (owns) {
      prepare_part(job_, loader_ * plan_.shares + static_cast<int>(blockIdx.x),
                   kInputLoaders * plan_.shares);
    }
    if (!watches) {
      arrive_threads(kAmongLoaders, kInputLoaders * kWarpSize);
      return;
    }
    sync_threads(kAmongLoaders, kInputLoaders * kWarpSize);
    if (owns) {
      keep(static_cast<int>(blockIdx.x));
    }
    constexpr int kPatience = 20; // looks, of some 0.5 us each
#pragma unroll 1
    for (int looks = 1; !all_are_prepared(); ++looks) {
      if (looks == kPatience) {
#pragma unroll 1
        do {
          take_over();
        } while (!all_are_prepared());
        break;
      }
    }
#pragma unroll 1
    for (int first = 0; first < plan_.tokens; first += kWarpSize) {
      const int token = min(first + lane_index(), plan_.tokens - 1);
      shared_.weights(plan_)[plan_.routes() + token] =
          job_.shared_gate.gate != nullptr ? __ldcg(job_.shared_gate.weights + token) : 1.0F;
    }
    shared_.prepared.arrive_as_warp();
  }

private:
  // threadIdx.y is 0. It keeps ptxas from spilling the address.
  __device__ int *prepared_shares() const {
    return &counters_.first.finished + (kHasUniformRegisters ? 0 : threadIdx.y);
  }

  __device__ bool all_are_prepared() const {
    return uniform(load_acquire(prepared_shares())) == plan_.shares;
  }

  // Once it is prepared.
  __device__ void keep(int share) const {
    const int count = shared_.share_count;
    __syncwarp();
    shared_.shares[count] = static_cast<uint8_t>(share);
    shared_.share_count = count + 1;
    __syncwarp();
    add_release_if(lane_index() == 0, prepared_shares());
  }

  // Claims a share that has no owner, or gives -1.
  __device__ int claim_another() const {
#pragma unroll 1
    for (int first = 0; first < plan_.shares; first += kWarpSize) {
      const int own = static_cast<int>((blockIdx.x + first + lane_index()) % plan_.shares);
      const unsigned open = __ballot_sync(kAllLanes, load_relaxed(&counters_.claims[own]) == 0);
      if (open != 0) {
        const int share = __shfl_sync(kAllLanes, own, __ffs(open) - 1);
        return uniform(count_if(lane_index() == 0, &counters_.claims[share])) == 0 ? share : -1;
      }
    }
    return -1;
  }

  __device__ __forceinline__ void take_over() const {
    const int share = claim_another();
    if (share < 0) {
      return;
    }
#pragma unroll 1
    for (int tile = share; tile < plan_.router.count; tile += plan_.shares) {
      RouterTile(job_, tile).run_alone(shared_.at(kFixedBytes));
    }
    prepare_part(job_, share, plan_.shares);
    keep(share);
  }

  const Job &job_;
  const Plan &plan_;
  Counters &counters_;
  Shared &shared_;
  int loader_;
};

// A warp of each block calls it once that is done with the counters. The last leaves them zero.
__device__ inline void leave_counters(const Job &job) {
  Counters &counters = *job.counters;
  if (!uniform(lane_index() == 0 && leave(counters.first, job.plan.shares))) {
    return;
  }
  for (int share = lane_index(); share < job.plan.shares; share += kWarpSize) {
    counters.claims[share] = 0;
  }
  const int logits = job.plan.router.count > 0 ? job.plan.tokens * job.router.outputs : 0;
  for (int logit = lane_index() * 4; logit < logits; logit += kWarpSize * 4) {
    *reinterpret_cast<uint4 *>(counters.logits + logit) = {};
  }
}

} // namespace moekern::cuda::decode
